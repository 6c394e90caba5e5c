"""Collate training crops into tensors, one batch per step."""

import multiprocessing
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from castscan.cpu import get_cpu_count
from castscan.models.common.protocol import Target
from castscan.models.common.weights import to_network_input
from castscan.training.crop_sampler import CropSampler


@dataclass
class _BatchDataset(Dataset[Any]):
    crop_sampler: CropSampler
    seed: list[int]
    batch_size: int

    def __getitem__(self, step: int) -> Any:
        # A few large tensors transfer to a GPU much faster than many small ones.
        crops = self.crop_sampler.sample_batch([*self.seed, step], self.batch_size)
        return (
            np.stack([crop.pixels for crop in crops]),
            np.concatenate([crop.defects.boxes for crop in crops]),
            np.concatenate([crop.defects.labels for crop in crops]),
            np.concatenate([crop.ignored_boxes for crop in crops]),
            [len(crop.defects) for crop in crops],
            [len(crop.ignored_boxes) for crop in crops],
            np.stack([crop.mask for crop in crops]),
        )


def iter_batches(
    crop_sampler: CropSampler, seed: list[int], batch_size: int, steps: range, device: torch.device
) -> Iterator[tuple[Tensor, list[Target]]]:
    # CPU training leaves no core for loader workers, while GPU training would stall without them.
    # Workers share the decoded images through fork. Windows has no fork, so it loads in this process.
    use_workers = device.type == "cuda" and "fork" in multiprocessing.get_all_start_methods()
    worker_count = min(8, get_cpu_count() - 1) if use_workers else 0
    loader = DataLoader(
        _BatchDataset(crop_sampler, seed, batch_size),
        batch_size=None,
        sampler=steps,
        num_workers=worker_count,
        pin_memory=device.type == "cuda",
        multiprocessing_context="fork" if worker_count else None,
    )
    for pixels, boxes, labels, ignored_boxes, box_counts, ignored_counts, masks in loader:
        boxes, labels, ignored_boxes, masks = (
            tensor.to(device, non_blocking=True) for tensor in (boxes, labels, ignored_boxes, masks)
        )
        target_fields = zip(
            boxes.split(box_counts), labels.split(box_counts), ignored_boxes.split(ignored_counts), masks, strict=True
        )
        yield to_network_input(pixels, device), [Target(*fields) for fields in target_fields]
