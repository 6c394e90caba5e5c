import pytest
import torch
from support.plates import PLAN, make_plate_inspector, write_plate_dataset

from castscan.evaluation.average_precision import compute_map50
from castscan.evaluation.comparison import predict_dataset
from castscan.export.format_selection import export_fastest_format
from castscan.loading import load
from castscan.models import build_detector
from castscan.models.common.weights import save_weights
from castscan.params.pinpoint import PinpointParams


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    """An untrained model."""
    directory = tmp_path_factory.mktemp("model")
    settings = PinpointParams().model_dump(mode="json")
    torch.manual_seed(0)
    save_weights(build_detector("pinpoint", 2, PLAN, settings), directory)
    make_plate_inspector(settings=settings).card.save(directory)
    return directory


def export_and_load(model_directory, trained_map50, dataset, runtimes, output_directory):
    export_fastest_format(model_directory, trained_map50, dataset, runtimes, output_directory)
    return load(output_directory).card


@pytest.fixture
def dataset(tmp_path):
    return write_plate_dataset(tmp_path, [{"split": split, "blobs": [(60, 80, 5, 0.8)]} for split in ("train", "val")])


def test_first_accurate_format_is_selected_and_int8_requires_nonzero_map50(model_directory, dataset, tmp_path):
    card = export_and_load(model_directory, 0, dataset, ["openvino-int8", "onnx", "openvino"], tmp_path / "output")
    assert [(attempt["runtime"], "error" in attempt) for attempt in card.evaluated_formats] == [
        ("openvino-int8", True),
        ("onnx", False),
    ]
    assert card.runtime == "onnx"


@pytest.mark.parametrize(("map50_drop", "runtime"), [(0.009, "onnx"), (0.011, "torch")])
def test_format_is_accepted_only_within_map50_tolerance(model_directory, dataset, tmp_path, map50_drop, runtime):
    val = dataset.select_split("val")
    trained_map50 = compute_map50(val, predict_dataset(load(model_directory), val)) + map50_drop
    card = export_and_load(model_directory, trained_map50, dataset, ["onnx"], tmp_path / "output")
    assert card.runtime == card.evaluated_formats[-1]["runtime"] == runtime
    assert bool(list((tmp_path / "output").glob("*.onnx"))) == (runtime == "onnx")


def test_int8_calibration_is_retried_before_float_fallback(model_directory, dataset, tmp_path, monkeypatch):
    scores = iter([0.4, 0.495])
    monkeypatch.setattr("castscan.export.format_selection.compute_map50", lambda val, detections: next(scores))
    card = export_and_load(model_directory, 0.5, dataset, ["openvino-int8", "openvino"], tmp_path / "output")
    assert [(attempt["runtime"], attempt["val_map50"]) for attempt in card.evaluated_formats] == [
        ("openvino-int8", 0.4),
        ("openvino-int8", 0.495),
    ]
    assert card.runtime == "openvino-int8"
