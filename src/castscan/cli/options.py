"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

DEFAULT_DATABASE_PATH = Path("inspections.db")

ModelArgument = Annotated[Path, typer.Argument(metavar="MODEL", help="A model directory, such as models/release.")]
DeviceOption = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
