"""The ingest stage: validate the images, copy them byte for byte, and group the near-duplicates."""

import logging
from dataclasses import asdict
from pathlib import Path

from castscan.dataset.diagnostics import Diagnostics
from castscan.dataset.duplicates.grouping import find_duplicates
from castscan.dataset.loading.image_scan import scan_directory
from castscan.dataset.loading.reader import build_dataset
from castscan.dataset.prepared import IMAGE_DIRECTORY, IMAGE_LIST_FILE
from castscan.errors import CastscanError
from castscan.files import write_atomically, write_json
from castscan.params.data import DataParams
from castscan.text import format_count

logger = logging.getLogger(__name__)


def ingest_dataset(raw_directory: Path, output_directory: Path, params: DataParams) -> None:
    if output_directory.resolve().is_relative_to(raw_directory.resolve()):
        raise CastscanError(
            f"The dataset {raw_directory} contains the project's outputs. Move the images to a separate directory."
        )
    diagnostics = Diagnostics()
    with write_atomically(output_directory) as temporary_directory:
        file_index, masks, scan = scan_directory(
            raw_directory,
            diagnostics,
            bit_depth=params.bit_depth,
            include_thumbnails=True,
            copy_directory=temporary_directory / IMAGE_DIRECTORY,
        )
        if diagnostics.errors or not scan.images:
            build_dataset(file_index, masks, scan.images, params, diagnostics)  # to report label errors in the same run
            diagnostics.raise_on_errors(raw_directory)
        duplicates = find_duplicates(scan)
        images = [asdict(image) | {"group": duplicates.groups[image.file]} for image in scan.images]
        content = {"photos": images, "overlaps": duplicates.overlaps, "masks": masks, "pixel_range": scan.pixel_range}
        write_json(temporary_directory / IMAGE_LIST_FILE, content)
    logger.info(
        "%s, %s after merging near-duplicates",
        format_count(len(images), "image"),
        format_count(len(set(duplicates.groups.values())), "group"),
    )
