"""Convert labels in any supported format to one COCO file, and audit them."""

import logging
from pathlib import Path

from castscan.dataset.audit import audit_labels
from castscan.dataset.audit.contact_sheet import draw_contact_sheet
from castscan.dataset.diagnostics import Diagnostics
from castscan.dataset.duplicates.union_find import Duplicates
from castscan.dataset.formats.coco import write_coco
from castscan.dataset.loading.file_index import build_file_index
from castscan.dataset.loading.image_scan import ImageMetadata
from castscan.dataset.prepared import (
    ANNOTATIONS_FILE,
    AUDIT_FILE,
    IMAGE_DIRECTORY,
    IMAGE_LIST_FILE,
    parse_pixel_range,
    read_stage_output,
)
from castscan.files import write_atomically, write_json
from castscan.params.data import DataParams
from castscan.paths import PreparedPaths

CONTACT_SHEET_FILE = "copies.jpg"

logger = logging.getLogger(__name__)


def convert_labels(raw_directory: Path, prepared: PreparedPaths, params: DataParams) -> None:
    ingest_output = read_stage_output(prepared.ingest / IMAGE_LIST_FILE)
    groups = {image["file"]: image.pop("group") for image in ingest_output["photos"]}
    duplicates = Duplicates(groups, [(first, second) for first, second in ingest_output["overlaps"]])
    images = [ImageMetadata(**image) for image in ingest_output["photos"]]
    diagnostics = Diagnostics()
    report = audit_labels(
        build_file_index(raw_directory, diagnostics), ingest_output["masks"], images, duplicates, params, diagnostics
    )
    logger.info("%s", report.to_text())
    diagnostics.raise_on_errors(raw_directory)
    with write_atomically(prepared.labels) as temporary_directory:
        write_coco(report.dataset, temporary_directory / ANNOTATIONS_FILE)
        write_json(temporary_directory / AUDIT_FILE, report.to_dict())
        if report.contact_sheet_groups:
            draw_contact_sheet(
                prepared.ingest / IMAGE_DIRECTORY,
                report.contact_sheet_groups,
                temporary_directory / CONTACT_SHEET_FILE,
                parse_pixel_range(ingest_output),
            )
            logger.info("The contact sheet is %s", prepared.labels / CONTACT_SHEET_FILE)
