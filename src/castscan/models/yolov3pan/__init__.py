"""YOLOv3, with or without PANet's bottom-up path."""

from typing import Any

import torch
from torch import Tensor, nn

from castscan.model_card.plan import Plan
from castscan.models.common.feature_extractor import FeatureExtractor
from castscan.models.common.protocol import Detector, Target
from castscan.models.yolov3pan.grid import ANCHORS_PER_SCALE, AnchorGrid
from castscan.models.yolov3pan.loss import compute_yolo_losses, match_anchors
from castscan.models.yolov3pan.neck import BottomUpPath, TopDownPath, build_head, compute_neck_channels
from castscan.params.yolov3pan import YoloV3PanParams

OBJECTNESS_PRIOR_LOGIT = -4.5  # nearly every anchor is background; this prior saves the steps needed to learn that


class YoloV3Pan(Detector):
    anchor_sizes: Tensor

    def __init__(self, class_count: int, plan: Plan, params: YoloV3PanParams) -> None:
        super().__init__()
        self.params, self.outputs_per_anchor = params, 5 + class_count
        self.strides = [plan.stride, 2 * plan.stride, 4 * plan.stride]
        self.register_buffer("anchor_sizes", torch.tensor(plan.anchors, dtype=torch.float32), persistent=False)
        self.backbone = FeatureExtractor(params.backbone, plan.channels, self.strides)
        self.top_down = TopDownPath(self.backbone.out_channels, params)
        self.bottom_up = BottomUpPath(params) if params.use_bottom_up_path else nn.Identity()
        heads = [
            build_head(in_channels, ANCHORS_PER_SCALE * self.outputs_per_anchor)
            for in_channels in compute_neck_channels(params)
        ]
        for *_, output_conv in heads:
            assert isinstance(output_conv, nn.Conv2d) and output_conv.bias is not None
            nn.init.normal_(output_conv.weight, std=0.01)
            nn.init.zeros_(output_conv.bias)
            nn.init.constant_(output_conv.bias[4 :: self.outputs_per_anchor], OBJECTNESS_PRIOR_LOGIT)
        self.heads = nn.ModuleList(heads)

    def run_network(self, pixels: Tensor) -> tuple[Tensor, AnchorGrid]:
        """Return each anchor's raw outputs (center offsets, log sizes, objectness and class logits), and the grid."""
        features = self.bottom_up(self.top_down(self.backbone(pixels)))
        head_outputs = [head(level) for head, level in zip(self.heads, features, strict=True)]
        outputs = torch.cat(
            [level.permute(0, 2, 3, 1).reshape(level.shape[0], -1, self.outputs_per_anchor) for level in head_outputs],
            1,
        )
        return outputs.float(), AnchorGrid.from_feature_maps(
            head_outputs, self.strides, self.anchor_sizes, 2 if self.params.anchor_matching == "nearby" else 1
        )

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        outputs, grid = self.run_network(pixels)
        return grid.decode_boxes(outputs), outputs[..., 4:5].sigmoid() * outputs[..., 5:].sigmoid()

    def compute_losses(self, pixels: Tensor, targets: list[Target]) -> dict[str, Tensor]:
        outputs, grid = self.run_network(pixels)
        image_shape = (pixels.shape[2], pixels.shape[3])
        matches = match_anchors(
            targets, self.anchor_sizes, self.strides, image_shape, self.params.anchor_matching == "nearby"
        )
        return compute_yolo_losses(outputs, grid, matches, targets, self.params)

    def get_parameter_groups(self) -> dict[str, list[nn.Module]]:
        return {"backbone": [self.backbone], "neck": [self.top_down, self.bottom_up], "head": [self.heads]}

    def load_imagenet_weights(self) -> None:
        self.backbone.load_imagenet_weights()


def build_detector(class_count: int, plan: Plan, settings: dict[str, Any]) -> Detector:
    return YoloV3Pan(class_count, plan, YoloV3PanParams.model_validate(settings, by_name=False))
