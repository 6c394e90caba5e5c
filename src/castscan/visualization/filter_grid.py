"""An image grid that compares the denoising filters."""

from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from castscan.images import Pixels
from castscan.transforms.filters import FILTERS, apply_filter

CROP_SIZE = 112  # pixels of the input image
ZOOM_FACTOR = 2
CAPTION_HEIGHT, MARGIN = 24, 4


def draw_filter_grid(original_pixels: Pixels, noisy_pixels: Pixels, output_directory: Path) -> None:
    """Write NAME.png per filter and filters.png for all: filtered `original_pixels` above filtered `noisy_pixels`."""
    output_directory.mkdir(parents=True, exist_ok=True)
    crop_slices = _find_most_textured_crop(original_pixels)
    cell_size, font = CROP_SIZE * ZOOM_FACTOR, ImageFont.load_default(14)
    columns = []
    for filter_name in FILTERS:
        column = Image.new("RGB", (cell_size + 2 * MARGIN, 2 * (CAPTION_HEIGHT + cell_size) + MARGIN), "white")
        for row_index, (pixels, caption) in enumerate(
            [(original_pixels, filter_name), (noisy_pixels, f"noise added, then {filter_name}")]
        ):
            top = row_index * (CAPTION_HEIGHT + cell_size)
            ImageDraw.Draw(column).text((MARGIN, top + MARGIN), caption, "black", font)
            crop = Image.fromarray(apply_filter(pixels, filter_name)[crop_slices])
            zoomed_crop = crop.resize((crop.width * ZOOM_FACTOR, crop.height * ZOOM_FACTOR), Image.Resampling.NEAREST)
            column.paste(zoomed_crop, (MARGIN, top + CAPTION_HEIGHT))
        column.save(output_directory / f"{filter_name}.png")
        columns.append(np.asarray(column))
    Image.fromarray(np.hstack(columns)).save(output_directory / "filters.png")


def _find_most_textured_crop(pixels: Pixels) -> tuple[slice, slice]:
    """Return the crop with the most high-frequency detail, where the filters differ most."""
    gray = np.atleast_3d(pixels).mean(axis=2, dtype=np.float32)
    detail_map = cv2.blur(np.abs(gray - cv2.blur(gray, (9, 9))), (CROP_SIZE, CROP_SIZE), anchor=(0, 0))
    valid_detail_map = detail_map[: max(gray.shape[0] - CROP_SIZE, 0) + 1, : max(gray.shape[1] - CROP_SIZE, 0) + 1]
    top, left = np.unravel_index(valid_detail_map.argmax(), valid_detail_map.shape)
    return np.s_[top : top + CROP_SIZE, left : left + CROP_SIZE]
