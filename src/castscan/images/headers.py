"""Identify an image file by its content, and parse its header."""

import io
import re
import struct
from typing import Any

from PIL import Image, ImageFile, JpegImagePlugin, PngImagePlugin

from castscan.errors import CastscanError

MAX_PIXELS = 200_000_000
MAX_SIDE = 100_000
SIGNATURE = re.compile(
    rb"(?P<jpeg>\xff\xd8\xff)|(?P<png>\x89PNG)|(?P<tiff>II[*+]\0|MM\0[*+])|(?P<bmp>BM.{8}..\0\0)|(?P<webp>RIFF.{4}WEBP)",
    re.DOTALL,
)
SIGNATURE_LENGTH = 14
# The exceptions that Pillow raises for malformed input.
PARSE_ERRORS = (
    OSError,
    SyntaxError,
    ValueError,
    EOFError,
    LookupError,
    TypeError,
    ArithmeticError,
    struct.error,
    Image.DecompressionBombError,
)

_ORIENTATION_TAG, _BITS_PER_SAMPLE_TAG = 274, 258


class ImageError(CastscanError):
    """A file or an array that is not a usable image."""

    def __init__(self, reason: str, name: str = "") -> None:
        super().__init__(f"{name}: {reason}" if name else reason)
        self.reason = reason


class DamagedImageError(ImageError):
    """The file is truncated or corrupt, as one that is still being written would be."""


def open_image(content: bytes) -> ImageFile.ImageFile:
    """Parse the header and check the size limits. Pixels are decoded on first use."""
    if not content:
        raise DamagedImageError("the file is empty")
    try:
        image = _select_plugin(content)(io.BytesIO(content))
    except PARSE_ERRORS as error:
        raise DamagedImageError(f"the header is damaged or cut off ({error})") from error
    check_image_size(*image.size)
    return image


def check_image_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ImageError(f"{width} x {height} pixels is over the limit of {MAX_PIXELS // 10**6} megapixels")
    if max(width, height) > MAX_SIDE:
        raise ImageError(f"{width} x {height} pixels is over the limit of {MAX_SIDE:,} pixels per side")


def has_high_bit_depth(image: Any, content: bytes) -> bool:
    if image.format == "TIFF":
        return bool(max(image.tag_v2.get(_BITS_PER_SAMPLE_TAG, (1,))) > 8)
    return bool(image.format == "PNG" and content[24] == 16)


def get_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation, from 1 to 8."""
    if "exif" not in image.info and image.format != "TIFF":
        return 1
    try:
        tag = image.getexif().get(_ORIENTATION_TAG)
    except PARSE_ERRORS:  # viewers show such an image as it is stored
        return 1
    return int(tag) if tag is not None and tag in range(1, 9) else 1


def _select_plugin(content: bytes) -> type[ImageFile.ImageFile]:
    # Not Image.open: it tries dozens of formats, and its size limit is a global setting.
    signature = SIGNATURE.match(content)
    match signature and signature.lastgroup:
        case "jpeg":
            return JpegImagePlugin.JpegImageFile
        case "png":
            return PngImagePlugin.PngImageFile
        case "tiff" | "bmp" | "webp" as name:
            from PIL import BmpImagePlugin, TiffImagePlugin, WebPImagePlugin

            plugins = TiffImagePlugin.TiffImageFile, BmpImagePlugin.BmpImageFile, WebPImagePlugin.WebPImageFile
            return plugins[("tiff", "bmp", "webp").index(name)]
    if content.startswith(b"version https://git-lfs"):
        raise ImageError("a Git LFS pointer, not the image; run `git lfs pull`")
    # A file that was allocated but not yet written starts with zeros.
    is_incomplete = len(content) < SIGNATURE_LENGTH or not any(content[:SIGNATURE_LENGTH])
    raise (DamagedImageError if is_incomplete else ImageError)("not a JPEG, PNG, TIFF, BMP or WebP image")
