"""Find surface defects on castings: `castscan.load("models/release").inspect("part.jpg")`."""

import sys
from os import PathLike
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from castscan.inspector import Inspector


def load(model: str | PathLike[str], device: str = "auto") -> Inspector:
    """Load a model directory. `device` is `auto`, `cpu`, `cuda` or `cuda:N`."""
    from castscan import loading

    return loading.load(model, device)


def _check_project_version() -> None:
    from pathlib import Path

    from castscan.errors import CastscanError
    from castscan.params.reading import read_yaml
    from castscan.version import check_version

    try:
        project_version = read_yaml(Path("params.yaml"))["castscan"]
    except CastscanError, KeyError, TypeError:  # not a castscan project, or an error that `run_stage` reports
        return
    try:
        check_version(project_version)
    except CastscanError as error:
        sys.exit(f"error: {error}")


# A project keeps its own copy of the stage scripts, whose imports may not exist in the installed version.
# This is the only code that runs before those imports.
if getattr(getattr(sys.modules["__main__"], "__spec__", None), "parent", None) == "stages":
    _check_project_version()
