import shutil
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.plates import PLAN, draw_plate, make_plate_inspector, write_plate_dataset
from support.spot_model import add_anomaly_model
from support.spotted_dataset import find_dark_box, make_plan, write_spotted_dataset
from timm.models._hub import save_for_hf

import castscan
from castscan.cli.printing import format_table_row
from castscan.errors import CastscanError
from castscan.evaluation.results import ReleaseResult
from castscan.export.exporter import export_model
from castscan.images import convert_array_to_image
from castscan.inference.anomaly import MAX_TILE_SIZE, compute_tiles, normalize_illumination
from castscan.models import build_detector
from castscan.models.anomaly import AnomalyNetwork
from castscan.models.common.backbones import normalize_pixels
from castscan.models.common.weights import save_weights
from castscan.params import Params
from castscan.release.anomaly import write_anomaly_model
from castscan.release.predictions import assemble_model, build_prediction_table
from castscan.release.preflight import check_release
from castscan.release.validation import validate_model
from castscan.stage import skip_stage
from castscan.structures.defects import Defects
from castscan.training.anomaly import fitting
from castscan.training.anomaly.tiles import TrainingTile, iter_training_tiles
from castscan.transforms.augmentation import build_augmentations
from castscan.visualization.overlay import draw_overlay

DINO_BACKBONE = "vit_small_patch14_dinov2.lvd142m"


def make_image_specs(split, image_count):
    blob_lists = ([(45 + 23 * index % 70, 50 + 17 * index % 60, 5, 0.7)] for index in range(image_count))
    return [{"split": split, "blobs": blobs if index % 2 else []} for index, blobs in enumerate(blob_lists)]


def release_untrained_detector(directory, dataset, **verdict):
    """Release random detector weights, so that only the anomaly model can separate the parts."""
    torch.manual_seed(0)
    (directory / "trained").mkdir()
    save_weights(build_detector("pinpoint", 2, PLAN, {}), directory / "trained")
    make_plate_inspector().card.save(directory / "trained")
    params = Params.model_validate({"verdict": verdict})
    if backbone_name := params.verdict.active_anomaly_backbone:
        write_anomaly_model(backbone_name, dataset, {}, make_plate_inspector().card, directory / "anomaly")
    else:
        skip_stage("disabled", directory / "anomaly")
    assemble_model(directory / "trained", directory / "anomaly", dataset, params.measure, directory / "output")
    inspector = castscan.load(directory / "output")
    card, result = validate_model(
        "pinpoint", inspector.card, build_prediction_table(inspector, dataset), dataset, params
    )
    card.save(directory / "output")
    result.save(directory / "release.json")
    return directory / "output"


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    image_specs = make_image_specs("train", 16) + make_image_specs("val", 16) + make_image_specs("test", 8)
    return write_plate_dataset(tmp_path_factory.mktemp("data"), image_specs)


@pytest.fixture(scope="module")
def release_directory(tmp_path_factory, dataset):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fitting, "STEP_COUNT", 300)
        return release_untrained_detector(tmp_path_factory.mktemp("release"), dataset, referee=DINO_BACKBONE)


@pytest.fixture(scope="module")
def tiny_backbone(tmp_path_factory):
    directory = tmp_path_factory.mktemp("transformer")
    torch.manual_seed(0)
    save_for_hf(timm.create_model("test_vit"), directory, safe_serialization=True)
    return str(directory)


def test_anomaly_model_rejects_detector_misses_and_inference_matches_report(release_directory, dataset):
    result, inspector = ReleaseResult.read(release_directory.parent / "release.json"), castscan.load(release_directory)
    assert (result.test_rates.escapes.count, result.test_rates.false_alarms.count) == (0, 0)
    records = [inspector.inspect(dataset.root / part.file) for part in result.test_parts]
    assert [record["score"] for record in records] == pytest.approx([part.score for part in result.test_parts])
    assert ["suspicion" in record for record in records] == [
        bool(part.nonconforming_classes) for part in result.test_parts
    ]
    assert all(part.anomaly_region for part in result.test_parts if part.nonconforming_classes)


def test_anomaly_region_contains_defect_in_tiled_image(release_directory):
    mosaic = np.block([[draw_plate(row * 5 + column) for column in range(5)] for row in range(2)])
    mosaic[160:, 640:] = draw_plate(99, [(90, 70, 6, 0.8)])
    x1, y1, x2, y2 = castscan.load(release_directory).inspect(mosaic)["suspicion"]["box"]
    assert x1 < 730 < x2 < x1 + 50
    assert y1 < 230 < y2 < y1 + 50


