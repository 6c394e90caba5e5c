"""Persist the filter that the denoise stage selected for a dataset."""

import json
from pathlib import Path

from castscan.files import write_json
from castscan.params.denoise import FilterName

SELECTED_FILTER_FILE = "filter.json"


def write_selected_filter(directory: Path, filter_name: FilterName) -> None:
    write_json(directory / SELECTED_FILTER_FILE, {"filter": filter_name})


def read_selected_filter(directory: Path) -> FilterName:
    filter_name: FilterName = json.loads((directory / SELECTED_FILTER_FILE).read_bytes())["filter"]
    return filter_name
