"""Run a detector on an image pyramid, so that one small network detects both pores and part-sized defects."""

import numpy as np
from numpy.typing import NDArray

from castscan.images import Image, Pixels
from castscan.inference.detection.nms import apply_soft_nms, select_top_per_class
from castscan.inference.detection.tiling import Network, TiledInference
from castscan.model_card import ModelCard
from castscan.model_card.plan import Plan
from castscan.structures.defects import MAX_DETECTIONS_PER_CLASS, Defects, MinScore
from castscan.transforms.preprocessing import build_pyramid, preprocess_image

_MIN_SIZE_RATIO = 0.2  # of `max_object_size`; a coarse level leaves smaller objects to the finer levels


class MultiScaleInference:
    """The raw network outputs for one image, from which detections can be decoded at any `min_score`."""

    def __init__(self, network: Network, image: Image, card: ModelCard) -> None:
        self.pixels = pixels = preprocess_image(image, card.plan, card.filter)
        self._levels, self._plan = _run_pyramid(network, pixels, card.plan), card.plan
        self.box_scale = np.array([image.width / pixels.shape[1], image.height / pixels.shape[0]] * 2)

    def get_detections(self, min_score: MinScore) -> Defects:
        """Return the detections in the original image's coordinates, by descending score."""
        detections = _merge_levels(self._levels, self._plan, min_score)
        return select_top_per_class(
            detections.replace_boxes(detections.boxes * self.box_scale), MAX_DETECTIONS_PER_CLASS
        )

    def get_kth_score(self, k: int) -> float:
        """Return the `k`-th highest candidate score before NMS, or 0 if there are fewer than `k` candidates."""
        top_scores = sorted(
            score for level in self._levels for output in level.outputs for score in _select_top_k(output.scores, k)
        )
        return top_scores[-k] if len(top_scores) >= k else 0


def find_defects(network: Network, pixels: Pixels, plan: Plan, min_score: float) -> Defects:
    """Return the detections of all levels in the coordinates of `pixels`, by descending score."""
    return _merge_levels(_run_pyramid(network, pixels, plan), plan, min_score)


def _run_pyramid(network: Network, pixels: Pixels, plan: Plan) -> list[TiledInference]:
    return [TiledInference(network, level_pixels, plan) for level_pixels in build_pyramid(pixels, plan.level_count)]


def _merge_levels(levels: list[TiledInference], plan: Plan, min_score: MinScore) -> Defects:
    detections = levels[0].get_detections(min_score)
    for level_index, level in enumerate(levels[1:], 1):
        coarse = level.get_detections(min_score)
        coarse = coarse[coarse.box_sizes.max(axis=1) >= plan.max_object_size * _MIN_SIZE_RATIO]
        detections = Defects.concatenate([detections, coarse.replace_boxes(coarse.boxes * 2**level_index)])
    return apply_soft_nms(select_top_per_class(detections, 2 * MAX_DETECTIONS_PER_CLASS), min_score)


def _select_top_k(scores: NDArray[np.float32], k: int) -> list[float]:
    flat_scores = scores.flatten("K")
    if len(flat_scores) > k:
        flat_scores.partition(-k)
    return list(flat_scores[-k:].tolist())
