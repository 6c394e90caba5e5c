"""Add the released model to MLflow's registry."""

from castscan.files import write_json
from castscan.model_card import ModelCard
from castscan.params import Params
from castscan.paths import RELEASE_DIRECTORY, RESULTS_DIRECTORY
from castscan.stage import run_stage
from castscan.tracking import register_release


def main(params: Params) -> None:
    register_release(RELEASE_DIRECTORY)
    # DVC's run cache needs an output. Without one, restoring an earlier release would register it a second time.
    write_json(RESULTS_DIRECTORY / "register.json", {"checksum": ModelCard.read(RELEASE_DIRECTORY).checksum})


if __name__ == "__main__":
    run_stage(main)
