"""Setup and error handling that all stage scripts share."""

import errno
import gc
import io
import logging
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from castscan.errors import CastscanError
from castscan.files import write_json
from castscan.params import Params, load_params
from castscan.paths import SKIP_MARKER_FILENAME, PreparedPaths

DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def run_stage(main: Callable[..., None]) -> None:
    """Call `main` with the validated parameters and the command-line arguments."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)  # file names may be unencodable
    # Importing torch creates a million long-lived objects, on which the default GC threshold wastes seconds.
    gc.set_threshold(100_000)
    logger = logging.getLogger("castscan")
    logger.addHandler(logging.StreamHandler(sys.stdout))
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        params = load_params(Path("params.yaml"))
        validate_project(params)
        clear_removed_target(params)
        main(params, *sys.argv[1:])
    except CastscanError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted. `dvc repro` resumes from here.")
    except OSError as error:
        if error.errno not in DISK_FULL_ERRNOS:
            raise
        sys.exit(f"error: the disk is full ({error}). Free some space, and `dvc repro` resumes from here.")


def validate_project(params: Params) -> None:
    # DVC creates stages for every key under `datasets`, even an empty one.
    if "target" in params.datasets.model_fields_set and not params.datasets.target:
        raise CastscanError("params.yaml: `datasets.target` is empty. Set it to a directory, or delete the line.")


def clear_removed_target(params: Params) -> None:
    """Delete stale target outputs: DVC keeps them, so dvc.lock would hold a data/prepared hash that no clone has."""
    if not params.datasets.target:
        shutil.rmtree(PreparedPaths("target").root, ignore_errors=True)


def skip_stage(reason: str, *output_directories: Path) -> None:
    print(f"Skipped: {reason}")
    for directory in output_directories:
        write_json(directory / SKIP_MARKER_FILENAME, {"skipped": reason})
