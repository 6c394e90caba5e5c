"""Map a record to the rows of the `inspections` and `defects` tables, and back. Each key is a column name."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Final, Literal, NamedTuple, TypedDict

from pydantic_core import to_json

from castscan.structures.record import Defect, Record

_MILLIMETER_COLUMNS: Final = ("area_mm2", "length_mm", "width_mm", "diameter_mm")
SIZE_COLUMNS = ("area", "length", "width", "diameter", *_MILLIMETER_COLUMNS)


class InspectionRow(TypedDict):
    """Without `id` and `time`, which the database assigns."""

    file: str
    path: str | None
    sha256: str | None
    pixel_sha256: str | None
    part_id: str | None
    model: str
    verdict: Literal["pass", "reject", "error"]
    score: float | None
    reason: str | None
    error: str | None
    photo_width: int | None
    photo_height: int | None


# `class` is a keyword, so it needs the functional syntax.
_ClassColumn = TypedDict("_ClassColumn", {"class": str})


class DefectRow(_ClassColumn):
    """Without `id` and `inspection`, which the database assigns."""

    score: float
    x1: float
    y1: float
    x2: float
    y2: float
    outline: str  # JSON
    outlined_by: str
    box_stands_in: int
    area: float
    length: float
    width: float
    diameter: float
    area_mm2: float | None
    length_mm: float | None
    width_mm: float | None
    diameter_mm: float | None


class RecordRows(NamedTuple):
    inspection: InspectionRow
    defects: list[DefectRow]


def build_rows(record: Record, path: str | None = None, pixel_digest: str | None = None) -> RecordRows:
    """`path` is that of the image file, if it is on this machine. The record's `suspicion` has no column."""
    inspection = InspectionRow(
        file=_escape_surrogates(record["file"]),
        path=path and _escape_surrogates(str(Path(path).absolute())),  # for an export that runs in another directory
        sha256=record["sha256"],
        pixel_sha256=pixel_digest,
        part_id=_escape_surrogates(record["part_id"]) if "part_id" in record else None,
        model=record["model"],
        verdict=record["verdict"],
        score=record["score"],
        reason=_escape_surrogates(record["reason"]) if "reason" in record else None,
        error=_escape_surrogates(record["error"]) if "error" in record else None,
        photo_width=record.get("width"),
        photo_height=record.get("height"),
    )
    return RecordRows(inspection, [_build_defect_row(defect) for defect in record["defects"]])


def restore_record(row: InspectionRow, defect_rows: Iterable[DefectRow]) -> Record:
    """Invert `build_rows`. A NULL column of an optional field leaves its key out."""
    record = Record(
        file=row["file"],
        verdict=row["verdict"],
        score=row["score"],
        defects=[_restore_defect(defect_row) for defect_row in defect_rows],
        sha256=row["sha256"],
        model=row["model"],
    )
    if row["photo_width"] is not None and row["photo_height"] is not None:
        record["width"], record["height"] = row["photo_width"], row["photo_height"]
    for key in ("reason", "error", "part_id"):
        if (text := row[key]) is not None:
            record[key] = text
    return record


def _build_defect_row(defect: Defect) -> DefectRow:
    x1, y1, x2, y2 = defect["box"]
    return {
        "class": defect["class"],
        "score": defect["score"],
        "x1": x1,
        "y1": y1,
        "x2": x2,
        "y2": y2,
        "outline": to_json(defect["outline"]).decode(),
        "outlined_by": defect["outlined_by"],
        "box_stands_in": defect["box_stands_in"],
        "area": defect["area"],
        "length": defect["length"],
        "width": defect["width"],
        "diameter": defect["diameter"],
        "area_mm2": defect.get("area_mm2"),
        "length_mm": defect.get("length_mm"),
        "width_mm": defect.get("width_mm"),
        "diameter_mm": defect.get("diameter_mm"),
    }


def _restore_defect(row: DefectRow) -> Defect:
    defect: Defect = {
        "class": row["class"],
        "score": row["score"],
        "box": [row["x1"], row["y1"], row["x2"], row["y2"]],
        "outline": json.loads(row["outline"] or "[]"),  # the schema allows NULL
        "outlined_by": row["outlined_by"],
        "box_stands_in": bool(row["box_stands_in"]),
        "area": row["area"],
        "length": row["length"],
        "width": row["width"],
        "diameter": row["diameter"],
    }
    for key in _MILLIMETER_COLUMNS:
        if (size := row[key]) is not None:
            defect[key] = size
    return defect


def _escape_surrogates(text: str) -> str:
    """SQLite requires valid UTF-8, and filenames need not be."""
    return text.encode(errors="backslashreplace").decode()
