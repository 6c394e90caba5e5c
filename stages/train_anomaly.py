"""Fit and export the anomaly model, if `verdict.referee` enables it."""

from castscan.params import Params
from castscan.paths import ANOMALY_DIRECTORY, EXPORT_DIRECTORY, PREFLIGHT_PATH, PreparedPaths
from castscan.stage import run_stage, skip_stage


def main(params: Params) -> None:
    from castscan.dataset.prepared import load_prepared_dataset, read_stage_output

    # Read from check_release's output, because a dependency on `verdict` would refit the model for each new threshold.
    backbone_name = read_stage_output(PREFLIGHT_PATH)["anomaly_backbone"]
    if not backbone_name:
        skip_stage("verdict.referee is not in use", ANOMALY_DIRECTORY)
        return
    from castscan.model_card import ModelCard
    from castscan.release.anomaly import write_anomaly_model
    from castscan.transforms.augmentation import read_augmentations

    card, prepared = ModelCard.read(EXPORT_DIRECTORY), PreparedPaths(params.datasets.release_dataset_name)
    dataset, augmentations = load_prepared_dataset(prepared), read_augmentations(prepared.split)
    write_anomaly_model(backbone_name, dataset, augmentations, card, ANOMALY_DIRECTORY)


if __name__ == "__main__":
    run_stage(main)
