"""Convert an image to network input, identically for training and inference."""

from pathlib import Path

import cv2
import numpy as np

from castscan.images import Image, Pixels, read_image
from castscan.model_card.plan import Plan
from castscan.params.denoise import FilterName
from castscan.transforms.filters import apply_filter

PADDING_VALUE = 128  # the gray level outside the image
_TARGET_MEAN_INTENSITY = 112
_MAX_GAIN = 4.0  # more would amplify a black image's sensor noise into texture


def read_image_for_plan(source: Path | bytes, plan: Plan) -> Image:
    """Decode `source` at no higher resolution and channel count than `plan` needs."""
    return read_image(source, scale=plan.scale, gray=plan.channels == 1, pixel_range=plan.pixel_range)


def preprocess_image(image: Image, plan: Plan, filter_name: FilterName) -> Pixels:
    """Return an array of shape (height, width, `plan.channels`), at `plan.scale`."""
    pixels = image.pixels
    if plan.channels == 1 and pixels.ndim == 3:
        pixels = np.asarray(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY))
    pixels = resize_pixels(pixels, max(1, round(image.width * plan.scale)), max(1, round(image.height * plan.scale)))
    pixels = _normalize_exposure(apply_filter(pixels, filter_name))
    if pixels.ndim == 3:
        return pixels
    return pixels[..., None] if plan.channels == 1 else np.repeat(pixels[..., None], 3, axis=2)


def resize_pixels(pixels: Pixels, width: int, height: int) -> Pixels:
    if pixels.shape[:2] == (height, width):
        return pixels
    interpolation = cv2.INTER_AREA if width < pixels.shape[1] else cv2.INTER_LINEAR
    return np.asarray(cv2.resize(pixels, (width, height), interpolation=interpolation), np.uint8).reshape(
        height, width, *pixels.shape[2:]
    )


def build_pyramid(pixels: Pixels, level_count: int) -> list[Pixels]:
    """Return `level_count` levels, starting with `pixels`, each at half the resolution of the previous one."""
    levels = [pixels]
    while len(levels) < level_count:
        height, width = levels[-1].shape[:2]
        # Crop to even dimensions, so that coordinates differ between levels by exact powers of two.
        cropped_pixels = levels[-1][: max(1, height - height % 2), : max(1, width - width % 2)]
        levels.append(resize_pixels(cropped_pixels, max(1, width // 2), max(1, height // 2)))
    return levels


def _normalize_exposure(pixels: Pixels) -> Pixels:
    """Apply one global gain, which removes exposure differences and preserves the ratios between channels."""
    mean_intensity = float(pixels[::4, ::4].mean())
    return np.asarray(
        cv2.convertScaleAbs(pixels, alpha=min(_MAX_GAIN, _TARGET_MEAN_INTENSITY / max(mean_intensity, 1)))
    )
