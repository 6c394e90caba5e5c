"""Decode one image strictly: data that is missing, or that a decoder would skip, is an error."""

import math
from typing import Any, NamedTuple

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import Image

from castscan.images.headers import (
    PARSE_ERRORS,
    DamagedImageError,
    ImageError,
    get_orientation,
    has_high_bit_depth,
)

JPEG_END_MARKER = b"\xff\xd9"

_COMPRESSION, _PHOTOMETRIC, _STRIP_OFFSETS, _ROWS_PER_STRIP, _STRIP_BYTE_COUNTS = 259, 262, 273, 278, 279  # TIFF tags
_TILE_WIDTH, _TILE_LENGTH, _TILE_OFFSETS, _TILE_BYTE_COUNTS, _JPEG_TABLES = 322, 323, 324, 325, 347
_JPEG_COMPRESSION = 7
_SEQUENTIAL_SCAN_PARAMETERS = b"\x00\x3f\x00"


class RawImage(NamedTuple):
    """An image at its stored bit depth, after EXIF orientation. `samples` is smaller if the decoder downscaled it."""

    samples: NDArray[Any]
    width: int
    height: int
    orientation: int  # the EXIF tag that was applied
    is_inverted: bool = False  # zero means white


def decode_samples(image: Any, content: bytes, scale: float, gray: bool) -> RawImage:
    """Decode `content`, whose parsed header is `image`. `gray` is honored only for 8-bit images."""
    width, height = image.size
    try:
        if image.format == "TIFF":
            return _decode_tiff(image, content, gray)
        if image.format == "JPEG":
            samples = _decode_jpeg(image, content, scale, gray)
        elif image.format == "PNG":
            samples = _decode_png(image, content, gray)
        else:
            samples = _decode_with_pillow(image, gray)
    except PARSE_ERRORS as error:
        raise DamagedImageError(f"the image is damaged or cut off ({error})") from error
    orientation = get_orientation(image)
    if orientation >= 5:
        width, height = height, width
    return RawImage(
        samples if orientation == 1 else apply_orientation(samples, orientation), width, height, orientation
    )


def apply_orientation(pixels: NDArray[Any], orientation: int) -> NDArray[Any]:
    """Apply an EXIF orientation to stored pixels."""
    should_transpose, should_flip_x, should_flip_y = decompose_orientation(orientation)
    transposed = pixels.swapaxes(0, 1) if should_transpose else pixels
    return np.ascontiguousarray(transposed[:: -1 if should_flip_y else 1, :: -1 if should_flip_x else 1])


def decompose_orientation(orientation: int) -> tuple[bool, bool, bool]:
    """Return the steps of an EXIF `orientation`, in order: transpose, horizontal flip, vertical flip."""
    return orientation >= 5, orientation in (2, 3, 6, 7), orientation in (3, 4, 7, 8)


def get_tiff_segments(image: Any) -> list[tuple[int, int]]:
    """Return the offset and byte count of each strip or tile of the current page."""
    tags = image.tag_v2
    keys = (_TILE_OFFSETS, _TILE_BYTE_COUNTS) if _TILE_OFFSETS in tags else (_STRIP_OFFSETS, _STRIP_BYTE_COUNTS)
    return list(zip(*(tags.get(key, ()) for key in keys), strict=False))


def _decode_with_pillow(image: Image.Image, gray: bool) -> NDArray[Any]:
    if image.mode.startswith(("I", "F")):
        return np.asarray(image)
    mode = "L" if gray or image.mode in ("1", "L", "LA") else "RGB"
    image.info.pop("transparency", None)
    return np.asarray(image if image.mode == mode else image.convert(mode))


def _decode_with_opencv(content: bytes) -> NDArray[Any]:
    """Return grayscale or RGB at the stored bit depth; Pillow keeps only the high byte of 16-bit color."""
    import cv2

    try:
        samples = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    except cv2.error as error:
        raise DamagedImageError("the image is damaged") from error
    if samples is None:
        raise DamagedImageError("the image is damaged or cut off")
    return samples if samples.ndim == 2 else cv2.cvtColor(samples, cv2.COLOR_BGR2RGB)


