"""Set the threshold and the rules from the stored predictions, and write the model that runs on the line."""

from castscan.files import copy_directory, write_atomically, write_json
from castscan.params import Params
from castscan.paths import (
    METRICS_DIRECTORY,
    RELEASE_DIRECTORY,
    SELECTED_MODEL_PATH,
    UNCALIBRATED_DIRECTORY,
    PreparedPaths,
)
from castscan.stage import run_stage


def main(params: Params) -> None:
    from castscan.dataset.prepared import load_prepared_dataset, read_stage_output
    from castscan.evaluation.results import RELEASE_RESULTS_DIRECTORY, get_detections_path, save_detections
    from castscan.evaluation.summary_metrics import summarize_release
    from castscan.model_card import ModelCard
    from castscan.release.prediction_table import PREDICTION_TABLE_PATH, PredictionTable
    from castscan.release.validation import validate_model

    dataset = load_prepared_dataset(PreparedPaths(params.datasets.release_dataset_name))
    table = PredictionTable.read(PREDICTION_TABLE_PATH)
    model_name = read_stage_output(SELECTED_MODEL_PATH)["model"]
    card, result = validate_model(model_name, ModelCard.read(UNCALIBRATED_DIRECTORY), table, dataset, params)
    with write_atomically(RELEASE_DIRECTORY) as directory:
        copy_directory(UNCALIBRATED_DIRECTORY, directory)
        card.save(directory)

    result.save(RELEASE_RESULTS_DIRECTORY / "release.json")
    samples = dataset.select_split("val").samples + dataset.select_split("test").samples
    detections_path = get_detections_path(RELEASE_RESULTS_DIRECTORY, result.dataset, result.model)
    save_detections(detections_path, samples, [table[sample.file].detections for sample in samples])
    write_json(METRICS_DIRECTORY / "release.json", summarize_release(result, card.verdict, card.runtime))


if __name__ == "__main__":
    run_stage(main)
