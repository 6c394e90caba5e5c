"""A lightweight backbone, a top-down neck, and a head that predicts a box, scores and segmentation for each cell."""

import math
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from castscan.model_card.plan import Plan
from castscan.models.common.backbones import create_timm_backbone, load_pretrained_weights, normalize_pixels
from castscan.models.common.protocol import Detector, Target
from castscan.models.pinpoint.fusion import fuse_early_layers
from castscan.models.pinpoint.loss import compute_detection_losses, compute_segmentation_loss
from castscan.models.pinpoint.refinement_head import RefinementHead
from castscan.params.pinpoint import PinpointParams

_PRIOR_PROBABILITY = 0.01  # every cell's score at initialization
_TTA_FLIP_AXES = ((0,), (1,), (0, 1))


def _build_separable_conv(in_channels: int, out_channels: int, kernel_size: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(in_channels, in_channels, kernel_size, padding=kernel_size // 2, groups=in_channels, bias=False),
        nn.Conv2d(in_channels, out_channels, 1, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(inplace=True),
    )


class Pinpoint(Detector):
    def __init__(self, class_count: int, plan: Plan, params: PinpointParams) -> None:
        super().__init__()
        self.plan, self.params, self.class_count = plan, params, class_count
        self.strides = [stride for stride in (4, 8, 16, 32) if plan.stride <= stride <= plan.depth]
        self.backbone = self._build_backbone(pretrained=False)
        neck_channels = [params.neck_channels // (2 if stride == 4 else 1) for stride in self.strides]
        self.laterals = nn.ModuleList(
            nn.Sequential(nn.Conv2d(in_channels, out_channels, 1, bias=False), nn.BatchNorm2d(out_channels))
            for in_channels, out_channels in zip(self.backbone.feature_info.channels(), neck_channels, strict=True)
        )
        self.context = _build_separable_conv(neck_channels[-1], neck_channels[-1], 5)
        # `descents` (the top-down convolutions) and `second_look` are state_dict keys in saved weights.
        self.descents = nn.ModuleList(
            _build_separable_conv(coarse_channels, fine_channels, 3)
            for coarse_channels, fine_channels in pairwise(neck_channels[::-1])
        )
        self.tower = _build_separable_conv(neck_channels[0], neck_channels[0], 3)
        self.head = nn.Conv2d(neck_channels[0], 4 + 2 * class_count, 1)
        self.second_look = RefinementHead(neck_channels[0], class_count, plan.stride)
        assert self.head.bias is not None
        nn.init.normal_(self.head.weight, std=0.01)
        nn.init.zeros_(self.head.bias[:4])
        nn.init.constant_(self.head.bias[4:], math.log(_PRIOR_PROBABILITY / (1 - _PRIOR_PROBABILITY)))

    def _build_backbone(self, *, pretrained: bool) -> Any:
        backbone = create_timm_backbone(self.params.backbone, self.plan.channels, self.strides)
        if pretrained:
            load_pretrained_weights(backbone, self.params.backbone, self.plan.channels)
        fuse_early_layers(backbone, self.plan.channels)
        return backbone

    def load_imagenet_weights(self) -> None:
        self.backbone.load_state_dict(self._build_backbone(pretrained=True).state_dict())

    def get_parameter_groups(self) -> dict[str, list[nn.Module]]:
        head = [self.laterals, self.context, self.descents, self.tower, self.head, self.second_look]
        return {"backbone": [self.backbone], "head": head}

    def _extract_features(self, pixels: Tensor) -> Tensor:
        backbone_features = self.backbone(normalize_pixels(pixels))
        lateral_features = [lateral(level) for lateral, level in zip(self.laterals, backbone_features, strict=True)]
        merged = lateral_features.pop()
        merged = merged + self.context(merged)
        for top_down_conv in self.descents:
            merged = lateral_features.pop() + F.interpolate(top_down_conv(merged), scale_factor=2.0)
        features: Tensor = self.tower(merged)
        return features.float()

    def _run_dense_head(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the cells' centers, boxes and score logits, flattened, and their segmentation logits as a grid."""
        rows, columns = (
            torch.arange(size, device=features.device, dtype=features.dtype) + 0.5 for size in features.shape[2:]
        )
        centers = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), dim=-1).reshape(-1, 2) * self.plan.stride
        box_outputs, logits, segmentation_logits = (
            self.head(features).permute(0, 2, 3, 1).split([4, self.class_count, self.class_count], dim=-1)
        )
        # The distance from the cell center to an edge can be negative, because a defect can be smaller than a cell.
        distances = (box_outputs.flatten(1, 2).clamp(max=6).exp() * 3 - 1) * self.plan.stride
        boxes = torch.cat([centers - distances[..., :2], centers + distances[..., 2:]], dim=-1)
        return centers, boxes, logits.flatten(1, 2), segmentation_logits

    def _predict_cells(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Return each cell's box and score logits, followed by segmentation logits if `plan.use_segmentation`."""
        features = self._extract_features(pixels)
        with torch.autocast(pixels.device.type, enabled=False):  # half precision is too coarse for box coordinates
            _, boxes, logits, segmentation_logits = self._run_dense_head(features)
            boxes, logits = self.second_look(features, boxes, logits)
        return (
            boxes,
            torch.cat([logits, segmentation_logits.flatten(1, 2)], dim=-1) if self.plan.use_segmentation else logits,
        )

    def _predict_flipped(self, pixels: Tensor, axes: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        """Predict on `pixels` flipped along `axes` (0 is x), and map the result back to the unflipped image."""
        height, width = pixels.shape[2:]
        # Round up in the same form as the convolutions, so that the exporter can prove that the sizes are equal.
        grid_shape = [(size - 1) // self.plan.stride + 1 for size in (height, width)]
        boxes, logits = (
            output.unflatten(1, grid_shape).flip([2 - axis for axis in axes]).flatten(1, 2)
            for output in self._predict_cells(pixels.flip([3 - axis for axis in axes]))
        )
        edges = list(boxes.unbind(-1))
        for axis in axes:
            size = (width, height)[axis]
            edges[axis], edges[axis + 2] = size - edges[axis + 2], size - edges[axis]
        return torch.stack(edges, dim=-1), logits

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        boxes, logits = self._predict_cells(pixels)
        if self.params.use_tta:
            predictions = [(boxes, logits), *(self._predict_flipped(pixels, axes) for axes in _TTA_FLIP_AXES)]
            boxes, logits = (torch.stack(outputs).mean(0) for outputs in zip(*predictions, strict=True))
        return boxes, logits.sigmoid()

    def compute_losses(self, pixels: Tensor, targets: list[Target]) -> dict[str, Tensor]:
        features = self._extract_features(pixels)
        with torch.autocast(pixels.device.type, enabled=False):
            centers, boxes, logits, segmentation_logits = self._run_dense_head(features)
            stages = {"dense": (boxes, logits), "refined": self.second_look(features, boxes, logits)}
            losses = {
                f"{stage}_{name}": loss
                for stage, (stage_boxes, stage_logits) in stages.items()
                for name, loss in compute_detection_losses(
                    centers, stage_boxes, stage_logits, targets, self.plan.stride
                ).items()
            }
            if masks := [target.mask for target in targets if target.mask is not None]:
                losses["segmentation"] = compute_segmentation_loss(
                    segmentation_logits.permute(0, 3, 1, 2), torch.stack(masks)
                )
        return losses
