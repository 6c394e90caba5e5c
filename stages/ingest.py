"""Validate, copy and list the images, and group near-duplicates."""

from pathlib import Path

from castscan.dataset.ingest import ingest_dataset
from castscan.params import Params
from castscan.paths import PreparedPaths
from castscan.stage import run_stage


def main(params: Params, dataset_name: str) -> None:
    ingest_dataset(Path(getattr(params.datasets, dataset_name)), PreparedPaths(dataset_name).ingest, params.data)


if __name__ == "__main__":
    run_stage(main)
