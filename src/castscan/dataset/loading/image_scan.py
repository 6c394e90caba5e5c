"""Read each image once: verify that it decodes, and record its digest, its size and a thumbnail."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from castscan.cpu import get_cpu_count
from castscan.dataset.diagnostics import Diagnostics
from castscan.dataset.formats.mask_files import find_masks
from castscan.dataset.loading.file_index import FileIndex, build_file_index
from castscan.images import IMAGE_SUFFIXES, ImageError, Pixels, convert_raw_image, decode_raw_image, read_image_bytes
from castscan.images.decoders import RawImage
from castscan.images.discovery import UNSUPPORTED_IMAGE_SUFFIXES
from castscan.images.pixel_range import PixelRange, fit_pixel_range, get_bit_depth_range, measure_extent

THUMBNAIL_SIZE = 128
_MAX_THREAD_COUNT = 4  # each thread may hold a full-resolution image in memory


@dataclass(frozen=True)
class ImageMetadata:
    file: str
    digest: str
    width: int
    height: int
    orientation: int


@dataclass(frozen=True)
class ImageScan:
    images: list[ImageMetadata]
    thumbnails: list[Pixels]  # grayscale, resized to a square; empty unless `include_thumbnails` is set
    pixel_range: PixelRange | None = None


def map_in_threads[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    with ThreadPoolExecutor(min(_MAX_THREAD_COUNT, get_cpu_count())) as pool:
        yield from pool.map(function, items)


def scan_directory(
    directory: Path,
    diagnostics: Diagnostics,
    *,
    bit_depth: int | None = None,
    include_thumbnails: bool = False,
    copy_directory: Path | None = None,
) -> tuple[FileIndex, dict[str, str], ImageScan]:
    """Return the index of all files, the result of `find_masks`, and the scan of the images that are not masks."""
    file_index = build_file_index(directory, diagnostics)
    masks = find_masks(file_index)
    extents: dict[str, PixelRange] = {}

    def scan_image(file: str) -> tuple[ImageMetadata, RawImage | None] | None:
        try:
            content = read_image_bytes(file_index.root / file)
            raw = decode_raw_image(content, gray=True, min_side=2 * THUMBNAIL_SIZE if include_thumbnails else 1)
            if raw.samples.dtype != np.uint8:
                extents[file] = measure_extent(raw.samples)
        except ImageError as error:
            diagnostics.add_error(
                file, error.reason, "Copy the image again from its source, or remove it and its label."
            )
            return None
        if copy_directory:
            (copy_directory / file).parent.mkdir(parents=True, exist_ok=True)
            (copy_directory / file).write_bytes(content)
        metadata = ImageMetadata(file, hashlib.sha256(content).hexdigest(), raw.width, raw.height, raw.orientation)
        return metadata, raw._replace(samples=make_thumbnail(raw.samples)) if include_thumbnails else None

    for file in file_index.filter_by_suffix(*UNSUPPORTED_IMAGE_SUFFIXES):
        diagnostics.add_warning(file, "skipped: unsupported image format", "Save it as JPEG, PNG or TIFF.")
    results = [
        result
        for result in map_in_threads(
            scan_image, sorted(set(file_index.filter_by_suffix(*IMAGE_SUFFIXES)).difference(masks))
        )
        if result
    ]
    pixel_range = get_bit_depth_range(bit_depth) if bit_depth else _fit_dataset_range(extents, diagnostics)
    thumbnails = [convert_raw_image(raw, pixel_range, gray=True) for _, raw in results if raw]
    return file_index, masks, ImageScan([metadata for metadata, _ in results], thumbnails, pixel_range)


def _fit_dataset_range(extents: dict[str, PixelRange], diagnostics: Diagnostics) -> PixelRange | None:
    if not extents:
        return None
    low, high = pixel_range = fit_pixel_range(extents.values())
    brightest_file = max(extents, key=lambda file: (extents[file].high, file))
    # In a dataset that mixes LSB-aligned and MSB-aligned Mono12, the LSB-aligned images peak at 1/16 of the range.
    for file, extent in extents.items():
        if extent.high - low <= (high - low) / 16:
            diagnostics.add_error(
                file,
                f"nearly black: its maximum value is {extent.high:g}, but that of {brightest_file} is "
                f"{extents[brightest_file].high:g}",
                "Save every image with the same bit depth. If these values are correct, set `data.bit_depth`.",
            )
    return pixel_range


def make_thumbnail(samples: NDArray[Any]) -> NDArray[Any]:
    resizable_samples = samples if samples.dtype in (np.uint8, np.uint16) else samples.astype(np.float32)
    return cv2.resize(resizable_samples, (THUMBNAIL_SIZE, THUMBNAIL_SIZE), interpolation=cv2.INTER_AREA)
