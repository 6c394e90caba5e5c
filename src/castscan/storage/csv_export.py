"""Export the database as one CSV table for spreadsheets."""

import csv
from pathlib import Path

from castscan.errors import CastscanError
from castscan.files import write_atomically
from castscan.storage.database import open_read_only
from castscan.storage.rows import SIZE_COLUMNS
from castscan.text import escape_formula

_EXPORT_QUERY = f"""
    SELECT inspections.id AS inspection, time, file, part_id, verdict, inspections.score AS part_score, reason, error,
        class, defects.score AS score, x1, y1, x2, y2, {", ".join(SIZE_COLUMNS)},
        outlined_by, box_stands_in, model, sha256
    FROM inspections LEFT JOIN defects ON defects.inspection = inspections.id AND defects.score >= ?
    ORDER BY inspections.id, defects.id
"""


def export_csv(database_path: Path, output_path: Path, min_score: float = 0) -> int:
    """Write a row for each defect, and one for each image that has none. Return the row count."""
    if output_path.is_dir() or (
        output_path.exists()
        and (output_path.suffix.lower() != ".csv" or output_path.resolve() == database_path.resolve())
    ):
        raise CastscanError(f"{output_path} exists and is not a CSV file, so it was not modified. Specify a .csv file.")
    row_count = 0
    # Without the byte-order mark, Excel decodes non-ASCII names incorrectly.
    with (
        open_read_only(database_path) as connection,
        write_atomically(output_path) as temporary_path,
        temporary_path.open("w", encoding="utf-8-sig", newline="") as file,
    ):
        rows = connection.execute(_EXPORT_QUERY, (min_score,))
        # Quoting all text keeps a name in one cell where the spreadsheet also splits at semicolons.
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(column[0] for column in rows.description)
        for row in rows:
            writer.writerow([escape_formula(cell) if isinstance(cell, str) else cell for cell in row])
            row_count += 1
    return row_count
