"""The `castscan` command. Each command imports its dependencies lazily, so that `--help` is fast."""

import io
import logging
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from castscan.cli.data import run_check, run_convert
from castscan.cli.database import run_export_db
from castscan.cli.export import run_export
from castscan.cli.predict import run_predict
from castscan.cli.project import run_init, run_install_detectron2, run_sync, run_upgrade
from castscan.cli.serve import run_serve
from castscan.cli.study import run_study
from castscan.errors import CastscanError

COMMANDS: dict[str, Callable[..., None]] = {
    "init": run_init,
    "sync": run_sync,
    "upgrade": run_upgrade,
    "check": run_check,
    "convert": run_convert,
    "predict": run_predict,
    "export": run_export,
    "serve": run_serve,
    "export-db": run_export_db,
    "study": run_study,
    "install-detectron2": run_install_detectron2,
}


def _show_version(is_requested: bool) -> None:
    if is_requested:
        from castscan.version import get_version

        print(f"castscan {get_version()}")
        raise typer.Exit


def _parse_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Find surface defects on castings."""


def build_app() -> typer.Typer:
    app = typer.Typer(
        callback=_parse_global_options,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name, command in COMMANDS.items():
        app.command(name)(command)
    return app


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a file name may not be encodable for the terminal
    logger = logging.getLogger("castscan")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        build_app()(prog_name="castscan")
    except (CastscanError, OSError) as error:
        sys.exit(f"error: {error}")
