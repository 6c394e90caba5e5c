"""Fine-tune source models on the target dataset, and train controls from the generic initial weights."""

from castscan.params import Params
from castscan.paths import MODELS_DIRECTORY, TRAINING_LOGS_DIRECTORY, TRANSFER_DIRECTORY, PreparedPaths, is_skipped
from castscan.stage import run_stage, skip_stage


def main(params: Params) -> None:
    log_directory = TRAINING_LOGS_DIRECTORY / "transfer"
    detector_names = [
        detector_name
        for detector_name in dict.fromkeys(params.transfer.detectors)
        if not is_skipped(MODELS_DIRECTORY / detector_name)
    ]
    if not params.datasets.target or not detector_names:
        reason = "transfer.detectors names no trained detector" if params.datasets.target else "there is no target"
        skip_stage(reason, TRANSFER_DIRECTORY, log_directory)
        return
    from castscan.training.inputs import load_training_inputs
    from castscan.training.transfer import run_transfer

    inputs = load_training_inputs(PreparedPaths("target"))
    for detector_name in detector_names:
        run_transfer(
            detector_name, MODELS_DIRECTORY / detector_name, *inputs, params, TRANSFER_DIRECTORY, log_directory
        )


if __name__ == "__main__":
    run_stage(main)
