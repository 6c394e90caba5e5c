"""An image grid that previews the training augmentations."""

from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from castscan.dataset.manifest import Dataset
from castscan.files import write_atomically
from castscan.structures.defects import Defects
from castscan.transforms.augmentation import Augmentation, Augmentations
from castscan.transforms.warping import augment_whole_image

_CELL_SIZE, _ROW_COUNT, _COLUMN_COUNT = 192, 4, 6


def draw_augmentation_grid(dataset: Dataset, augmentations: Augmentations, output_path: Path) -> None:
    """Draw one image per row, with its boxes: the original, then its first augmentations."""
    candidate_samples = [sample for sample in dataset.samples if len(sample.defects)] or list(dataset.samples)
    grid_rows = []
    for sample in candidate_samples[:: max(1, len(candidate_samples) // _ROW_COUNT)][:_ROW_COUNT]:
        pixels = dataset.read_image(sample).pixels
        box_only_defects = Defects.from_arrays(sample.defects.boxes, sample.defects.labels)
        cells = []
        for augmentation in [
            Augmentation(),
            *(Augmentation(*row) for row in augmentations[sample.digest][: _COLUMN_COUNT - 1].tolist()),
        ]:
            augmented_pixels, defects = augment_whole_image(pixels, box_only_defects, augmentation, _CELL_SIZE)
            cell = np.array(Image.fromarray(augmented_pixels).convert("RGB"))
            for x1, y1, x2, y2 in defects.boxes.round().astype(int).tolist():
                cv2.rectangle(cell, (x1, y1), (x2, y2), (255, 80, 0))
            cells.append(np.pad(cell, ((2, 2), (2, 2), (0, 0)), constant_values=255))
        grid_rows.append(np.hstack(cells))
    with write_atomically(output_path) as temporary_path:
        Image.fromarray(np.vstack(grid_rows)).save(temporary_path, quality=88)
