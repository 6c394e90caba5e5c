"""YOLOv3's anchor grid: three anchors per cell, at three scales."""

from typing import NamedTuple

import torch
from torch import Tensor

ANCHORS_PER_SCALE = 3
MAX_LOG_SIZE = 6  # keeps exp() finite early in training, while the predicted sizes are random


class AnchorGrid(NamedTuple):
    """One row per anchor, ordered by scale, row, column and anchor size."""

    centers: Tensor  # N x 2: the center of the anchor's cell, in pixels
    offset_ranges: Tensor  # N x 1: the width of the interval of box centers that the anchor can predict
    sizes: Tensor  # N x 2

    @classmethod
    def from_feature_maps(
        cls, feature_maps: list[Tensor], strides: list[int], anchor_sizes: Tensor, offset_range_cells: int
    ) -> AnchorGrid:
        scale_grids = []
        for feature_map, stride, sizes in zip(
            feature_maps, strides, anchor_sizes.view(-1, ANCHORS_PER_SCALE, 2), strict=True
        ):
            rows, columns = (torch.arange(size, device=feature_map.device) for size in feature_map.shape[2:])
            y, x = torch.meshgrid(rows, columns, indexing="ij")
            centers = (torch.stack([x, y], -1).reshape(-1, 1, 2) + 0.5) * stride + torch.zeros_like(sizes)
            offset_ranges = torch.full_like(centers[..., :1], stride * offset_range_cells)
            scale_grids.append(
                torch.cat([centers, offset_ranges, torch.zeros_like(centers) + sizes], -1).reshape(-1, 5)
            )
        return cls(*torch.cat(scale_grids).split([2, 1, 2], 1))

    def select_anchors(self, indices: Tensor) -> AnchorGrid:
        return AnchorGrid(self.centers[indices], self.offset_ranges[indices], self.sizes[indices])

    def decode_boxes(self, outputs: Tensor) -> Tensor:
        """Decode the first four `outputs` of each anchor to an xyxy box."""
        centers = self.centers + (outputs[..., :2].sigmoid() - 0.5) * self.offset_ranges
        half_sizes = outputs[..., 2:4].clamp(max=MAX_LOG_SIZE).exp() * self.sizes / 2
        return torch.cat([centers - half_sizes, centers + half_sizes], -1)
