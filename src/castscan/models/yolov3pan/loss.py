"""YOLOv3's label assignment and losses."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, one_hot
from torchvision.ops import complete_box_iou, complete_box_iou_loss

from castscan.models.common.ignore_mask import compute_ignore_mask
from castscan.models.common.protocol import Target
from castscan.models.yolov3pan.grid import ANCHORS_PER_SCALE, AnchorGrid
from castscan.params.yolov3pan import YoloV3PanParams

NEARBY_ANCHOR_COUNT = 3
IGNORE_CIOU_THRESHOLD = 0.5  # with `matching: best`, an unmatched prediction above this CIoU has no objectness loss


class AnchorMatches(NamedTuple):
    """One row per pair of a defect and an anchor that is assigned to it."""

    batch_indices: Tensor
    anchor_indices: Tensor
    boxes: Tensor
    labels: Tensor


def match_anchors(
    targets: list[Target], anchor_sizes: Tensor, strides: list[int], image_shape: tuple[int, int], use_nearby: bool
) -> AnchorMatches:
    """Assign each defect the anchors with the most similar shape by CIoU, in the cells nearest to its center."""
    boxes = torch.cat([target.boxes for target in targets]).float()
    labels = torch.cat([target.labels for target in targets])
    batch_indices = torch.cat([torch.full_like(target.labels, index) for index, target in enumerate(targets)])
    box_sizes = boxes[:, 2:] - boxes[:, :2]
    shape_cious = complete_box_iou(torch.cat([-box_sizes, box_sizes], 1), torch.cat([-anchor_sizes, anchor_sizes], 1))
    size_indices = shape_cious.topk(NEARBY_ANCHOR_COUNT if use_nearby else 1).indices  # defects x anchors

    cell_sizes = labels.new_tensor(strides)
    cell_counts = labels.new_tensor(image_shape[::-1]) // cell_sizes[:, None]  # scales x (columns, rows)
    anchor_counts = cell_counts.prod(1) * ANCHORS_PER_SCALE
    scale_indices = (size_indices // ANCHORS_PER_SCALE)[..., None]
    grid_sizes = cell_counts[scale_indices]
    centers_in_cells = (boxes[:, :2] + box_sizes / 2)[:, None, None] / cell_sizes[scale_indices][..., None]
    cells = centers_in_cells.long().minimum(grid_sizes - 1)  # defects x anchors x cells x 2
    if use_nearby:
        neighbor_directions = torch.where(centers_in_cells - cells < 0.5, -1, 1)
        cells = cells + neighbor_directions * labels.new_tensor([[0, 0], [1, 0], [0, 1]])
    anchor_indices = (
        (anchor_counts.cumsum(0) - anchor_counts)[scale_indices]
        + (cells[..., 1] * grid_sizes[..., 0] + cells[..., 0]) * ANCHORS_PER_SCALE
        + (size_indices % ANCHORS_PER_SCALE)[..., None]
    )
    is_on_grid = ((cells >= 0) & (cells < grid_sizes)).all(-1)
    defect_indices = is_on_grid.nonzero()[:, 0]
    return AnchorMatches(
        batch_indices[defect_indices], anchor_indices[is_on_grid], boxes[defect_indices], labels[defect_indices]
    )


def compute_yolo_losses(
    outputs: Tensor, grid: AnchorGrid, matches: AnchorMatches, targets: list[Target], params: YoloV3PanParams
) -> dict[str, Tensor]:
    """Sum each loss over anchors and average it over the batch. `outputs` is batch x anchors x (5 + class_count)."""
    matched_outputs, matched_anchors = (
        outputs[matches.batch_indices, matches.anchor_indices],
        grid.select_anchors(matches.anchor_indices),
    )
    ciou_losses = complete_box_iou_loss(matched_anchors.decode_boxes(matched_outputs), matches.boxes)
    box_loss = (
        ciou_losses.sum()
        if params.box_loss == "ciou"
        else _compute_center_size_loss(matched_outputs, matched_anchors, matches.boxes)
    )

    class_count = outputs.shape[2] - 5
    class_targets = (1 - params.label_smoothing) * one_hot(
        matches.labels, class_count
    ) + params.label_smoothing / class_count
    # `matching: nearby` assigns nine anchors to a defect, so objectness must rank them by box quality.
    box_quality = (
        (1 - ciou_losses.detach()).clamp(0, 1) if params.anchor_matching == "nearby" else torch.ones_like(ciou_losses)
    )
    losses = {
        "box": params.box_loss_weight * box_loss,
        "objectness": _compute_objectness_loss(outputs, grid, matches, box_quality, targets, params),
        "class": binary_cross_entropy_with_logits(matched_outputs[:, 5:], class_targets, reduction="sum"),
    }
    return {name: loss / len(targets) for name, loss in losses.items()}


def _compute_center_size_loss(outputs: Tensor, anchors: AnchorGrid, gt_boxes: Tensor) -> Tensor:
    target_offsets = ((gt_boxes[:, :2] + gt_boxes[:, 2:]) / 2 - anchors.centers) / anchors.offset_ranges + 0.5
    target_log_sizes = ((gt_boxes[:, 2:] - gt_boxes[:, :2]) / anchors.sizes).log()
    center_loss = binary_cross_entropy_with_logits(outputs[:, :2], target_offsets, reduction="sum")
    return center_loss + (outputs[:, 2:4] - target_log_sizes).square().sum()


def _compute_objectness_loss(
    outputs: Tensor,
    grid: AnchorGrid,
    matches: AnchorMatches,
    box_quality: Tensor,
    targets: list[Target],
    params: YoloV3PanParams,
) -> Tensor:
    logits = outputs[..., 4]
    with torch.no_grad():
        ignore_mask = torch.stack([compute_ignore_mask(grid.centers, target) for target in targets])
        if params.anchor_matching == "best":
            for batch_index, target in enumerate(targets):
                cious = complete_box_iou(grid.decode_boxes(outputs[batch_index]), target.boxes)
                ignore_mask[batch_index] |= (cious > IGNORE_CIOU_THRESHOLD).any(1)
        weights = (~ignore_mask).float() * params.no_object_loss_weight
        weights[matches.batch_indices, matches.anchor_indices] = 1
        flat_indices = matches.batch_indices * logits.shape[1] + matches.anchor_indices
        target_scores = (
            box_quality.new_zeros(logits.numel())
            .scatter_reduce(0, flat_indices, box_quality, "amax")
            .view(logits.shape)
        )
    return binary_cross_entropy_with_logits(logits, target_scores, weights, reduction="sum")
