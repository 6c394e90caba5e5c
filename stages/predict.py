"""Assemble the complete model except for its verdict, and store its predictions for `release`."""

from castscan.params import Params
from castscan.paths import ANOMALY_DIRECTORY, EXPORT_DIRECTORY, UNCALIBRATED_DIRECTORY, PreparedPaths
from castscan.stage import run_stage


def main(params: Params) -> None:
    from castscan.dataset.prepared import load_prepared_dataset
    from castscan.loading import load
    from castscan.release.prediction_table import PREDICTION_TABLE_PATH
    from castscan.release.predictions import assemble_model, build_prediction_table

    dataset = load_prepared_dataset(PreparedPaths(params.datasets.release_dataset_name))
    assemble_model(EXPORT_DIRECTORY, ANOMALY_DIRECTORY, dataset, params.measure, UNCALIBRATED_DIRECTORY)
    table = build_prediction_table(load(UNCALIBRATED_DIRECTORY, "cpu"), dataset)
    table.save(PREDICTION_TABLE_PATH)
    print(f"Stored the predictions for {len(table)} images in {PREDICTION_TABLE_PATH}.")


if __name__ == "__main__":
    run_stage(main)
