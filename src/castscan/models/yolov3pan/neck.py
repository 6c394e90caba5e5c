"""YOLOv3's top-down path and heads, and the bottom-up path between them. Lists are ordered from fine to coarse."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from castscan.params.yolov3pan import YoloV3PanParams

YOLOV3_CHANNELS = (128, 256, 512)


def compute_neck_channels(params: YoloV3PanParams) -> list[int]:
    return [8 * round(channel_count * params.width_multiplier / 8) for channel_count in YOLOV3_CHANNELS]


def build_conv(
    in_channels: int, out_channels: int, kernel_size: int = 1, stride: int = 1, groups: int = 1
) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, groups=groups, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.LeakyReLU(0.1, inplace=True),
    )


def build_downsampling_conv(in_channels: int, out_channels: int, params: YoloV3PanParams) -> nn.Sequential:
    if params.downsampling == "separable":
        return nn.Sequential(
            build_conv(in_channels, in_channels, 3, 2, groups=in_channels), build_conv(in_channels, out_channels)
        )
    return build_conv(in_channels, out_channels, 3, 2)


def build_conv_block(in_channels: int, out_channels: int, params: YoloV3PanParams) -> nn.Sequential:
    """Stack `params.convolution_count` alternating 1×1 and 3×3 convolutions."""
    layers = [build_conv(in_channels, out_channels)]
    for _ in range(params.convolution_count // 2):
        layers += [build_conv(out_channels, 2 * out_channels, 3), build_conv(2 * out_channels, out_channels)]
    return nn.Sequential(*layers)


def build_head(in_channels: int, out_channels: int) -> nn.Sequential:
    return nn.Sequential(build_conv(in_channels, 2 * in_channels, 3), nn.Conv2d(2 * in_channels, out_channels, 1))


class TopDownPath(nn.Module):
    def __init__(self, in_channels: list[int], params: YoloV3PanParams) -> None:
        super().__init__()
        channels = compute_neck_channels(params)
        self.coarsest = build_conv_block(in_channels[2], channels[2], params)
        # `narrow` (channel reduction) is a state_dict key in saved weights.
        self.narrow = nn.ModuleList(build_conv(channels[scale + 1], channels[scale]) for scale in (0, 1))
        self.merge = nn.ModuleList(
            build_conv_block(channels[scale] + in_channels[scale], channels[scale], params) for scale in (0, 1)
        )

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        outputs = [self.coarsest(features[2])]
        for scale in (1, 0):
            upsampled = functional.interpolate(self.narrow[scale](outputs[0]), scale_factor=2.0)
            outputs.insert(0, self.merge[scale](torch.cat([upsampled, features[scale]], 1)))
        return outputs


class BottomUpPath(nn.Module):
    def __init__(self, params: YoloV3PanParams) -> None:
        super().__init__()
        channels = compute_neck_channels(params)
        # `down` (downsampling) is a state_dict key in saved weights.
        self.down = nn.ModuleList(
            build_downsampling_conv(channels[scale - 1], channels[scale], params) for scale in (1, 2)
        )
        self.merge = nn.ModuleList(build_conv_block(2 * channels[scale], channels[scale], params) for scale in (1, 2))

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        outputs = [features[0]]
        for downsample, merge, lateral in zip(self.down, self.merge, features[1:], strict=True):
            outputs.append(merge(torch.cat([downsample(outputs[-1]), lateral], 1)))
        return outputs
