import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import castscan
from castscan.errors import CastscanError
from castscan.evaluation.average_precision import compute_map50
from castscan.export.exporter import export_model
from castscan.export.onnx import export_detector, generate_texture, verify_export
from castscan.images import read_image
from castscan.inference.detection.tiling import TiledInference
from castscan.model_card import ModelCard
from castscan.model_card.verdict import VerdictCard
from castscan.models import build_detector
from castscan.models.common.weights import save_weights
from castscan.transforms.preprocessing import preprocess_image

PRINT_SCORES_SCRIPT = """
import json, sys, castscan
inspector = castscan.load(sys.argv[1])
print(json.dumps([inspector.detect_defects(path).scores[:2].tolist() for path in sys.argv[2:]]))
assert "torch" not in sys.modules
"""


@pytest.fixture(scope="module")
def image_paths(painted_dataset):
    return [painted_dataset.get_path(sample) for sample in painted_dataset.samples]


@pytest.fixture(scope="module")
def mosaic(trained_model_directory, image_paths):
    card = ModelCard.read(trained_model_directory)
    images = [preprocess_image(read_image(path), card.plan, card.filter) for path in image_paths]
    return np.vstack([np.hstack(images[row:] + images[:row]) for row in range(6)])


@pytest.mark.parametrize("runtime", ["onnx", "openvino"])
def test_export_matches_torch_when_shapes_exceed_cache(
    trained_model_directory, exported_model_directories, mosaic, runtime, monkeypatch
):
    monkeypatch.setattr("castscan.inference.runtimes.openvino.MAX_CACHED_SHAPES", 1)
    torch_network = castscan.load(trained_model_directory, "cpu").network
    exported_network = castscan.load(exported_model_directories[runtime], "cpu").network
    for height, width in [(32, 32), (96, 224), (32, 32)]:
        for offset in range(4):
            pixels = mosaic[None, offset : offset + height, :width].copy()
            for actual, expected in zip(exported_network(pixels), torch_network(pixels), strict=True):
                np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-3)


def test_int8_preserves_map50_and_reduces_weights_size(exported_model_directories, painted_dataset, image_paths):
    inspector = castscan.load(exported_model_directories["openvino-int8"])
    assert compute_map50(painted_dataset, [inspector.detect_defects(path) for path in image_paths]) >= 0.9
    file_sizes = [
        (exported_model_directories[runtime] / "model.bin").stat().st_size for runtime in ("openvino-int8", "openvino")
    ]
    assert file_sizes[0] < 0.4 * file_sizes[1]


@pytest.mark.parametrize(("runtime", "tolerance"), [("openvino", 1e-4), ("openvino-int8", 0.03)])
def test_scores_match_on_avx2_without_torch(exported_model_directories, image_paths, runtime, tolerance):
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2", "OV_CPU_MAX_ISA": "AVX2"}
    output = subprocess.check_output(
        [sys.executable, "-c", PRINT_SCORES_SCRIPT, exported_model_directories[runtime], *image_paths], env=environment
    )
    inspector = castscan.load(exported_model_directories[runtime])
    np.testing.assert_allclose(
        json.loads(output), [inspector.detect_defects(path).scores[:2] for path in image_paths], atol=tolerance
    )


def test_int8_weights_avoid_overflow_without_vnni(exported_model_directories):
    import openvino

    nodes = openvino.Core().read_model(exported_model_directories["openvino-int8"] / "model.xml").get_ordered_ops()
    weights = [node.data for node in nodes if node.get_type_name() == "Constant" and node.data.dtype == np.int8]
    # Depthwise layers, whose weights have 5 dimensions, accumulate in 32 bits on every CPU.
    assert 32 < max(np.abs(filters.astype(int)).max() for filters in weights if filters.ndim == 4) <= 64


@pytest.mark.parametrize("runtime", ["onnx", "openvino"])
def test_inference_writes_no_telemetry_files(exported_model_directories, image_paths, runtime, tmp_path):
    """Both libraries write a client ID under the home directory before they send telemetry."""
    inherited = {
        key: value for key, value in os.environ.items() if "TELEMETRY" not in key and not key.startswith("XDG")
    }
    environment = inherited | {"HOME": str(tmp_path), "CI": ""}
    subprocess.run(
        [sys.executable, "-c", PRINT_SCORES_SCRIPT, exported_model_directories[runtime], image_paths[0]],
        env=environment,
        check=True,
    )
    assert not list(tmp_path.iterdir())


