"""Map samples of more than 8 bits to gray levels, with one range per dataset.

A per-image range would hide an exposure fault from input validation.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from castscan.images.headers import ImageError

_SENSOR_BIT_DEPTHS = (8, 10, 12, 14, 16)
_MAX_UNIT_FLOAT = 2  # floats in [0, 1] overshoot after filtering or flat-field correction
_MIN_GRAY_LEVEL_COUNT = 32
_STRIP_HEIGHT = 256


class PixelRange(NamedTuple):
    """The sample values that become gray levels 0 and 255."""

    low: float
    high: float


def get_bit_depth_range(bit_depth: int) -> PixelRange:
    return PixelRange(0, 2**bit_depth - 1)


def measure_extent(samples: NDArray[Any]) -> PixelRange:
    """Return the minimum and maximum, ignoring hot or dead pixels and single rows or columns."""
    import cv2

    _check_finite(samples)
    filtered = cv2.medianBlur(samples if samples.dtype == np.uint16 else samples.astype(np.float32), 3)
    interior = filtered[1:-1, 1:-1] if min(filtered.shape[:2]) > 2 else filtered  # the filter replicates the border
    return PixelRange(float(interior.min()), float(interior.max()))


def fit_pixel_range(extents: Collection[PixelRange]) -> PixelRange:
    """Return the smallest sensor range that contains every image's extent."""
    low, high = min(extent.low for extent in extents), max(extent.high for extent in extents)
    if low > -1 and high <= _MAX_UNIT_FLOAT:
        return PixelRange(0, 1)
    offset = min(low, 0)
    widths = (2**bit_depth - 1 for bit_depth in _SENSOR_BIT_DEPTHS)
    full_width = next((width for width in widths if high - offset <= width), high - offset)
    # A narrow value range, as in a radiograph, is stretched about its center so that quantization keeps its contrast.
    width = min(full_width, max(255, (high - low) * 255 / _MIN_GRAY_LEVEL_COUNT))
    center = (low + high) / 2
    range_low = center - (center - offset) / full_width * width
    return PixelRange(round(range_low, 3), round(range_low + width, 3))


def convert_to_uint8(samples: NDArray[Any], pixel_range: PixelRange | None) -> NDArray[np.uint8]:
    """Map `pixel_range` to 0..255, with clipping. If it is None, accept only 8-bit values and floats in [0, 1]."""
    if samples.dtype == np.uint8:
        return samples
    low, high = _select_range(samples, pixel_range)
    gain = np.float32(255 / (high - low))
    pixels = np.empty(samples.shape, np.uint8)
    for top in range(0, len(samples), _STRIP_HEIGHT):  # in strips, to avoid a float copy of the whole image
        strip = samples[top : top + _STRIP_HEIGHT]
        pixels[top : top + _STRIP_HEIGHT] = (strip * gain + np.float32(0.5 - low * gain)).clip(0, 255)
    return pixels


def _select_range(samples: NDArray[Any], pixel_range: PixelRange | None) -> PixelRange:
    is_float, is_16_bit = samples.dtype.kind == "f", samples.dtype.kind in "ui" and samples.dtype.itemsize == 2
    if pixel_range and not is_float:
        return pixel_range
    if not is_16_bit:
        extent = measure_extent(samples)
        if is_float and extent.high <= _MAX_UNIT_FLOAT:
            return pixel_range if pixel_range and pixel_range.high <= _MAX_UNIT_FLOAT else PixelRange(0, 1)
        if pixel_range or extent.high < 256:
            return pixel_range or PixelRange(0, 255)
    raise ImageError(
        f"the samples are {samples.dtype.name}, and the model stores no range for more than 8 bits. Send 8-bit "
        "images, or give the model the camera's bit depth with `castscan export --bit-depth` or `data.bit_depth`"
    )


def _check_finite(samples: NDArray[Any]) -> None:
    if samples.dtype.kind == "f" and not np.isfinite(samples).all():
        raise ImageError("some pixels are not finite numbers")
