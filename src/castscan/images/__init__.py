"""Image decoding, shared by training and inference."""

import io
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from castscan.images.decoders import RawImage, apply_orientation, decode_samples, decompose_orientation
from castscan.images.headers import (
    MAX_PIXELS,
    DamagedImageError,
    ImageError,
    check_image_size,
    get_orientation,
    has_high_bit_depth,
    open_image,
)
from castscan.images.pixel_range import PixelRange, convert_to_uint8
from castscan.images.subimages import check_single_image

__all__ = [
    "MAX_PIXELS",
    "DamagedImageError",
    "ImageError",
    "PixelRange",
    "apply_orientation",
    "decompose_orientation",
    "open_image",
]

IMAGE_SUFFIXES = frozenset({".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".tif", ".tiff", ".bmp", ".webp"})
MAX_IMAGE_BYTES = 2**31 - 1

# Height x width for grayscale, height x width x 3 for RGB.
type Pixels = NDArray[np.uint8]


@dataclass(frozen=True)
class Image:
    pixels: Pixels  # after EXIF orientation; smaller than width x height if the decoder downscaled it
    width: int
    height: int
    orientation: int = 1  # the EXIF tag that was applied


def read_image(
    source: Path | bytes,
    *,
    scale: float = 1.0,
    gray: bool = False,
    min_side: int | None = None,
    pixel_range: PixelRange | None = None,
) -> Image:
    """Decode `source` at `scale` or larger or, if `min_side` is set, with a shorter side of at least `min_side`."""
    try:
        raw = decode_raw_image(source if isinstance(source, bytes) else read_image_bytes(source), scale, gray, min_side)
        return Image(convert_raw_image(raw, pixel_range, gray), raw.width, raw.height, raw.orientation)
    except ImageError as error:
        raise type(error)(error.reason, "" if isinstance(source, bytes) else str(source)) from error


def decode_raw_image(content: bytes, scale: float = 1.0, gray: bool = False, min_side: int | None = None) -> RawImage:
    image = open_image(content)
    raw = decode_samples(image, content, min_side / min(image.size) if min_side else scale, gray)
    check_single_image(image, content, raw)
    return raw


def convert_raw_image(raw: RawImage, pixel_range: PixelRange | None, gray: bool) -> Pixels:
    pixels = convert_to_uint8(raw.samples, pixel_range)
    if gray and pixels.ndim == 3:
        import cv2

        pixels = np.asarray(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), np.uint8)
    return 255 - pixels if raw.is_inverted else pixels


def read_image_bytes(path: Path) -> bytes:
    try:
        file_stat = path.stat()
        check_readable(file_stat.st_mode, file_stat.st_size, str(path))
        with io.FileIO(path) as file:
            return file.readall()
    except OSError as error:
        raise ImageError(f"can't be read: {error.strerror}", str(path)) from error


def check_readable(mode: int, size: int, name: str) -> None:
    if size > MAX_IMAGE_BYTES:
        raise ImageError("the file is over the limit of 2 GB", name)
    if not stat.S_ISREG(mode):  # reading a pipe would block indefinitely
        raise ImageError("not a file", name)


def convert_array_to_image(pixels: NDArray[Any], pixel_range: PixelRange | None = None) -> Image:
    """Validate and convert a caller's `pixels`: grayscale, RGB or RGBA, with an integer or float dtype."""
    pixels = np.asarray(pixels)
    if pixels.ndim == 3 and pixels.shape[2] in (1, 4):
        pixels = pixels[..., 0] if pixels.shape[2] == 1 else pixels[..., :3]
    if pixels.shape[2:] not in ((), (3,)) or pixels.ndim < 2 or not pixels.size or pixels.dtype.kind not in "uif":
        raise ImageError(
            "expected a numeric array of height x width or height x width x 3; "
            f"got dtype {pixels.dtype} and shape {pixels.shape}"
        )
    height, width = pixels.shape[:2]
    check_image_size(width, height)
    return Image(np.ascontiguousarray(convert_to_uint8(pixels, pixel_range)), width, height)


def is_portable_image(content: bytes) -> bool:
    """Return whether other tools decode `content` to the same pixels: it is 8-bit and has no EXIF rotation."""
    image = open_image(content)
    return get_orientation(image) == 1 and not has_high_bit_depth(image, content)
