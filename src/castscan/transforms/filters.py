"""The five denoising filters of the turbocharger study, each with a 7×7 kernel, and `none`."""

from functools import cache
from typing import cast, get_args

import cv2
import numpy as np
from numpy.typing import NDArray

from castscan.images import Pixels
from castscan.params.denoise import FilterName

FILTERS: tuple[FilterName, ...] = get_args(FilterName)
KERNEL_SIZE = 7
DCT_FREQUENCY_COUNT = 3  # retained per axis, of `KERNEL_SIZE`
BILATERAL_SIGMA_COLOR = 25  # gray levels; much larger differences are preserved as edges


def apply_filter(pixels: Pixels, filter_name: FilterName) -> Pixels:
    """Filter grayscale or color `pixels`, preserving the array's shape."""
    match filter_name:
        case "none":
            return pixels
        case "median":
            filtered = cv2.medianBlur(pixels, KERNEL_SIZE)
        case "gaussian":
            filtered = cv2.GaussianBlur(pixels, (KERNEL_SIZE, KERNEL_SIZE), 0)
        case "mean":
            filtered = cv2.blur(pixels, (KERNEL_SIZE, KERNEL_SIZE))
        case "bilateral":
            # OpenCV sums the differences over the channels.
            channel_count = pixels.shape[2] if pixels.ndim == 3 else 1
            filtered = cv2.bilateralFilter(pixels, KERNEL_SIZE, BILATERAL_SIGMA_COLOR * channel_count, KERNEL_SIZE / 2)
        case "dct":
            filtered = cv2.sepFilter2D(pixels, -1, _build_dct_kernel(), _build_dct_kernel())
    return cast(Pixels, filtered.reshape(pixels.shape))


@cache
def _build_dct_kernel() -> NDArray[np.float32]:
    """Build the convolution that equals a sliding-window DCT low-pass filter with its overlaps averaged."""
    basis = np.cos(np.pi * np.outer(np.arange(DCT_FREQUENCY_COUNT), np.arange(KERNEL_SIZE) + 0.5) / KERNEL_SIZE)
    basis /= np.linalg.norm(basis, axis=1, keepdims=True)
    low_pass = basis.T @ basis
    return np.array(
        [np.trace(low_pass, offset) / KERNEL_SIZE for offset in range(1 - KERNEL_SIZE, KERNEL_SIZE)], np.float32
    )
