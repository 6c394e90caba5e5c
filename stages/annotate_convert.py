"""Convert labels in any supported format to one COCO file, and audit them."""

from pathlib import Path

from castscan.dataset.conversion.labels import convert_labels
from castscan.params import Params
from castscan.paths import PreparedPaths
from castscan.stage import run_stage


def main(params: Params, dataset_name: str) -> None:
    convert_labels(Path(getattr(params.datasets, dataset_name)), PreparedPaths(dataset_name), params.data)


if __name__ == "__main__":
    run_stage(main)
