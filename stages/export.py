"""Export the detector to release, in the fastest format that is as accurate on val."""

from castscan.files import write_json
from castscan.params import Params
from castscan.paths import EXPORT_DIRECTORY, SELECTED_MODEL_PATH, PreparedPaths
from castscan.stage import run_stage


def main(params: Params) -> None:
    from castscan.dataset.prepared import load_prepared_dataset
    from castscan.evaluation.comparison import find_trained_models
    from castscan.evaluation.results import EVALUATION_DIRECTORY, Comparison
    from castscan.export.format_selection import export_fastest_format, select_model

    dataset_name = params.datasets.release_dataset_name
    comparison = Comparison.read(EVALUATION_DIRECTORY / f"{dataset_name}.json")
    model_name = select_model(params.release.detector, dataset_name, comparison)
    map50 = comparison.models[model_name].val.map50
    export_fastest_format(
        find_trained_models(dataset_name)[model_name],
        map50.value if map50 else None,
        load_prepared_dataset(PreparedPaths(dataset_name)),
        params.release.runtimes,
        EXPORT_DIRECTORY,
    )
    # The card names only the detector, which a transferred model has in common with its control.
    write_json(SELECTED_MODEL_PATH, {"model": model_name})


if __name__ == "__main__":
    run_stage(main)
