"""The container for both ground truth and predictions, and box operations."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pycocotools import mask as coco_masks

MAX_DETECTIONS_PER_CLASS = 100

# A COCO segmentation in pixels of the upright image: a list of flat polygons, or an RLE mapping.
type Mask = list[list[float]] | dict[str, Any]
type MinScore = float | NDArray[np.float32]  # a scalar, or one value per class


@dataclass(frozen=True)
class Defects:
    """Boxes are (x1, y1, x2, y2), in pixels of the upright image unless a function says otherwise."""

    boxes: NDArray[np.float32]
    labels: NDArray[np.int64]  # indices into the dataset's or the model's classes
    scores: NDArray[np.float32]  # 1 for ground truth
    masks: tuple[Mask | None, ...]

    @classmethod
    def from_arrays(
        cls,
        boxes: ArrayLike = (),
        labels: ArrayLike = (),
        scores: ArrayLike | None = None,
        masks: Sequence[Mask | None] | None = None,
    ) -> Self:
        box_array = np.asarray(boxes, np.float32).reshape(-1, 4)
        return cls(
            box_array,
            np.asarray(labels, np.int64),
            np.ones(len(box_array), np.float32) if scores is None else np.asarray(scores, np.float32),
            (None,) * len(box_array) if masks is None else tuple(masks),
        )

    @classmethod
    def concatenate(cls, defects_list: Sequence[Defects]) -> Self:
        if not defects_list:
            return cls.from_arrays()
        return cls(
            np.concatenate([defects.boxes for defects in defects_list]),
            np.concatenate([defects.labels for defects in defects_list]),
            np.concatenate([defects.scores for defects in defects_list]),
            tuple(mask for defects in defects_list for mask in defects.masks),
        )

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, key: NDArray[Any] | slice | list[int]) -> Self:
        indices = np.arange(len(self))[key]
        masks = tuple(self.masks[index] for index in indices.tolist()) if any(self.masks) else (None,) * len(indices)
        return type(self)(self.boxes.take(indices, axis=0), self.labels[indices], self.scores[indices], masks)

    @property
    def box_sizes(self) -> NDArray[np.float32]:
        """Width and height of each box."""
        return self.boxes[:, 2:] - self.boxes[:, :2]

    def is_above(self, min_score: MinScore) -> NDArray[np.bool_]:
        return self.scores >= (min_score[self.labels] if isinstance(min_score, np.ndarray) else min_score)

    def round_boxes(self) -> list[list[float]]:
        """Return the boxes as a record has them."""
        return list(self.boxes.astype(float).round(2).tolist())

    def replace_boxes(self, boxes: ArrayLike) -> Self:
        return type(self)(np.asarray(boxes, np.float32).reshape(-1, 4), self.labels, self.scores, self.masks)


def compute_box_areas(boxes: NDArray[np.float32]) -> NDArray[np.float32]:
    return (boxes[:, 2] - boxes[:, 0]).clip(0) * (boxes[:, 3] - boxes[:, 1]).clip(0)


def compute_box_intersections(boxes1: NDArray[np.float32], boxes2: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the pairwise intersection areas, as `len(boxes1)` x `len(boxes2)`."""
    width = np.minimum(boxes1[:, None, 2], boxes2[:, 2]) - np.maximum(boxes1[:, None, 0], boxes2[:, 0])
    height = np.minimum(boxes1[:, None, 3], boxes2[:, 3]) - np.maximum(boxes1[:, None, 1], boxes2[:, 1])
    areas: NDArray[np.float32] = width.clip(0) * height.clip(0)
    return areas


def compute_box_ious(boxes1: NDArray[np.float32], boxes2: NDArray[np.float32]) -> NDArray[np.float32]:
    if not len(boxes1) or not len(boxes2):
        return np.zeros((len(boxes1), len(boxes2)), np.float32)
    # One pass in C, where numpy would take a dozen. Its result is column-major, hence the swap and the transpose.
    return np.asarray(coco_masks.iou(convert_to_xywh(boxes2), convert_to_xywh(boxes1), [0] * len(boxes1)).T, np.float32)


def convert_to_xywh(boxes: NDArray[np.float32]) -> NDArray[np.float64]:
    """Convert to (x, y, width, height), the format of OpenCV and COCO."""
    columns = np.array(boxes.T, np.float64, order="C")
    columns[2:] -= columns[:2]
    return columns.T.copy()
