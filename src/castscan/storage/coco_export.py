"""Export the database's images and defects as a COCO dataset, for label correction and retraining."""

import logging
import shutil
from collections import defaultdict
from pathlib import Path

import numpy as np

from castscan.dataset.formats.coco import write_coco
from castscan.dataset.manifest import Dataset, Sample
from castscan.errors import CastscanError
from castscan.files import compute_file_digest, write_atomically
from castscan.images import IMAGE_SUFFIXES
from castscan.storage.database import open_read_only, read_record
from castscan.structures.defects import Defects
from castscan.structures.record import Record

logger = logging.getLogger(__name__)

_LATEST_INSPECTIONS_QUERY = """
    SELECT id, sha256, path FROM inspections
    WHERE id IN (SELECT max(id) FROM inspections WHERE verdict != 'error' GROUP BY sha256) ORDER BY id
"""
_NO_DEFECTS_REASON = "rejected with no reported defect, so they would be labeled as normal"
_MISSING_FILE_REASON = "moved, deleted or modified since inspection (--photos DIR finds them by content)"


def export_coco(
    database_path: Path, output_directory: Path, image_directory: Path | None = None, min_score: float = 0
) -> int:
    """Copy each image, with its latest inspection as pseudo-labels. Return the image count."""
    if output_directory.exists() and (not output_directory.is_dir() or any(output_directory.iterdir())):
        raise CastscanError(
            f"{output_directory} exists and may contain corrected labels, so it was not modified. "
            "Specify a new directory."
        )
    paths_by_digest = _index_images_by_digest(image_directory) if image_directory else {}
    samples: dict[str, Sample] = {}
    skipped_files_by_reason: dict[str, list[str]] = defaultdict(list)
    with (
        open_read_only(database_path) as connection,
        write_atomically(output_directory.resolve()) as temporary_directory,
    ):
        class_names = [name for (name,) in connection.execute("SELECT DISTINCT class FROM defects ORDER BY class")]
        (temporary_directory / "images").mkdir(parents=True)
        for inspection_id, digest, stored_path in connection.execute(_LATEST_INSPECTIONS_QUERY):
            record = read_record(connection, inspection_id)
            defects = _convert_defects(record, class_names, min_score)
            source_path = paths_by_digest.get(digest) or Path(stored_path or record["file"])
            if record["verdict"] == "reject" and not len(defects):
                skipped_files_by_reason[_NO_DEFECTS_REASON].append(record["file"])
            elif not (relative_path := _copy_image(source_path, digest, temporary_directory, samples)):
                skipped_files_by_reason[_MISSING_FILE_REASON].append(record["file"])
            else:
                samples[relative_path.casefold()] = Sample(
                    relative_path, record["width"], record["height"], defects, digest, is_pseudo_labeled=True
                )
        for reason, files in skipped_files_by_reason.items():
            logger.warning("Skipped %d image(s), such as %r: %s.", len(files), files[0], reason)
        if not samples:
            raise CastscanError(f"{database_path} has no inspected image that can be exported.")
        write_coco(
            Dataset(temporary_directory, tuple(class_names), tuple(samples.values())),
            temporary_directory / "annotations.json",
        )
    return len(samples)


def _convert_defects(record: Record, class_names: list[str], min_score: float) -> Defects:
    defects = [defect for defect in record["defects"] if defect["score"] >= min_score]
    return Defects.from_arrays(
        [defect["box"] for defect in defects],
        [class_names.index(defect["class"]) for defect in defects],
        [defect["score"] for defect in defects],
        # A box fallback is not a segmentation, so it is not exported as a mask.
        [
            [np.ravel(defect["outline"]).tolist()] if defect["outline"] and not defect["box_stands_in"] else None
            for defect in defects
        ],
    )


def _copy_image(source_path: Path, digest: str, output_directory: Path, samples: dict[str, Sample]) -> str | None:
    """Copy the exact bytes that were inspected, under the original filename unless `samples` already has it."""
    if _compute_digest(source_path) != digest:
        return None
    relative_path = f"images/{source_path.name}"
    if relative_path.casefold() in samples:
        relative_path = f"images/{digest[:16]}{source_path.suffix}"
    shutil.copyfile(source_path, output_directory / relative_path)
    # A camera may have overwritten the source between hashing and copying.
    if _compute_digest(output_directory / relative_path) != digest:
        (output_directory / relative_path).unlink()
        return None
    return relative_path


def _index_images_by_digest(image_directory: Path) -> dict[str, Path]:
    if not image_directory.is_dir():
        raise CastscanError(f"--photos is {image_directory}, which is not a directory.")
    return {
        _compute_digest(path): path
        for path in sorted(image_directory.rglob("*"))
        if path.suffix.lower() in IMAGE_SUFFIXES
    }


def _compute_digest(path: Path) -> str:
    """Return an empty string unless `path` is a readable file."""
    try:
        return compute_file_digest(path) if path.is_file() else ""
    except OSError:
        return ""
