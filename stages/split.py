"""Assign whole groups to train, val and test, and save the assignment. Only train keeps its augmentations."""

from pathlib import Path

from castscan.dataset.splitting import split_prepared_dataset
from castscan.params import Params
from castscan.paths import PreparedPaths
from castscan.stage import run_stage
from castscan.transforms.augmentation import copy_augmentations


def main(params: Params, dataset_name: str) -> None:
    prepared = PreparedPaths(dataset_name)
    dataset = split_prepared_dataset(
        prepared, Path("splits", f"{dataset_name}.csv"), params.split.resolve_fractions(dataset_name)
    )
    copy_augmentations(
        prepared.augment, prepared.split, [sample.digest for sample in dataset.select_split("train").samples]
    )


if __name__ == "__main__":
    run_stage(main)
