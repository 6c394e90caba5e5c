"""`split.csv`: one row per image, with its `file` and a `group` or `part`, a `split`, or both."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from castscan.dataset.diagnostics import Diagnostics
from castscan.dataset.formats.annotations import LabelError
from castscan.dataset.formats.tables import parse_table
from castscan.dataset.manifest import Sample, Split
from castscan.dataset.names import parse_split_name
from castscan.text import escape_formula

_FILE_COLUMNS = ("file", "filename", "path", "photo", "image")
_GROUP_COLUMNS = ("group", "groupid", "part", "partid", "serial", "serialnumber", "serialno")
_MISSING_VALUES = ("", "-", "na", "n/a", "#n/a", "nan", "none", "null")
_HEADER_HINT = "Give it a header row of file, group, split."


class SplitRow(NamedTuple):
    line_number: int
    file: str
    groups: tuple[str, ...]
    split: Split | None


def read_split_table(text: str, source: str, diagnostics: Diagnostics) -> list[SplitRow]:
    table = parse_table(text, lambda header: bool(header & {*_FILE_COLUMNS} and header & {*_GROUP_COLUMNS, "split"}))
    if table is None:
        raise LabelError("no header with the columns `file` and `group` or `split`", _HEADER_HINT)
    file_column = next(name for name in _FILE_COLUMNS if name in table.header)
    if any(table.header.count(name) > 1 for name in (file_column, *_GROUP_COLUMNS, "split")):
        raise LabelError("two columns have the same name", _HEADER_HINT)
    rows = []
    for line_number, cells in table.rows:
        file, split_name = cells.get(file_column, ""), cells.get("split", "")
        if not file:
            continue
        if split_name and not parse_split_name(split_name):
            diagnostics.add_error(
                source, f"line {line_number}: the split is {split_name!r}", "Use train, val or test, or leave it empty."
            )
        groups = tuple(
            cells[column] for column in _GROUP_COLUMNS if cells.get(column, "").lower() not in _MISSING_VALUES
        )
        rows.append(SplitRow(line_number, file, groups, parse_split_name(split_name)))
    return rows


def write_split_table(samples: Sequence[Sample], path: Path) -> None:
    with path.open("w", encoding="utf-8", newline="") as output_file:
        writer = csv.writer(output_file, lineterminator="\n")
        writer.writerow(("file", "group", "split"))
        # With "./" as its prefix, an escaped file name is still a valid path when the table is read back.
        writer.writerows(
            (escape_formula(sample.file, prefix="./"), escape_formula(sample.group), sample.split or "")
            for sample in samples
        )
