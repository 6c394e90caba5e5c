"""Reject a file that contains additional images, unless they are previews or gain maps: they would go uninspected."""

import io
import re
from collections.abc import Iterator
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from castscan.images.decoders import JPEG_END_MARKER, RawImage, apply_orientation, decode_samples, get_tiff_segments
from castscan.images.headers import PARSE_ERRORS, SIGNATURE, DamagedImageError, ImageError, open_image

_MAX_SUBIMAGE_COUNT = 64
_COMPARISON_SIDE = 256
_MAX_PREVIEW_DIFFERENCE = 32  # gray levels; resampling filters and JPEG compression stay below this
_NEW_SUBFILE_TYPE, _DESCRIPTION, _SUB_IFDS, _IMAGE_DEPTH = 254, 270, 330, 32997  # TIFF tags
_REDUCED_RESOLUTION, _TRANSPARENCY_MASK = 1, 4  # flags of _NEW_SUBFILE_TYPE
_MP_ENTRY_TAG = 0xB002
_GAIN_MAP_METADATA = re.compile(rb"hdrgm:|hdr-?gain-?map|urn:iso:std:iso:ts:21496", re.IGNORECASE)


class _Subimage(NamedTuple):
    image: Any
    content: bytes
    is_declared_preview: bool


def check_single_image(image: Any, content: bytes, main_image: RawImage) -> None:
    """Raise if `content` has a second image. `image` is its parsed header, and `main_image` its first image."""
    unit = "page" if image.format == "TIFF" else "image"
    multiple_images_error = ImageError(f"a {image.format} of several {unit}s; save each {unit} as a separate image")
    try:
        if image.format != "TIFF" and getattr(image, "is_animated", False):
            raise ImageError("an animation; save each frame as a separate image")
        if image.format == "TIFF" and _is_tiff_stack(image):
            raise multiple_images_error
        for index, subimage in enumerate(_iter_subimages(image, content)):
            if index == _MAX_SUBIMAGE_COUNT or not _is_preview(subimage, main_image):
                raise multiple_images_error
    except PARSE_ERRORS as error:
        raise DamagedImageError(f"an additional {unit} in the file is damaged or cut off ({error})") from error


def _iter_subimages(image: Any, content: bytes) -> Iterator[_Subimage]:
    if image.format == "TIFF":
        end = 0
        for index, page in enumerate(_iter_tiff_pages(content)):
            end = max(end, *map(sum, get_tiff_segments(page)), 8)
            flags = page.tag_v2.get(_NEW_SUBFILE_TYPE, 0)
            if index and not flags & _TRANSPARENCY_MASK:
                yield _Subimage(page, content, bool(flags & _REDUCED_RESOLUTION))
    else:
        end = _find_end_offset(image, content)
    if end < len(content):
        yield from _iter_appended_images(content, end, _get_thumbnail_offsets(image, content))


def _is_tiff_stack(image: Any) -> bool:
    """Detect ImageJ and volume TIFFs, which store several planes in one image file directory (IFD)."""
    tags = image.tag_v2
    is_imagej_stack = re.search(r"\AImageJ=.*^images=(?!1$)", str(tags.get(_DESCRIPTION)), re.DOTALL | re.MULTILINE)
    return bool(is_imagej_stack or tags.get(_IMAGE_DEPTH, 1) > 1)


def _iter_tiff_pages(content: bytes) -> Iterator[Any]:
    """Yield each page, followed by its child IFDs."""
    page: Any = open_image(content)
    for index in count():
        try:
            page.seek(index)
        except EOFError:
            return
        child_offsets = np.atleast_1d(page.tag_v2.get(_SUB_IFDS, ())).tolist()
        yield page
        for offset in child_offsets:  # the same file, with a header that points to the child
            start, length = (8, 8) if b"+" in content[2:4] else (4, 4)
            pointer = int(offset).to_bytes(length, "little" if content.startswith(b"II") else "big")
            yield open_image(content[:start] + pointer + content[start + length :])


