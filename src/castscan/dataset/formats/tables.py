"""Parse a spreadsheet's CSV export, with any delimiter and optional title rows above the header."""

import csv
import io
from collections.abc import Callable
from typing import NamedTuple

from castscan.dataset.formats.annotations import LabelError
from castscan.dataset.names import split_words

_MAX_TITLE_ROW_COUNT = 20


class Table(NamedTuple):
    header: list[str]  # in lower case, without spaces or punctuation
    rows: list[tuple[int, dict[str, str]]]  # each line number, and its cells by column


def parse_table(text: str, is_header: Callable[[set[str]], bool]) -> Table | None:
    """Return the rows below the first row that `is_header` accepts, without empty rows and repeated headers."""
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
        try:
            lines = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
        except csv.Error as error:
            raise LabelError(f"line {reader.line_num} is not valid CSV ({error})") from error
        for index, (_, cells) in enumerate(lines[:_MAX_TITLE_ROW_COUNT]):
            if is_header(set(header := _normalize_names(cells))):
                rows = [
                    (line_number, cells)
                    for line_number, cells in lines[index + 1 :]
                    if any(cells) and _normalize_names(cells) != header
                ]
                return Table(
                    header, [(line_number, dict(zip(header, cells, strict=False))) for line_number, cells in rows]
                )
    return None


def _normalize_names(cells: list[str]) -> list[str]:
    return ["".join(split_words(cell)) for cell in cells]
