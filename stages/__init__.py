"""One short script per stage, run as `python -m stages.NAME`."""

import sys
from pathlib import Path

# `dvc exp run --temp` and `--queue` run a copy of the repo, whose code must shadow the installed package.
if (_source_directory := Path(__file__).resolve().parent.parent / "src").joinpath("castscan").is_dir():
    sys.path.insert(0, str(_source_directory))
