"""A timm backbone with input normalization, shared by the three published detectors."""

import torch
from torch import Tensor, nn

from castscan.models.common.backbones import create_timm_backbone, load_pretrained_weights

IMAGENET_MEAN = (123.675, 116.28, 103.53)
IMAGENET_STD = (58.395, 57.12, 57.375)


class FeatureExtractor(nn.Module):
    """Maps pixels in [0, 255] to one feature map per stride."""

    mean: Tensor
    std: Tensor

    def __init__(self, backbone_name: str, channel_count: int, strides: list[int]) -> None:
        super().__init__()
        self.backbone_name, self.channel_count = backbone_name, channel_count
        self.features = create_timm_backbone(backbone_name, channel_count, strides)
        self.out_channels: list[int] = self.features.feature_info.channels()
        for name, rgb in (("mean", IMAGENET_MEAN), ("std", IMAGENET_STD)):
            self.register_buffer(
                name, torch.tensor(rgb).view(channel_count, -1).mean(1).view(-1, 1, 1), persistent=False
            )

    def forward(self, pixels: Tensor) -> list[Tensor]:
        return list(self.features((pixels - self.mean) / self.std))

    def load_imagenet_weights(self) -> None:
        load_pretrained_weights(self.features, self.backbone_name, self.channel_count)