def _decode_jpeg(image: Any, content: bytes, scale: float, gray: bool) -> NDArray[Any]:
    """Decode with simplejpeg, which raises libjpeg's warnings as errors. Pillow and OpenCV conceal corrupt data."""
    scan_start = image.fp.tell()
    if content.rfind(JPEG_END_MARKER) < scan_start:  # zero padding after an interrupted copy decodes without a warning
        raise DamagedImageError("the image is cut off: its end marker is missing")
    if "progressive" not in image.info and content[scan_start - 3 : scan_start] != _SEQUENTIAL_SCAN_PARAMETERS:
        # Some phones leave these unused header fields zero, which libjpeg warns about.
        content = content[: scan_start - 3] + _SEQUENTIAL_SCAN_PARAMETERS + content[scan_start:]
    if image.mode == "CMYK":
        simplejpeg.decode_jpeg(content, "CMYK")  # only validates: Pillow handles Adobe's inverted channels
        return _decode_with_pillow(image, gray)
    factor = next((factor for factor in (8, 4, 2) if scale * factor <= 1), 1)
    size_options = {"min_width": math.ceil(image.width / factor), "min_height": math.ceil(image.height / factor)}
    samples = simplejpeg.decode_jpeg(
        content, "GRAY" if gray or image.mode == "L" else "RGB", **size_options if factor > 1 else {}
    )
    return np.asarray(samples[..., 0] if samples.shape[2] == 1 else samples)


def _decode_png(image: Any, content: bytes, gray: bool) -> NDArray[Any]:
    """Decode with libpng, which verifies checksums and the row count. Pillow leaves missing rows black."""
    samples = _decode_with_opencv(content)
    if samples.ndim == 3 and image.mode in ("L", "LA"):
        return np.ascontiguousarray(samples[..., 0])
    if samples.ndim == 3 and gray and samples.dtype == np.uint8:
        return _decode_with_pillow(Image.fromarray(samples), gray)
    return samples


def _decode_tiff(image: Any, content: bytes, gray: bool) -> RawImage:
    """Decode the current page. Pillow and OpenCV both apply a TIFF's orientation themselves."""
    _check_tiff_segments(image, content)
    orientation, is_high_bit_depth = get_orientation(image), has_high_bit_depth(image, content)
    is_over_pillow_limit = image.width * image.height > (Image.MAX_IMAGE_PIXELS or math.inf)
    if (is_high_bit_depth and image.mode.startswith("RGB")) or is_over_pillow_limit:
        if image.tell():
            raise ImageError("a TIFF of several pages; save each page as a separate image")
        samples, is_inverted = _decode_with_opencv(content), False
    else:
        is_inverted = is_high_bit_depth and image.tag_v2.get(_PHOTOMETRIC) == 0  # Pillow inverts only up to 8 bits
        samples = _decode_with_pillow(image, gray)
    return RawImage(samples, samples.shape[1], samples.shape[0], orientation, is_inverted)


def _check_tiff_segments(image: Any, content: bytes) -> None:
    """Reject missing strips, which decode as black, and corrupt JPEG data, which libtiff conceals."""
    tags, segments = image.tag_v2, get_tiff_segments(image)
    width, height = tags[256], tags[257]
    row_count = tags.get(_TILE_LENGTH) or tags.get(_ROWS_PER_STRIP) or height
    expected_count = math.ceil(height / row_count) * math.ceil(width / (tags.get(_TILE_WIDTH) or width))
    if len(tags.get(_TILE_OFFSETS) or tags.get(_STRIP_OFFSETS, ())) < expected_count or not all(
        offset and byte_count for offset, byte_count in segments
    ):
        raise DamagedImageError("the image is damaged or cut off: some of its strips are missing")
    if tags.get(_COMPRESSION) == _JPEG_COMPRESSION:
        tables = tags.get(_JPEG_TABLES, b"\xff\xd8").removesuffix(JPEG_END_MARKER)
        for offset, byte_count in segments:
            color_space = "CMYK" if image.mode in ("CMYK", "RGBA") else "RGB"
            simplejpeg.decode_jpeg(tables + content[offset + 2 : offset + byte_count], color_space, min_height=1)
