"""Refines the boxes and scores of the top-k cells, from features sampled inside and just outside each box."""

from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Offsets from the box center, in half sizes: nine points inside the box, and one beyond each edge.
_SAMPLE_OFFSETS = (*product((-0.7, 0, 0.7), repeat=2), (-1.4, 0), (1.4, 0), (0, -1.4), (0, 1.4))
_SAMPLE_CHANNELS, _HIDDEN_DIM = 24, 96
_MEAN_LOG_HALF_SIZE = 2.5


class RefinementHead(nn.Module):
    """The dense head biases every box toward the mean size. This head samples features at the defect's boundary."""

    sample_offsets: Tensor

    def __init__(self, in_channels: int, class_count: int, stride: int) -> None:
        super().__init__()
        self.stride = stride
        self.register_buffer("sample_offsets", torch.tensor(_SAMPLE_OFFSETS), persistent=False)
        # `narrow` (channel reduction) and `change` (delta prediction) are state_dict keys in saved weights.
        self.narrow = nn.Sequential(
            nn.Conv2d(in_channels, _SAMPLE_CHANNELS, 1, bias=False), nn.BatchNorm2d(_SAMPLE_CHANNELS)
        )
        self.hidden = nn.Sequential(
            nn.Linear(_SAMPLE_CHANNELS * len(_SAMPLE_OFFSETS) + 2, _HIDDEN_DIM), nn.LayerNorm(_HIDDEN_DIM), nn.ReLU()
        )
        self.change = nn.Linear(_HIDDEN_DIM, 4 + class_count)
        nn.init.normal_(self.change.weight, std=0.003)
        nn.init.zeros_(self.change.bias)

    def forward(self, features: Tensor, boxes: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        """`boxes` is batch x cells x 4, and `logits` is batch x cells x class_count."""
        boxes, logits = boxes.detach(), logits.detach()  # the dense head has its own loss
        height, width = features.shape[2:]
        top_logits, top_indices = (tensor[..., None] for tensor in logits.amax(-1).topk(2 * (height + width)))
        box_indices = top_indices.expand(-1, -1, 4)
        top_left, bottom_right = boxes.gather(1, box_indices).split(2, dim=-1)
        centers, half_sizes = (top_left + bottom_right) / 2, ((bottom_right - top_left) / 2).clamp(min=2)
        x, y = ((centers[:, :, None] + half_sizes[:, :, None] * self.sample_offsets) * (2 / self.stride)).unbind(-1)
        # An explicit transpose, because OpenVINO's implicit layout conversion takes four times as long.
        reduced_features = self.narrow(features).permute(0, 2, 3, 1).flatten(1, 2).transpose(1, 2)
        reduced_features = reduced_features.reshape(-1, _SAMPLE_CHANNELS, height, width)
        samples = F.grid_sample(reduced_features, torch.stack([x / width, y / height], -1) - 1, align_corners=False)
        box_features = torch.cat([samples.permute(0, 2, 3, 1).flatten(2), half_sizes.log() - _MEAN_LOG_HALF_SIZE], -1)
        # The deltas decay to zero at the k-th cell, so that a tie at the top-k cutoff does not change the output.
        deltas = self.change(self.hidden(box_features)) * (top_logits - top_logits[:, -1:]).clamp(max=1)
        return (
            boxes.scatter_add(1, box_indices, deltas[..., :4] * torch.cat([half_sizes, half_sizes], -1) / 2),
            logits.scatter_add(1, top_indices.expand(-1, -1, logits.shape[2]), deltas[..., 4:]),
        )