def test_export_includes_anomaly_model_and_corrupt_or_missing_file_raises(release_directory, tmp_path):
    export_model(release_directory, tmp_path / "exported", "onnx")
    pixels = draw_plate(99, [(90, 70, 6, 0.8)])
    original_score, exported_score = (
        castscan.load(directory).inspect(pixels)["score"] for directory in (release_directory, tmp_path / "exported")
    )
    assert exported_score == pytest.approx(original_score, abs=1e-3)
    (tmp_path / "exported/referee.onnx").write_bytes(b"truncated")
    with pytest.raises(CastscanError, match=r"referee\.onnx is damaged"):
        castscan.load(tmp_path / "exported")
    (tmp_path / "exported/referee.onnx").unlink()
    for operation in (castscan.load, lambda directory: export_model(directory, tmp_path / "reexported", "openvino")):
        with pytest.raises(CastscanError, match=r"no referee\.onnx"):
            operation(tmp_path / "exported")


def test_features_match_timm_intermediates(tiny_backbone):
    network = AnomalyNetwork(tiny_backbone, 3)
    pixels = torch.randint(256, (2, 160, 160, 3), dtype=torch.uint8)
    inputs = normalize_pixels(pixels.permute(0, 3, 1, 2).float())
    expected = network.backbone.forward_intermediates(inputs, [1, 2, 4, 5], norm=True, intermediates_only=True)
    torch.testing.assert_close(
        network.extract_features(pixels), torch.cat(expected, 1).permute(0, 2, 3, 1), atol=1e-4, rtol=0
    )


