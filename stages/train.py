"""Train one detector on the source dataset."""

from castscan.params import Params
from castscan.params.section import DetectorName
from castscan.paths import MODELS_DIRECTORY, TRAINING_LOGS_DIRECTORY, PreparedPaths
from castscan.stage import run_stage, skip_stage


def main(params: Params, detector_name: DetectorName) -> None:
    if not params.get_recipe(detector_name).enabled:
        skip_stage(
            f"{detector_name}.enabled is false",
            MODELS_DIRECTORY / detector_name,
            TRAINING_LOGS_DIRECTORY / detector_name,
        )
        return
    from castscan.training.inputs import load_training_inputs
    from castscan.training.job import train_model

    train_model(
        detector_name,
        *load_training_inputs(PreparedPaths("source")),
        params,
        MODELS_DIRECTORY / detector_name,
        TRAINING_LOGS_DIRECTORY / detector_name,
    )


if __name__ == "__main__":
    run_stage(main)
