"""Operations on planes: small, square, single-channel float images.

An `AffineTransform` is a 3 x 3 matrix between two planes, in coordinates normalized to [0, 1].
"""

from functools import cache
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

type Plane = NDArray[Any]
type AffineTransform = NDArray[np.float64]


def resize_plane(thumbnail: Plane, size: int) -> Plane:
    return cv2.resize(thumbnail.astype(np.float32), (size, size), interpolation=cv2.INTER_AREA)


def blur_plane(plane: Plane, sigma: float) -> Plane:
    kernel_size = 2 * round(2.5 * sigma) + 1
    return cv2.GaussianBlur(plane, (kernel_size, kernel_size), sigma, borderType=cv2.BORDER_REFLECT)


def compute_bandpass(plane: Plane, coarse_sigma: float, fine_sigma: float) -> Plane:
    """Band-pass filter `plane` with local contrast normalization, which removes exposure and uneven illumination."""
    highpass = plane - blur_plane(plane, coarse_sigma)
    return blur_plane(highpass / np.sqrt(blur_plane(highpass * highpass, 1.6 * coarse_sigma) + 0.5), fine_sigma)


def warp_plane(plane: Plane, transform: AffineTransform, border_mode: int = cv2.BORDER_CONSTANT) -> Plane:
    """Resample `plane`. `transform` maps output coordinates to the coordinates of `plane`."""
    to_pixels, from_pixels = _get_pixel_transforms(len(plane))
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(plane, to_pixels @ transform @ from_pixels, plane.shape, flags=flags, borderMode=border_mode)


def get_pixel_centers(size: int) -> Plane:
    return (np.arange(size, dtype=np.float32) + 0.5) / size


@cache
def _get_pixel_transforms(size: int) -> tuple[AffineTransform, AffineTransform]:
    to_pixels = np.array([[size, 0, -0.5], [0, size, -0.5], [0, 0, 1]])
    return to_pixels[:2], np.linalg.inv(to_pixels)
