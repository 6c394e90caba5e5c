"""`castscan export-db`."""

from pathlib import Path
from typing import Annotated, Literal

import typer


def run_export_db(
    database_path: Annotated[
        Path, typer.Argument(metavar="DATABASE", help="A database from predict, serve or the postprocess stage.")
    ],
    output_path: Annotated[Path, typer.Argument(metavar="OUT", help="A file for CSV, a new directory for COCO.")],
    output_format: Annotated[Literal["csv", "coco"], typer.Option("--to", help="The format to write.")],
    image_directory: Annotated[
        Path | None,
        typer.Option("--photos", metavar="DIR", help="For COCO: also search here for the images, by content hash."),
    ] = None,
    min_score: Annotated[float, typer.Option(min=0, max=1, help="Omit defects that score lower.")] = 0,
) -> None:
    """Export logged verdicts to a spreadsheet, or to a labeling tool."""
    if output_format == "csv":
        from castscan.storage.csv_export import export_csv

        print(f"Wrote {export_csv(database_path, output_path, min_score)} rows to {output_path}.")
    else:
        from castscan.storage.coco_export import export_coco

        image_count = export_coco(database_path, output_path, image_directory, min_score)
        print(
            f"Wrote {image_count} images to {output_path}, flagged as pseudo-labeled (`model_made`): "
            "they are excluded from val and test until that flag is removed."
        )