def test_tiled_inference_matches_untiled_with_trained_network(exported_model_directories, mosaic):
    inspector = castscan.load(exported_model_directories["openvino"])
    untiled, tiled = (
        TiledInference(inspector.network, mosaic, inspector.card.plan, tile_size).get_detections(0.3)
        for tile_size in (1024, 384)
    )
    assert len(untiled) > 40
    assert len(tiled) == pytest.approx(len(untiled), abs=2)
    box_errors = np.abs(untiled.boxes[:, None] - tiled.boxes).max(2).min(1)
    assert np.mean(box_errors < 1) > 0.95


def test_export_that_differs_from_torch_is_rejected(trained_model_directory, exported_model_directories):
    onnx_export = export_detector(trained_model_directory, ModelCard.read(trained_model_directory))
    with pytest.raises(CastscanError, match="trained model's outputs"):
        verify_export(exported_model_directories["onnx"], "onnx", onnx_export._replace(boxes=onnx_export.boxes + 4))


def test_escape_bound_is_preserved_only_between_float_formats(exported_model_directories, tmp_path):
    for runtime, expected_bound in (("openvino", 0.19), ("openvino-int8", None)):
        release_directory = shutil.copytree(exported_model_directories[runtime], tmp_path / runtime)
        verdict = VerdictCard(threshold=0.11, escape_bound=0.19)
        ModelCard.read(release_directory).model_copy(update={"verdict": verdict}).save(release_directory)
        export_model(release_directory, tmp_path / "reexported", "onnx")
        actual = castscan.load(tmp_path / "reexported").card.verdict
        assert (actual.threshold, actual.escape_bound) == (0.11, expected_bound)


def test_export_overwrites_only_previous_export(trained_model_directory, exported_model_directories, tmp_path):
    other_model_directory = shutil.copytree(trained_model_directory, tmp_path / "other")
    station_directory = shutil.copytree(exported_model_directories["onnx"], tmp_path / "station")
    (station_directory / "inspections.db").write_text("inspection records")
    original_paths = sorted(tmp_path.rglob("*"))
    for output_path in (
        trained_model_directory,
        tmp_path,
        other_model_directory,
        station_directory,
        station_directory / "inspections.db",
    ):
        with pytest.raises(CastscanError, match="new directory"):
            export_model(trained_model_directory, output_path, "onnx")
    with pytest.raises(CastscanError, match="--photos"):
        export_model(trained_model_directory, tmp_path / "int8", "openvino-int8")
    assert sorted(tmp_path.rglob("*")) == original_paths


def test_faster_rcnn_export_is_rejected(trained_model_directory, tmp_path):
    model_directory = shutil.copytree(trained_model_directory, tmp_path / "frcnn")
    ModelCard.read(model_directory).model_copy(update={"detector": "frcnn"}).save(model_directory)
    with pytest.raises(CastscanError, match="runs in torch"):
        export_model(model_directory, tmp_path / "output", "onnx")


@pytest.mark.parametrize(
    ("runtime", "filename"), [("onnx", "model.onnx"), ("openvino", "model.xml"), ("openvino", "model.bin")]
)
def test_truncated_or_missing_model_file_is_reported(exported_model_directories, tmp_path, runtime, filename):
    path = shutil.copytree(exported_model_directories[runtime], tmp_path / "copy") / filename
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(CastscanError, match="damaged"):
        castscan.load(path.parent)
    path.unlink()
    with pytest.raises(CastscanError, match=f"no {filename}"):
        castscan.load(path.parent)


def test_pinpoint_exports_with_tta_and_stride_4(trained_model_directory, tmp_path):
    card = ModelCard.read(trained_model_directory)
    plan, settings = card.plan.model_copy(update={"stride": 4}), card.settings | {"flips": True}
    (model_directory := tmp_path / "model").mkdir()
    save_weights(build_detector("pinpoint", len(card.classes), plan, settings), model_directory)
    card.model_copy(update={"plan": plan, "settings": settings}).save(model_directory)
    export_model(model_directory, tmp_path / "exported", "openvino")
    pixels = generate_texture(96, 320, plan.channels)
    expected, actual = (castscan.load(path, "cpu").network(pixels) for path in (model_directory, tmp_path / "exported"))
    np.testing.assert_allclose(actual[1], expected[1], atol=1e-3)
