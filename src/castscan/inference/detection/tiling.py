"""Run a network on an image of any size, in overlapping tiles if it is large."""

import math
from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from castscan.errors import CastscanError
from castscan.images import Pixels
from castscan.inference.detection.components import find_components
from castscan.inference.detection.nms import decode_detections
from castscan.model_card.plan import Plan
from castscan.structures.defects import Defects, MinScore, compute_box_intersections, compute_box_ious
from castscan.transforms.preprocessing import PADDING_VALUE

# Pixels (batch x height x width x channels) to xyxy boxes (batch x N x 4) and scores (batch x N x classes).
type Network = Callable[[NDArray[np.uint8]], tuple[NDArray[np.float32], NDArray[np.float32]]]

MAX_STRIDE = 32  # of any network; tile offsets are multiples of it, so tile cells align with the full image's
MAX_TILE_SIZE = 1440  # bounds the memory of one forward pass
MIN_CONTEXT = 48  # pixels of context around a defect on a seam
SEAM_TOLERANCE = 8  # two tiles can each predict a center on the other's side of a seam, so both keep those this close
DUPLICATE_IOU_THRESHOLD = 0.5  # measured within the intersection of two tiles


class TileRange(NamedTuple):
    """A tile along one axis. It spans `start` to `end`, and keeps box centers from `min_center` to `max_center`."""

    start: int
    end: int
    min_center: float
    max_center: float


class TileOutput(NamedTuple):
    """The network's output for one tile."""

    boxes: NDArray[np.float32]
    scores: NDArray[np.float32]  # candidates x classes
    components: Defects | None

    def get_detections(self, min_score: MinScore) -> Defects:
        detections = decode_detections(self.boxes, self.scores, min_score)
        return (
            Defects.concatenate([detections, self.components[self.components.is_above(min_score)]])
            if self.components
            else detections
        )


class TiledInference:
    """The raw network outputs for `pixels` (height x width x channels), which can be decoded at any `min_score`."""

    def __init__(self, network: Network, pixels: Pixels, plan: Plan, max_tile_size: int = MAX_TILE_SIZE) -> None:
        self._height, self._width = pixels.shape[:2]
        self._margin = _round_up_to_stride(plan.max_object_size / 2 + MIN_CONTEXT)
        pixels = pad_to_stride(pixels)
        self._tiles = list(
            product(*(_compute_tile_ranges(length, max_tile_size, self._margin) for length in pixels.shape[:2]))
        )
        self.outputs = [
            _run_tile(network, pixels[row.start : row.end, column.start : column.end], plan)
            for row, column in self._tiles
        ]

    def get_detections(self, min_score: MinScore) -> Defects:
        """Return the detections in the coordinates of `pixels`."""
        if len(self._tiles) == 1:
            return _clip_to_image(self.outputs[0].get_detections(min_score), self._width, self._height)
        detections_by_tile, tile_boxes = [], []
        for (row, column), output in zip(self._tiles, self.outputs, strict=True):
            detections = output.get_detections(min_score)
            detections = detections.replace_boxes(detections.boxes + [column.start, row.start] * 2)
            x, y = ((detections.boxes[:, :2] + detections.boxes[:, 2:]) / 2).T
            is_in_range = (
                (column.min_center <= x) & (x <= column.max_center) & (row.min_center <= y) & (y <= row.max_center)
            )
            detections_by_tile.append(detections[is_in_range])
            tile_boxes += [(column.start, row.start, column.end, row.end)] * len(detections_by_tile[-1])
        merged = _merge_across_seams(
            Defects.concatenate(detections_by_tile), np.array(tile_boxes, np.float32).reshape(-1, 4), self._margin
        )
        return _clip_to_image(merged, self._width, self._height)


