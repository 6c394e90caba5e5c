from dataclasses import replace

import pytest
from support.tiny_training import BACKBONE, write_tiny_dataset

from castscan.model_card import ModelCard
from castscan.params import Params
from castscan.training.job import train_model
from castscan.training.transfer import run_transfer


@pytest.mark.usefixtures("in_tmp_path")
def test_transfer_ignores_weights_of_source_only_classes(tmp_path):
    source_dataset = write_tiny_dataset(tmp_path / "data")
    plan = {"window": 64, "batch": 2, "class_weights": {source_dataset.classes[0]: 2}}
    params = Params.model_validate({"plan": plan, "pinpoint": {"backbone": BACKBONE, "start": "random", "steps": 2}})
    train_model("pinpoint", source_dataset, {}, "none", params, tmp_path / "source", tmp_path / "logs")
    target_dataset = replace(source_dataset, classes=("cold_lap",))
    run_transfer(
        "pinpoint", tmp_path / "source", target_dataset, {}, "none", params, tmp_path / "target", tmp_path / "logs"
    )
    for model_name in ("pinpoint", "pinpoint-control"):
        assert ModelCard.read(tmp_path / "target" / model_name).classes == ["cold_lap"]
