"""ultralytics' DetectionModel and loss, with its native backbone or a timm backbone."""

import re
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.ops import box_convert
from ultralytics.nn.modules import Conv, Index
from ultralytics.nn.tasks import DetectionModel, torch_safe_load
from ultralytics.utils import ROOT, YAML
from ultralytics.utils.loss import v8DetectionLoss
from ultralytics.utils.tal import make_anchors

from castscan.errors import CastscanError
from castscan.model_card.plan import Plan
from castscan.models.common.feature_extractor import FeatureExtractor
from castscan.models.common.ignore_mask import compute_ignore_mask
from castscan.models.common.protocol import Detector, Target
from castscan.params.yolov5 import YoloV5Params

BACKBONE_LAYER_COUNT = 10
# Layer index in yolov5.yaml -> channel count in YOLOv5l, for the layers that the neck reads.
FEATURE_LAYER_CHANNELS = {4: 256, 6: 512, 9: 512}
IGNORED_LOGIT = -30.0  # contributes no loss and receives no gradient


class YoloV5(Detector):
    def __init__(self, class_count: int, plan: Plan, params: YoloV5Params) -> None:
        super().__init__()
        self.params = params
        config = YAML.load(ROOT / "cfg/models/v5/yolov5.yaml") | {"nc": class_count}
        self.backbone: FeatureExtractor | None = None
        self.network: Any
        if native_match := re.fullmatch("yolov5([nsmlx])u?", params.backbone):
            self.network = DetectionModel(config | {"scale": native_match[1]}, verbose=False)
        else:
            strides = [plan.stride * factor for factor in (1, 2, 4)]
            self.backbone = backbone = FeatureExtractor(params.backbone, plan.channels, strides)
            self.network = _build_neck_and_head(config, backbone.out_channels, strides, params)
        self.network.args = SimpleNamespace(box=7.5, cls=0.5, dfl=1.5)  # the loss weights in ultralytics' default.yaml
        head = self.network.model[-1]
        head.xyxy = True
        head.dynamic = True  # a cached grid would be exported as a constant

    def run_network(self, pixels: Tensor) -> Any:
        if self.backbone is None:
            return self.network(pixels.expand(-1, 3, -1, -1) / 255)
        return self.network(self.backbone(pixels))

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        predictions = self.run_network(pixels)[0].transpose(1, 2)
        return predictions[..., :4], predictions[..., 4:]

    def compute_losses(self, pixels: Tensor, targets: list[Target]) -> dict[str, Tensor]:
        criterion: Any = v8DetectionLoss(self.network)  # created per call, because it caches the network's device
        outputs = criterion.parse_output(self.run_network(pixels))
        gt_boxes = torch.cat([target.boxes for target in targets])
        ground_truth = {
            "batch_idx": torch.cat([torch.full_like(target.labels, index) for index, target in enumerate(targets)]),
            "cls": torch.cat([target.labels for target in targets]),
            "bboxes": box_convert(gt_boxes, "xyxy", "cxcywh")
            / gt_boxes.new_tensor([pixels.shape[3], pixels.shape[2]] * 2),
        }
        with torch.autocast(pixels.device.type, enabled=False):
            feature_maps = [level[:1, :1].float() for level in outputs["feats"]]  # the loss takes its dtype from these
            anchor_points, strides = make_anchors(feature_maps, criterion.stride)
            ignore_mask = torch.stack([compute_ignore_mask(anchor_points * strides, target) for target in targets])
            logits = outputs["scores"].float().masked_fill(ignore_mask[:, None], IGNORED_LOGIT)
            losses, _ = criterion(
                {"boxes": outputs["boxes"].float(), "scores": logits, "feats": feature_maps}, ground_truth
            )
        # ultralytics multiplies the loss by the batch size, and its published learning rate assumes that.
        return dict(zip(("box", "class", "dfl"), losses, strict=True))

    def get_parameter_groups(self) -> dict[str, list[nn.Module]]:
        *layers, head = self.network.model
        backbone = layers[:BACKBONE_LAYER_COUNT] if self.backbone is None else [self.backbone]
        neck = layers[BACKBONE_LAYER_COUNT:] if self.backbone is None else layers
        return {"backbone": backbone, "neck": neck, "head": [head.cv2, head.cv3]}

    def load_imagenet_weights(self) -> None:
        if self.backbone is None:
            name = self.params.backbone.removesuffix("u")
            raise CastscanError(
                f"yolov5.backbone is {name}, which has no ImageNet weights. Set yolov5.start to a checkpoint such as "
                f"{name}u.pt or to `random`, or set yolov5.backbone to a timm model such as resnet50.a1_in1k."
            )
        self.backbone.load_imagenet_weights()

    def read_checkpoint(self, path: Path) -> dict[str, Tensor]:
        if path.suffix != ".pt":
            return super().read_checkpoint(path)
        try:
            # ultralytics rewrites the path (yolov5s.pt becomes yolov5su.pt, and quotes are removed) and downloads the
            # file if that path is missing, even when offline. A copy with a neutral name avoids both.
            with TemporaryDirectory() as directory:
                checkpoint, _ = torch_safe_load(shutil.copyfile(path, Path(directory, "start.pt")), safe_only=True)
            state_dict = (checkpoint.get("ema") or checkpoint["model"]).float().state_dict()
        except Exception as error:  # a corrupt pickle can raise almost any exception type
            raise CastscanError(
                f"{path} is not a checkpoint that ultralytics saved, such as yolov5su.pt. (Checkpoints of the older, "
                "anchor-based YOLOv5, which have no `u` in their names, are incompatible.)"
            ) from error
        return {f"network.{key}": weight for key, weight in state_dict.items()}


def _build_neck_and_head(
    config: dict[str, Any], backbone_channels: list[int], strides: list[int], params: YoloV5Params
) -> Any:
    """Build a DetectionModel whose input is a backbone's three feature maps instead of pixels."""
    # Its constructor infers the strides from a forward pass on pixels, so strided 1×1 convolutions are placeholders.
    # SPPF is omitted: its pooling would span an entire training crop, but not an entire image.
    layers: list[list[Any]] = [[-1, 1, "nn.Identity", []] for _ in range(BACKBONE_LAYER_COUNT)]
    for (layer_index, channel_count), stride in zip(FEATURE_LAYER_CHANNELS.items(), strides, strict=True):
        layers[layer_index] = [0, 1, "Conv", [channel_count, 1, stride]]
    overrides = {
        "scales": {"lean": [0.33, params.width_multiplier, 512]},
        "scale": "lean",
        "reg_max": params.dfl_bin_count,
    }
    network: Any = DetectionModel(config | overrides | {"backbone": layers}, verbose=False)
    for level, (layer_index, in_channels) in enumerate(zip(FEATURE_LAYER_CHANNELS, backbone_channels, strict=True)):
        adapter: Any = nn.Sequential(Index(level), Conv(in_channels, network.model[layer_index].conv.out_channels))
        adapter.i, adapter.f = layer_index, 0
        network.model[layer_index] = adapter
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 0.1  # at ultralytics' 0.03, the statistics lag behind in a run of a few hundred steps
    for box_branch in network.model[-1].cv2:
        # Defects are small: initialize the edge distances at about one cell, not half of the DFL range.
        box_branch[-1].bias.data = -0.5 * torch.arange(params.dfl_bin_count).repeat(4)
    return network
