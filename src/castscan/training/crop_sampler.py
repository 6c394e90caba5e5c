"""Sample training crops: most around a defect, the rest at random locations. A batch depends only on its seed."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from castscan.dataset.manifest import Dataset
from castscan.images import Pixels
from castscan.model_card.plan import Plan
from castscan.structures.defects import Defects, compute_box_areas
from castscan.training.image_cache import ImageCache
from castscan.training.plan import select_level
from castscan.training.polygons import PolygonAnnotations, build_polygon_annotations
from castscan.transforms.augmentation import Augmentation, Augmentations
from castscan.transforms.warping import (
    Affine,
    Points,
    apply_photometric_augmentation,
    build_linear_transform,
    build_whole_image_affine,
    compute_bounding_box,
    get_box_corners,
    transform_points,
    warp_pixels,
)

_POSITIVE_FRACTION = 0.7  # of the crops; half of the rest are hard negatives, once some are mined
_ORIENTED_ROTATION_FACTOR = 8 / 45  # scales `rotation_degrees` when defects have a dominant orientation
_MAX_PADDING = 32  # a crop may extend past the image by as many pixels as inference pads it
_OVERSIZE_FACTOR = 1.6  # times `plan.max_object_size`
_MIN_COARSE_OBJECT_SIZE = 8  # pixels, on levels above 0


class Crop(NamedTuple):
    pixels: Pixels
    defects: Defects
    ignored_boxes: NDArray[np.float32]
    mask: Pixels


class CropAnchor(NamedTuple):
    """A region to sample a crop around, in level 0 coordinates."""

    image_index: int
    vertices: Points
    weight: int = 1  # its relative sampling frequency


class CropSampler:
    def __init__(self, dataset: Dataset, augmentations: Augmentations, plan: Plan, image_cache: ImageCache) -> None:
        self.plan, self.image_cache = plan, image_cache
        shapes = (image_cache.get_pixels(index, 0).shape for index in range(len(dataset.samples)))
        self.annotations = [
            build_polygon_annotations(sample, (width, height))
            for sample, (height, width, _) in zip(dataset.samples, shapes, strict=True)
        ]
        self.augmentations = [
            augmentations.get(sample.digest, np.empty((0, 0), np.float32)) for sample in dataset.samples
        ]
        self.anchors_by_class: list[list[CropAnchor]] = [[] for _ in dataset.classes]
        for index, annotations in enumerate(self.annotations):
            for vertices, label in zip(annotations.vertices, annotations.labels.tolist(), strict=True):
                self.anchors_by_class[label].append(CropAnchor(index, vertices))
        class_weights = np.array(
            [weight * bool(anchors) for weight, anchors in zip(plan.class_weights, self.anchors_by_class, strict=True)]
        )
        self.cumulative_class_weights = np.cumsum(class_weights)
        self.set_hard_negatives([])

    def set_hard_negatives(self, hard_negatives: list[CropAnchor]) -> None:
        self.hard_negatives = hard_negatives
        self._cumulative_negative_weights = np.cumsum([anchor.weight for anchor in hard_negatives])

    @property
    def epoch_size(self) -> int:
        """The number of images plus their augmentations."""
        return sum(1 + len(rows) for rows in self.augmentations)

    def sample_batch(self, seed: Sequence[int], batch_size: int) -> list[Crop]:
        rng = np.random.default_rng(seed)
        # Stratified quantiles give every batch the same proportions of classes, random crops and hard negatives.
        return [self._sample_crop(rng, (index + rng.random()) / batch_size) for index in range(batch_size)]

    def _sample_crop(self, rng: np.random.Generator, quantile: float) -> Crop:
        plan, anchor = self.plan, self._sample_anchor(rng, quantile)
        image_index = anchor.image_index if anchor else int(rng.integers(len(self.annotations)))
        annotations, rows = self.annotations[image_index], self.augmentations[image_index]
        row_index = int(rng.integers(len(rows) + 1))
        augmentation = Augmentation(*rows[row_index].tolist()) if row_index < len(rows) else Augmentation()
        if not plan.use_rotation:
            augmentation = augmentation.remove_transposition()._replace(
                rotation_degrees=augmentation.rotation_degrees * _ORIENTED_ROTATION_FACTOR
            )
        if plan.use_whole_images:
            level, affine = (
                0,
                build_whole_image_affine(augmentation, annotations.boxes, *annotations.image_size, plan.crop_size),
            )
        else:
            level, affine = self._sample_transform(rng, annotations, augmentation, anchor)
        level_pixels = self.image_cache.get_pixels(image_index, level)
        pixels = warp_pixels(level_pixels, affine * (2**level, 2**level, 1), (plan.crop_size, plan.crop_size))
        return Crop(
            apply_photometric_augmentation(pixels, augmentation), *self._build_targets(annotations, affine, level)
        )

    def _sample_anchor(self, rng: np.random.Generator, quantile: float) -> CropAnchor | None:
        if self.plan.use_whole_images or not self.cumulative_class_weights[-1]:
            return None
        if quantile < _POSITIVE_FRACTION:
            class_draw = quantile / _POSITIVE_FRACTION * self.cumulative_class_weights[-1]
            anchors = self.anchors_by_class[np.searchsorted(self.cumulative_class_weights, class_draw, "right")]
            return anchors[rng.integers(len(anchors))] if anchors else None
        if quantile <= (1 + _POSITIVE_FRACTION) / 2 or not self.hard_negatives:
            return None
        negative_draw = rng.integers(self._cumulative_negative_weights[-1])
        return self.hard_negatives[np.searchsorted(self._cumulative_negative_weights, negative_draw, "right")]

    def _sample_transform(
        self,
        rng: np.random.Generator,
        annotations: PolygonAnnotations,
        augmentation: Augmentation,
        anchor: CropAnchor | None,
    ) -> tuple[int, Affine]:
        """Return a pyramid level, and the affine transform from level 0 coordinates to a crop on that level."""
        plan = self.plan
        matrix = build_linear_transform(augmentation, allow_free_rotation=annotations.has_masks)
        if anchor:
            box = compute_bounding_box(anchor.vertices @ matrix.T)
            level = select_level(
                (box[2:] - box[:2]).max() * 2 ** rng.uniform(-0.3, 0.3), plan.max_object_size, plan.level_count
            )
        else:
            box = np.tile(matrix @ (rng.random(2) * annotations.image_size), 2)
            level = min(int(rng.geometric(0.6)) - 1, plan.level_count - 1)
        matrix, box = matrix / 2**level, box / 2**level
        image_bounds = compute_bounding_box(get_box_corners((0, 0, *annotations.image_size)) @ matrix.T)
        # Sample an origin at which the crop contains `box`, then clamp it to limit the padding.
        margin = np.minimum(8, np.maximum(0, plan.crop_size - (box[2:] - box[:2])) / 2)
        min_origin, max_origin = box[2:] + margin - plan.crop_size, box[:2] - margin
        origin = min_origin + rng.random(2) * (max_origin - min_origin)
        padding = rng.uniform(-0.5, 1, 2).clip(0) * _MAX_PADDING
        origin_limits = np.sort([image_bounds[:2] - padding, image_bounds[2:] + padding - plan.crop_size], axis=0)
        return level, np.column_stack([matrix, -origin.clip(*origin_limits).round()])

    def _build_targets(
        self, annotations: PolygonAnnotations, affine: Affine, level: int
    ) -> tuple[Defects, NDArray[np.float32], Pixels]:
        """Return the crop's target defects, its ignored boxes, and the mask of all its defects."""
        crop_size = self.plan.crop_size
        defect_indices = annotations.find_overlapping_defects(affine, (crop_size, crop_size))
        unclipped_boxes = np.array(
            [compute_bounding_box(transform_points(annotations.vertices[index], affine)) for index in defect_indices],
            np.float32,
        )
        unclipped_boxes = unclipped_boxes.reshape(-1, 4)
        clipped_defects = Defects.from_arrays(unclipped_boxes.clip(0, crop_size), annotations.labels[defect_indices])
        mask = annotations.render_mask(defect_indices, affine, (crop_size, crop_size))
        if self.plan.use_whole_images:
            return clipped_defects, unclipped_boxes[:0], mask
        long_sides = (unclipped_boxes[:, 2:] - unclipped_boxes[:, :2]).max(axis=1)
        visibility = compute_box_areas(clipped_defects.boxes) / compute_box_areas(unclipped_boxes).clip(1e-6)
        is_last_level = level == self.plan.level_count - 1
        # An oversized defect is background on this level. Otherwise its fragments would be detected as defects.
        is_oversized = (long_sides > self.plan.max_object_size * _OVERSIZE_FACTOR) & (not is_last_level)
        is_target = (visibility > 0.5) | (is_last_level & (clipped_defects.box_sizes.max(axis=1) > 0.75 * crop_size))
        is_target &= ~is_oversized & (long_sides >= (_MIN_COARSE_OBJECT_SIZE if level else 0)) & (visibility > 0)
        is_ignored = ~is_target & (visibility > 0) & ~is_oversized
        return clipped_defects[is_target], clipped_defects.boxes[is_ignored], mask
