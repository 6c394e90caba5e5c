"""The contract that the trainer and the runtimes depend on, for all four detectors."""

import numpy as np
import pytest
import torch
from support.painted_dataset import IMAGE_SIZE, PLAN, create_painted_dataset, make_target, overfit_detector

from castscan.errors import CastscanError
from castscan.evaluation.average_precision import compute_map50
from castscan.export.exporter import export_model
from castscan.images import read_image
from castscan.inference.detection.nms import decode_detections
from castscan.inspector import Inspector
from castscan.loading import load
from castscan.model_card import ModelCard
from castscan.models import build_detector
from castscan.models.common.weights import load_detector, save_weights, wrap_detector
from castscan.params.section import DETECTORS

TARGETS = [make_target([[8, 8, 24, 20], [30, 40, 33, 43]], [0, 1]), make_target()]


@pytest.fixture(scope="module", params=DETECTORS)
def detector_name(request):
    return request.param


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return create_painted_dataset(tmp_path_factory.mktemp("images"))


@pytest.fixture(scope="module")
def model_directory(detector_name, dataset, tmp_path_factory):
    return overfit_detector(detector_name, dataset, tmp_path_factory.mktemp(detector_name))


@pytest.fixture
def detector(detector_name):
    torch.manual_seed(0)
    return build_detector(detector_name, 2, PLAN, {})


@pytest.fixture
def pixels():
    return torch.rand(2, 3, IMAGE_SIZE, IMAGE_SIZE, generator=torch.Generator().manual_seed(0)) * 255


def test_overfits_small_dataset(model_directory, dataset):
    inspector = load(model_directory)
    detections = [inspector.detect_defects(dataset.get_path(sample)) for sample in dataset.samples]
    assert compute_map50(dataset, detections) >= 0.9


def test_weights_round_trip_preserves_predictions(detector_name, detector, pixels, model_directory, tmp_path):
    optimizer = torch.optim.SGD(detector.parameters(), 1e-3)
    sum(detector.compute_losses(pixels, TARGETS).values()).backward()
    optimizer.step()
    save_weights(detector, tmp_path)
    card = ModelCard.read(model_directory).model_copy(update={"plan": PLAN, "settings": {}})
    with torch.no_grad():
        torch.testing.assert_close(load_detector(tmp_path, card)(pixels), detector.eval()(pixels), rtol=0, atol=0)


def test_trains_on_batch_without_defects(detector, pixels):
    optimizer = torch.optim.Adam(detector.parameters(), 1e-3)
    losses = []
    for _ in range(5):
        optimizer.zero_grad()
        loss = sum(detector.compute_losses(pixels, [make_target(), make_target()]).values())
        loss.backward()
        # DDP raises if a trainable parameter receives no gradient.
        assert all(weight.grad.isfinite().all() for weight in detector.parameters() if weight.requires_grad)
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0]


def test_ignored_boxes_are_excluded_from_background_loss(detector, pixels):
    def compute_loss(ignored_boxes):
        return sum(detector.compute_losses(pixels, [make_target(ignored_boxes=ignored_boxes)] * 2).values()).item()

    assert 0 <= compute_loss([[0, 0, IMAGE_SIZE, IMAGE_SIZE]]) < compute_loss([]) / 1000


def test_computes_loss_in_eval_mode_and_mixed_precision(detector, pixels):
    with torch.no_grad():
        fp32_loss = sum(detector.eval().compute_losses(pixels, TARGETS).values())
        with torch.autocast("cpu", torch.bfloat16):
            bf16_loss = sum(detector.compute_losses(pixels, TARGETS).values())
    assert fp32_loss > 0
    assert bf16_loss.item() == pytest.approx(fp32_loss.item(), rel=0.2)


def test_parameter_groups_partition_trainable_parameters(detector):
    groups = detector.get_parameter_groups()
    grouped_ids = [id(weight) for modules in groups.values() for module in modules for weight in module.parameters()]
    assert "backbone" in groups
    assert sorted(grouped_ids) == sorted(id(weight) for weight in detector.parameters() if weight.requires_grad)


def test_non_square_image_detections_are_batch_independent(model_directory, dataset):
    network = wrap_detector(load_detector(model_directory, ModelCard.read(model_directory)))
    tiles = [read_image(dataset.get_path(sample), gray=True).pixels[..., None] for sample in dataset.samples]
    batch = np.stack([np.hstack(tiles[:2]), np.hstack(tiles[2:])])
    batched_detections = decode_detections(*(output[1] for output in network(batch)), 0.1)
    unbatched_detections = decode_detections(*(output[0] for output in network(batch[1:])), 0.1)
    assert len(unbatched_detections)
    np.testing.assert_allclose(batched_detections.boxes, unbatched_detections.boxes, atol=0.01)


def test_onnx_export_matches_eager_at_any_size(detector_name, model_directory, dataset, tmp_path):
    if detector_name == "frcnn":
        with pytest.raises(CastscanError, match="Faster R-CNN can't be exported"):
            export_model(model_directory, tmp_path / "onnx", "onnx")
        return
    export_model(model_directory, tmp_path / "onnx", "onnx")
    eager_inspector, onnx_inspector = load(model_directory), load(tmp_path / "onnx")
    tile = read_image(dataset.get_path(dataset.samples[0]), gray=True).pixels
    for repeats in ((1, 1), (2, 3)):
        expected, actual = (
            inspector.inspect(np.tile(tile, repeats), 0.1)["defects"] for inspector in (eager_inspector, onnx_inspector)
        )
        assert expected
        np.testing.assert_allclose(
            *(sorted(defect["box"] for defect in defects) for defects in (actual, expected)), atol=0.2
        )


def test_nan_weights_produce_error_record(model_directory, dataset):
    card = ModelCard.read(model_directory)
    detector = load_detector(model_directory, card)
    for weight in detector.parameters():
        weight.fill_(torch.nan)
    record = Inspector(card, wrap_detector(detector)).inspect(dataset.get_path(dataset.samples[0]))
    assert "NaN or infinity" in record["error"]
