import json
import shutil

import pytest
from support.spot_model import run_castscan

import castscan
from castscan.errors import CastscanError
from castscan.export.exporter import export_model
from castscan.model_card import ModelCard
from castscan.model_card.verdict import VerdictCard


@pytest.fixture
def model_directory(exported_model_directories, tmp_path):
    return shutil.copytree(exported_model_directories["openvino-int8"], tmp_path / "model")


def overwrite_middle_bytes(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 4096] = bytes(4096)
    path.write_bytes(content)


@pytest.mark.parametrize("filename", ["model.bin", "model.xml"])
def test_load_error_names_damaged_file(model_directory, filename):
    overwrite_middle_bytes(model_directory / filename)
    with pytest.raises(CastscanError, match=f"{filename} is damaged"):
        castscan.load(model_directory)


def test_export_rejects_damaged_weights(model_directory, tmp_path):
    overwrite_middle_bytes(model_directory / "weights.safetensors")
    with pytest.raises(CastscanError, match=r"weights\.safetensors is damaged"):
        export_model(model_directory, tmp_path / "onnx", "onnx")


@pytest.mark.parametrize(
    "edit_card",
    [
        lambda card: card["verdict"].update(threshold=0.99),
        lambda card: card.update(guard=None),
        lambda card: card.update(format_version=1),
        lambda card: card.pop("files"),
        lambda card: card.pop("checksum"),
        lambda card: card["classes"].reverse(),
    ],
)
def test_edited_card_is_rejected(model_directory, edit_card):
    card = json.loads((model_directory / "model.json").read_text())
    edit_card(card)
    (model_directory / "model.json").write_text(json.dumps(card))
    with pytest.raises(CastscanError, match=r"model\.json was edited"):
        castscan.load(model_directory)


def test_reformatted_card_keeps_model_id_without_torch_weights(model_directory):
    expected = castscan.load(model_directory).model_id
    card = json.loads((model_directory / "model.json").read_text())
    (model_directory / "model.json").write_text(json.dumps(card, sort_keys=True, indent=8), "utf-8-sig", newline="\r\n")
    (model_directory / "weights.safetensors").unlink()
    assert castscan.load(model_directory).model_id == expected


def test_int8_model_is_recalibrated_only_with_explicit_images(model_directory, painted_dataset, tmp_path):
    card = ModelCard.read(model_directory)
    card.model_copy(update={"verdict": VerdictCard(escape_bound=0.19)}).save(model_directory)
    (tmp_path / "images").mkdir()
    shutil.copy(painted_dataset.get_path(painted_dataset.samples[0]), tmp_path / "images")
    export_model(model_directory, tmp_path / "recalibrated", "openvino-int8", list((tmp_path / "images").iterdir()))
    result = run_castscan("export", model_directory, tmp_path / "copy", "--to", "openvino", "--int8", "--bit-depth", 12)
    assert result.returncode == 0, result.stderr
    copy, recalibrated = (ModelCard.read(tmp_path / name) for name in ("copy", "recalibrated"))
    assert (copy.files, copy.verdict.escape_bound, copy.plan.pixel_range) == (card.files, 0.19, (0, 4095))
    assert recalibrated.files["model.bin"] != card.files["model.bin"]
    assert recalibrated.verdict.escape_bound is None
