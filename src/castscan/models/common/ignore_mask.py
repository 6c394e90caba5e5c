"""The locations in a training crop that count as neither defect nor background."""

import torch
from torch import Tensor

from castscan.models.common.protocol import Target


def compute_ignore_mask(points: Tensor, target: Target) -> Tensor:
    """Return which `points` (N x 2) are in `target.ignored_boxes` and not in `target.boxes`."""
    if not len(target.ignored_boxes):
        return points.new_zeros(len(points), dtype=torch.bool)
    return _is_in_any_box(points, target.ignored_boxes) & ~_is_in_any_box(points, target.boxes)


def _is_in_any_box(points: Tensor, boxes: Tensor) -> Tensor:
    return ((points[:, None] >= boxes[:, :2]) & (points[:, None] <= boxes[:, 2:])).all(2).any(1)
