"""pinpoint's label assignment and losses."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from castscan.models.common.protocol import Target

_CELLS_PER_DEFECT = 9


def compute_detection_losses(
    centers: Tensor, boxes: Tensor, logits: Tensor, targets: list[Target], stride: int
) -> dict[str, Tensor]:
    """Train each cell's score toward the quality of its box, so that a defect's best box ranks first."""
    gt_boxes = _pad_batch([target.boxes for target in targets])
    gt_labels = _pad_batch([target.labels for target in targets])
    ignored_boxes = _pad_batch([target.ignored_boxes for target in targets])
    scores = logits.sigmoid()
    with torch.no_grad():
        quality = _assign_cells(centers, boxes, scores, gt_boxes, gt_labels, stride)
        cell_weights, matched_indices = quality.max(dim=1)
        class_indices = gt_labels[:, None].expand(-1, len(centers), -1)
        target_scores = torch.zeros_like(logits).scatter_reduce_(2, class_indices, quality.transpose(1, 2), "amax")
        is_in_ignored_box = (centers[:, None] > ignored_boxes[:, None, :, :2]) & (
            centers[:, None] < ignored_boxes[:, None, :, 2:]
        )
        valid_mask = ~is_in_ignored_box.all(3).any(2) | (cell_weights > 0)
        target_boxes = gt_boxes.gather(1, matched_indices[..., None].expand(-1, -1, 4))
    score_loss = (
        F.binary_cross_entropy_with_logits(logits, target_scores, reduction="none") * (scores - target_scores) ** 2
    )
    box_loss = 1 - _compute_iou(boxes, target_boxes) + _compute_corner_distance(boxes, target_boxes)
    loss_scale = 2 / cell_weights.sum().clamp(min=1)
    return {
        "score": (score_loss * valid_mask[..., None]).sum() * loss_scale,
        "box": (box_loss * cell_weights).sum() * loss_scale,
    }


def compute_segmentation_loss(logits: Tensor, masks: Tensor) -> Tensor:
    """Compute Dice + BCE on the fraction of each cell that each class occupies.

    This supervises every cell of a defect, not only the few that are assigned to its box.
    """
    labels = torch.arange(1, logits.shape[1] + 1, device=masks.device).view(-1, 1, 1)
    ground_truth = F.avg_pool2d((masks[:, None] == labels).float(), masks.shape[-1] // logits.shape[-1])
    predictions = logits.sigmoid()
    dice = (2 * (predictions * ground_truth).sum((0, 2, 3)) + 1) / ((predictions + ground_truth).sum((0, 2, 3)) + 1)
    return 1 - dice.mean() + 3 * F.binary_cross_entropy_with_logits(logits, ground_truth)


def _assign_cells(
    centers: Tensor, boxes: Tensor, scores: Tensor, gt_boxes: Tensor, gt_labels: Tensor, stride: int
) -> Tensor:
    """Return target scores (batch x defects x cells): positive for each defect's best-aligned cells, otherwise 0."""
    gt_sizes, gt_centers = gt_boxes[..., 2:] - gt_boxes[..., :2], (gt_boxes[..., :2] + gt_boxes[..., 2:]) / 2
    half_sizes = (gt_sizes / 2).clamp(min=stride)  # so that a defect smaller than a cell still gets cells
    dx = (centers[:, 0] - gt_centers[..., :1]).abs() / half_sizes[..., :1]
    dy = (centers[:, 1] - gt_centers[..., 1:]).abs() / half_sizes[..., 1:]
    center_prior = (-1.5 * (dx**2 + dy**2)).exp() * ((dx < 1) & (dy < 1) & (gt_sizes[..., :1] > 0))
    ious = _compute_iou(boxes[:, None], gt_boxes[:, :, None])
    gt_class_scores = scores.transpose(1, 2).gather(1, gt_labels[..., None].expand(-1, -1, len(centers)))
    alignment = gt_class_scores.sqrt() * (ious + 0.01) ** 3 * center_prior
    alignment = alignment * (alignment >= alignment.topk(min(_CELLS_PER_DEFECT, len(centers)), dim=2).values[..., -1:])
    max_iou = (ious * (alignment > 0)).amax(2, keepdim=True).clamp(min=0.1)
    return alignment / alignment.amax(2, keepdim=True).clamp(min=1e-30) * max_iou


def _pad_batch(tensors: list[Tensor]) -> Tensor:
    """Stack `tensors` with zero padding, to at least one row per crop."""
    return pad_sequence([*tensors, tensors[0].new_zeros((1, *tensors[0].shape[1:]))], batch_first=True)[:-1]


def _compute_iou(boxes: Tensor, gt_boxes: Tensor) -> Tensor:
    x1, y1, x2, y2 = boxes.unbind(-1)
    left, top, right, bottom = gt_boxes.unbind(-1)
    intersection = (x2.minimum(right) - x1.maximum(left)).relu() * (y2.minimum(bottom) - y1.maximum(top)).relu()
    return intersection / ((x2 - x1).relu() * (y2 - y1).relu() + (right - left) * (bottom - top) - intersection + 1e-6)


def _compute_corner_distance(boxes: Tensor, gt_boxes: Tensor) -> Tensor:
    """Return the squared distance, relative to the enclosing box's diagonal. It has a gradient even at zero IoU."""
    enclosing_sizes = boxes[..., 2:].maximum(gt_boxes[..., 2:]) - boxes[..., :2].minimum(gt_boxes[..., :2])
    return ((boxes - gt_boxes) ** 2).sum(-1) / 2 / ((enclosing_sizes**2).sum(-1) + 1e-6)