def test_local_backbone_gives_deterministic_self_contained_model(tiny_backbone, dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(fitting, "STEP_COUNT", 5)
    backbone_directory, graphs = shutil.copytree(tiny_backbone, tmp_path / "backbone"), []
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        model_directory = release_untrained_detector(tmp_path / name, dataset, referee=str(backbone_directory))
        graphs.append((model_directory / "referee.onnx").read_bytes())
    shutil.rmtree(backbone_directory)
    assert graphs[0] == graphs[1]
    inspector = castscan.load(tmp_path / "first/output")
    assert inspector.card.anomaly_backbone == "test_vit"
    assert all(inspector.inspect(np.full(shape, 90, np.uint8))["verdict"] != "error" for shape in [(1, 1), (3, 700)])


def test_acceptance_rules_disable_anomaly_model(tiny_backbone, dataset, tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr("castscan.release.preflight.logger.warning", warnings.append)
    verdict = {"referee": tiny_backbone, "rules": {"pore": {"allow": 1, "max_length_px": 99}}}
    check_release(Params.model_validate({"verdict": verdict}), dataset)
    assert castscan.load(release_untrained_detector(tmp_path, dataset, **verdict)).anomaly_model is None
    assert "verdict.referee is ignored" in warnings[0]


def test_dataset_without_negative_patches_raises(tiny_backbone, dataset, tmp_path):
    samples = (replace(sample, defects=Defects.from_arrays([[0, 0, 160, 160]], [0])) for sample in dataset.samples)
    with pytest.raises(CastscanError, match="images of normal parts"):
        release_untrained_detector(tmp_path, replace(dataset, samples=tuple(samples)), referee=tiny_backbone)
    assert not (tmp_path / "anomaly").exists()


@pytest.mark.parametrize(
    ("backbone_name", "expected_message"),
    [("dino", "neither a timm model"), ("resnet18.a1_in1k", "not a vision transformer")],
)
def test_invalid_anomaly_backbone_fails_preflight(dataset, backbone_name, expected_message):
    with pytest.raises(CastscanError, match=expected_message):
        check_release(Params.model_validate({"verdict": {"referee": backbone_name}}), dataset)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(1, 3000), st.integers(1, 1500))
def test_tiles_cover_image_within_bounds(width, height):
    is_covered = np.zeros((height, width), bool)
    for left, top, tile_width, tile_height in compute_tiles(width, height):
        assert max(tile_width, tile_height) <= MAX_TILE_SIZE
        assert is_covered[top : top + tile_height, left : left + tile_width].shape == (tile_height, tile_width)
        is_covered[top : top + tile_height, left : left + tile_width] = True
    assert is_covered.all()


@pytest.mark.parametrize("channel_gains", [(1,), (1, 0.8, 0.5)])
def test_illumination_normalization_removes_gradient_and_preserves_color(channel_gains):
    intensity = np.tile(np.linspace(60, 240, 600), (100, 1))
    intensity[48:52, [150, 450]] /= 2
    normalized = normalize_illumination((intensity[..., None] * channel_gains).astype(np.uint8)).astype(float)
    assert normalized[50, 150] == pytest.approx(normalized[50, 450], rel=0.1)
    assert normalized[50, 150] == pytest.approx(normalized[10, 150] / 2, rel=0.05)
    assert normalized[10, 300] / normalized[10, 300, 0] == pytest.approx(channel_gains, abs=0.02)


def build_training_tiles(directory, image_size, pixel_budget):
    train_dataset = write_spotted_dataset(directory, [(image_size, [[100, 60, 180, 100]], [0], "train")] * 3)
    augmentations = build_augmentations([sample.digest for sample in train_dataset.samples], Params().augment, 0)
    return list(
        iter_training_tiles(
            train_dataset, augmentations, make_plate_inspector(plan=make_plan(scale=0.5)).card, pixel_budget
        )
    )


def test_tile_mask_aligns_with_defect_under_augmentation(tmp_path):
    tiles = build_training_tiles(tmp_path, (400, 300), 10**9)
    assert len({tile.pixels.shape for tile in tiles}) > 1
    for tile in tiles:
        np.testing.assert_allclose(np.multiply(find_dark_box(1 - tile.mask, 1), 2), find_dark_box(tile.pixels), atol=3)


def test_large_image_tiles_respect_pixel_budget_and_stay_balanced(tmp_path):
    tiles = build_training_tiles(tmp_path, (4000, 2000), 2_000_000)
    assert sum(tile.pixels.size for tile in tiles[:-1]) < 2_000_000
    assert np.mean([tile.mask.any() for tile in tiles]) == pytest.approx(0.5, abs=0.1)


def test_part_weight_is_independent_of_image_count_and_defect_size(tiny_backbone):
    def make_tile(group_id, defect_size):
        mask = np.zeros((80, 80), np.uint8)
        mask[:defect_size, :defect_size] = 1
        return TrainingTile(np.full((160, 160, 1), 90, np.uint8), mask, group_id)

    patch_features = fitting._collect_patch_features(
        AnomalyNetwork(tiny_backbone, 1), [make_tile("pore", 4), *[make_tile("stain", 24)] * 5]
    )
    assert len(patch_features.positive_weights) == 1 + 5 * 9
    assert patch_features.positive_weights[0] == pytest.approx(patch_features.positive_weights[1:].sum())


def make_anomaly_inspector(anomaly_score, anomaly_box=(10, 10, 40, 40)):
    return add_anomaly_model(make_plate_inspector(), anomaly_score, anomaly_box)


def test_score_is_mean_of_detector_and_anomaly_scores():
    pixels = draw_plate(0, [(60, 80, 5, 0.8)])
    detector_score = make_plate_inspector().inspect(pixels)["score"]
    assert make_anomaly_inspector(0.1).inspect(pixels)["score"] == pytest.approx((detector_score + 0.1) / 2)


@pytest.mark.parametrize(
    ("blobs", "anomaly_score", "anomaly_box", "is_reported"),
    [
        ([], 0.9, (10, 10, 40, 40), True),
        ([], 0.5, (10, 10, 40, 40), False),  # the part passes
        ([(60, 80, 5, 0.6)], 0.9, (10, 10, 40, 40), True),
        ([(60, 80, 5, 0.6)], 0.9, (40, 60, 80, 100), False),  # a reported defect overlaps the region
        ([(60, 80, 5, 0.6)], 0.4, (10, 10, 40, 40), False),
    ],
)
def test_anomaly_region_is_reported_only_when_no_defect_explains_reject(blobs, anomaly_score, anomaly_box, is_reported):
    pixels = draw_plate(0, blobs)
    record = make_anomaly_inspector(anomaly_score, anomaly_box).inspect(pixels)
    assert ("suspicion 0.900 at (25, 25)" in format_table_row(record)) == ("suspicion" in record) == is_reported
    red, green, _ = draw_overlay(convert_array_to_image(pixels), record).getpixel((32, 100))
    assert (red > green) == is_reported