def _run_tile(network: Network, pixels: Pixels, plan: Plan) -> TileOutput:
    boxes, scores = network(np.ascontiguousarray(pixels[None]))
    scores_by_class = np.ascontiguousarray(scores[0].T)
    require_finite(scores_by_class, boxes)
    if not plan.use_segmentation:
        return TileOutput(boxes[0], scores_by_class.T, None)
    class_count = len(scores_by_class) // 2
    segmentation_map = scores_by_class[class_count:].reshape(class_count, len(pixels) // plan.stride, -1)
    return TileOutput(boxes[0], scores_by_class[:class_count].T, find_components(segmentation_map, plan.stride))


def require_finite(*outputs: NDArray[np.float32]) -> None:
    """Raise on NaN or infinity: a NaN score fails every threshold and a NaN box is dropped, so the part would pass."""
    if not all(np.isfinite(output).all() for output in outputs):
        raise CastscanError("the model's outputs contain NaN or infinity; train or export it again")


def pad_to_stride(pixels: Pixels) -> Pixels:
    """Pad the bottom and right to a multiple of `MAX_STRIDE`, with the padding value used in training."""
    height, width, channel_count = pixels.shape
    bottom, right = -height % MAX_STRIDE, -width % MAX_STRIDE
    if not bottom and not right:
        return pixels
    padded = cv2.copyMakeBorder(pixels, 0, bottom, 0, right, cv2.BORDER_CONSTANT, value=(PADDING_VALUE,) * 3)
    return np.asarray(padded, np.uint8).reshape(height + bottom, width + right, channel_count)


def _round_up_to_stride(length: float) -> int:
    return math.ceil(length / MAX_STRIDE) * MAX_STRIDE


def _compute_tile_ranges(length: int, max_tile_size: int, margin: int) -> list[TileRange]:
    """Return the fewest tiles that overlap by `2 * margin`. They are equally sized, so a runtime compiles one shape."""
    max_tile_size = max(max_tile_size, 4 * margin)
    if length <= max_tile_size:
        return [TileRange(0, length, -math.inf, math.inf)]
    tile_count = math.ceil((length - 2 * margin) / (max_tile_size - 2 * margin))
    step = _round_up_to_stride((length - 2 * margin) / tile_count)
    size = step + 2 * margin
    offsets = [min(index * step, length - size) for index in range(tile_count)]
    seams = [
        -math.inf,
        *((offsets[index] + size + offsets[index + 1]) / 2 for index in range(tile_count - 1)),
        math.inf,
    ]
    return [
        TileRange(offset, offset + size, seams[i] - SEAM_TOLERANCE, seams[i + 1] + SEAM_TOLERANCE)
        for i, offset in enumerate(offsets)
    ]


def _merge_across_seams(detections: Defects, tile_boxes: NDArray[np.float32], margin: int) -> Defects:
    """Merge the detections of one defect from several tiles. `tile_boxes` holds each detection's tile, as xyxy."""
    order = np.argsort(-detections.scores, kind="stable")
    detections, tile_boxes = detections[order], tile_boxes[order]
    boxes = detections.boxes.copy()
    # The distance from each box to the nearest edge of its tile that has another tile beyond it.
    bounds = np.concatenate([tile_boxes[:, :2].min(0, initial=np.inf), tile_boxes[:, 2:].max(0, initial=0)])
    edge_distances = np.where(tile_boxes == bounds, np.inf, (boxes - tile_boxes) * np.array([1, 1, -1, -1])).min(1)
    is_truncated = edge_distances < SEAM_TOLERANCE
    keep_mask = np.ones(len(detections), bool)
    seam_indices = np.flatnonzero(edge_distances < 3 * margin)
    # Only a detection of an overlapping tile can be a duplicate, which keeps this linear in the image's area.
    tiles, tile_indices = np.unique(tile_boxes, axis=0, return_inverse=True)
    neighbors = [
        seam_indices[is_overlapping[tile_indices[seam_indices]]]
        for is_overlapping in compute_box_intersections(tiles, tiles) > 0
    ]
    for root in seam_indices.tolist():
        stack = [root] if keep_mask[root] else []
        while stack:
            index = stack.pop()
            candidates = neighbors[tile_indices[index]]
            candidates = candidates[
                (candidates > root) & keep_mask[candidates] & (detections.labels[candidates] == detections.labels[root])
            ]
            duplicates = _find_duplicates(detections.boxes, tile_boxes, index, candidates)
            keep_mask[duplicates] = False
            if is_truncated[index] and len(duplicates):
                fragments = boxes[[root, *duplicates]]
                boxes[root] = *fragments[:, :2].min(0), *fragments[:, 2:].max(0)
                stack += duplicates.tolist()
    return detections.replace_boxes(boxes)[keep_mask]


def _find_duplicates(
    boxes: NDArray[np.float32], tile_boxes: NDArray[np.float32], index: int, candidates: NDArray[np.intp]
) -> NDArray[np.intp]:
    """Return the indices in `candidates` that detect the same defect as `boxes[index]`, from another tile."""
    is_overlapping = ((boxes[candidates, :2] < boxes[index, 2:]) & (boxes[candidates, 2:] > boxes[index, :2])).all(1)
    duplicates = []
    for candidate in candidates[is_overlapping & (tile_boxes[candidates] != tile_boxes[index]).any(1)].tolist():
        pair = [index, candidate]
        clipped = boxes[pair].clip(np.tile(tile_boxes[pair, :2].max(0), 2), np.tile(tile_boxes[pair, 2:].min(0), 2))
        if compute_box_ious(clipped[:1], clipped[1:]).item() > DUPLICATE_IOU_THRESHOLD:
            duplicates.append(candidate)
    return np.array(duplicates, np.intp)


def _clip_to_image(detections: Defects, width: int, height: int) -> Defects:
    """Clip the boxes to the unpadded image, and drop those that lie entirely in the padding."""
    boxes = np.minimum(np.maximum(detections.boxes, 0), np.array([width, height, width, height], np.float32))
    has_extent = boxes[:, 2:] > boxes[:, :2]
    clipped = detections.replace_boxes(boxes)
    return clipped if has_extent.all() else clipped[has_extent[:, 0] & has_extent[:, 1]]