def _find_end_offset(image: Any, content: bytes) -> int:
    """Return the offset that follows the first image of a JPEG, PNG, BMP or WebP file."""
    match image.format:
        case "JPEG":
            position = 2
            while content[position + 1] != 0xDA:  # skip the header's segments, which may embed a thumbnail
                is_fill_byte = content[position + 1] == 0xFF
                position += 1 if is_fill_byte else 2 + int.from_bytes(content[position + 2 : position + 4])
            return content.index(JPEG_END_MARKER, position) + 2
        case "PNG":
            return content.index(b"\0\0\0\0IEND\xae\x42\x60\x82") + 12
        case "WEBP":
            return int.from_bytes(content[4:8], "little") + 8
    # Many writers leave a BMP's size field zero, or put the size of the header in it.
    size, pixel_offset = (int.from_bytes(content[start : start + 4], "little") for start in (2, 10))
    return size if size > pixel_offset else len(content)


def _get_thumbnail_offsets(image: Any, content: bytes) -> set[int]:
    """Return the thumbnail offsets from the index of a multi-picture JPEG (MPO)."""
    if "mp" not in image.info:
        return set()
    from PIL.MpoImagePlugin import MpoImageFile

    try:
        entries = (MpoImageFile(io.BytesIO(content)).mpinfo or {})[_MP_ENTRY_TAG]
    except PARSE_ERRORS:  # editors leave stale indexes behind, so the images are classified by their content
        return set()
    thumbnails = (entry for entry in entries if entry["Attribute"]["MPType"].startswith("Large Thumbnail"))
    return {entry["DataOffset"] + image.info["mpoffset"] for entry in thumbnails}


def _iter_appended_images(content: bytes, start: int, thumbnail_offsets: set[int]) -> Iterator[_Subimage]:
    """Yield the images after offset `start`. Other data there, such as maker notes or a video, is ignored."""
    end = start
    for signature in islice(SIGNATURE.finditer(content, start), 4 * _MAX_SUBIMAGE_COUNT):
        if (offset := signature.start()) < end:
            continue
        appended = content[offset:]
        try:
            image = open_image(appended)
        except DamagedImageError:
            if offset == end:
                raise
            continue  # a false signature match in other data
        end = offset + (len(appended) if image.format == "TIFF" else _find_end_offset(image, appended))
        # The main HDR image's metadata also mentions the gain map, but only the main image has a multi-picture index.
        metadata = b"".join(data for _, data in getattr(image, "applist", ()))
        if "mp" in image.info or not _GAIN_MAP_METADATA.search(metadata):
            yield _Subimage(image, appended, offset in thumbnail_offsets)


def _is_preview(subimage: _Subimage, main_image: RawImage) -> bool:
    """Return whether `subimage` is smaller than `main_image`, and either declared a preview or equal in content."""
    if subimage.image.width * subimage.image.height >= main_image.width * main_image.height:
        return False
    if subimage.is_declared_preview:
        return True
    preview = decode_samples(subimage.image, subimage.content, 1, gray=True)
    samples = (
        apply_orientation(preview.samples, main_image.orientation) if preview.orientation == 1 else preview.samples
    )
    scale = min(1, _COMPARISON_SIDE / max(samples.shape), len(main_image.samples) / len(samples))
    size = max(1, round(samples.shape[1] * scale)), max(1, round(len(samples) * scale))
    expected, actual = _downscale_samples(main_image.samples, size), _downscale_samples(samples, size)
    return bool(np.abs(expected - actual).max() <= _MAX_PREVIEW_DIFFERENCE)


def _downscale_samples(samples: NDArray[Any], size: tuple[int, int]) -> NDArray[np.float32]:
    """Return blurred gray levels with a mean of 128, so that bit depth and resampling filter don't matter."""
    import cv2

    resizable = samples if samples.dtype in (np.uint8, np.uint16) else samples.astype(np.float32)
    resized = cv2.resize(resizable, size, interpolation=cv2.INTER_AREA).astype(np.float32)
    gray = cv2.GaussianBlur(resized if resized.ndim == 2 else cv2.cvtColor(resized, cv2.COLOR_RGB2GRAY), (0, 0), 1.5)
    return np.asarray(gray * 128 / max(float(gray.mean()), 1e-6), np.float32)
