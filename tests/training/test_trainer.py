import json
import logging
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import timm
import torch
from support.spotted_dataset import generate_image_specs, write_spotted_dataset
from support.tiny_training import BACKBONE, compute_val_map50, train_tiny_model, write_tiny_dataset
from timm.models import save_for_hf

from castscan import version
from castscan.errors import CastscanError
from castscan.structures.defects import Defects
from castscan.training import trainer
from castscan.training.checkpoint import Checkpoint, compute_training_fingerprint

pytestmark = pytest.mark.usefixtures("in_tmp_path")

TWO_PHASE_RECIPE = {"mining": 1, "phases": [{"parts": ["head"]}, {"share": 2}], "steps": 18}


@pytest.fixture
def dataset(tmp_path):
    return write_tiny_dataset(tmp_path / "data")


def delete_checkpoints():
    shutil.rmtree(".castscan")


def train_until_interrupt(monkeypatch, dataset, output_directory, interrupt_step, recipe):
    """Train, and raise KeyboardInterrupt after the checkpoint of `interrupt_step`."""
    original_save_state = Checkpoint.save_state

    def save_state_and_interrupt(self, state):
        original_save_state(self, state)
        if state["trainer_state"]["global_step"] == interrupt_step:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trainer, "CHECKPOINT_INTERVAL_SECONDS", 0)
        patch.setattr(Checkpoint, "save_state", save_state_and_interrupt)
        train_tiny_model(dataset, output_directory, recipe)
    assert not (output_directory / "model").exists()


def test_seed_determines_weights(dataset, tmp_path):
    first_weights = train_tiny_model(dataset, tmp_path / "a")
    delete_checkpoints()
    assert train_tiny_model(dataset, tmp_path / "b") == first_weights
    assert train_tiny_model(dataset, tmp_path / "c", seed=1) != first_weights


@pytest.mark.parametrize("step", [3, 6, 10, 15])
def test_resumed_run_matches_uninterrupted_run(dataset, tmp_path, monkeypatch, caplog, step):
    expected_weights = train_tiny_model(dataset, tmp_path / "a", TWO_PHASE_RECIPE)
    delete_checkpoints()
    train_until_interrupt(monkeypatch, dataset, tmp_path / "b", step, TWO_PHASE_RECIPE)
    with caplog.at_level(logging.INFO, "castscan"):
        assert train_tiny_model(dataset, tmp_path / "b", TWO_PHASE_RECIPE) == expected_weights
    assert f"Resuming at step {step} " in caplog.text
    assert (tmp_path / "a/logs/curve.csv").read_text() == (tmp_path / "b/logs/curve.csv").read_text()


def edit_source_file(monkeypatch, directory, relative_path):
    package_copy = shutil.copytree(Path(version.__file__).parent, directory / "edited")
    with (package_copy / relative_path).open("a") as source_file:
        source_file.write("# edited\n")
    template_directory = version.get_template_directory()
    monkeypatch.setattr(version, "get_template_directory", lambda: template_directory)
    monkeypatch.setattr(version, "_PACKAGE_DIRECTORY", package_copy)


@pytest.mark.parametrize(
    "change", ["label", "parameter", "library", "training/crop_sampler.py", "inference/detection/tiling.py"]
)
def test_changed_input_invalidates_checkpoint(dataset, tmp_path, monkeypatch, caplog, change):
    train_until_interrupt(monkeypatch, dataset, tmp_path, 5, {})
    if change == "label":
        sample = dataset.samples[0]
        shifted_sample = replace(sample, defects=sample.defects.replace_boxes(sample.defects.boxes + 1))
        dataset = replace(dataset, samples=(shifted_sample, *dataset.samples[1:]))
    if change == "library":
        monkeypatch.setattr("cv2.__version__", "0.1")
    if change.endswith(".py"):
        edit_source_file(monkeypatch, tmp_path, change)
    with caplog.at_level(logging.INFO, "castscan"):
        train_tiny_model(dataset, tmp_path, {"decay": 0.5} if change == "parameter" else {})
    assert "Plan: " in caplog.text
    assert "Resuming" not in caplog.text


def test_corrupt_checkpoint_is_ignored():
    checkpoint = Checkpoint("model", "0")
    checkpoint.save_state({"step": 1})
    checkpoint.path.write_bytes(bytes(64) + checkpoint.path.read_bytes()[64:])
    assert checkpoint.load_state() is None


@pytest.mark.parametrize("relative_path", ["release/validation.py", "models/frcnn/networks.py"])
def test_unrelated_source_change_preserves_fingerprint(tmp_path, monkeypatch, relative_path):
    original_fingerprint = compute_training_fingerprint("pinpoint")
    edit_source_file(monkeypatch, tmp_path, relative_path)
    assert compute_training_fingerprint("pinpoint") == original_fingerprint


def test_changed_backbone_directory_triggers_retraining(dataset, tmp_path):
    def train_with_backbone(seed):
        torch.manual_seed(seed)
        save_for_hf(timm.create_model(BACKBONE), tmp_path / "backbone", safe_serialization=True)
        return train_tiny_model(dataset, tmp_path, {"backbone": "backbone", "start": None, "steps": 2})

    assert train_with_backbone(0) != train_with_backbone(1)


def test_held_out_and_image_level_samples_do_not_affect_weights(dataset, tmp_path):
    expected_weights = train_tiny_model(dataset.select_split("train"), tmp_path / "a")
    delete_checkpoints()
    image_level_sample = replace(
        dataset.samples[-1], split="train", defects=Defects.from_arrays(), has_image_level_label=True
    )
    assert (
        train_tiny_model(replace(dataset, samples=(*dataset.samples, image_level_sample)), tmp_path / "b")
        == expected_weights
    )


def test_diverged_loss_raises_with_hint(dataset, tmp_path):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(CastscanError, match="lower this detector's `rate`"):
        patch.setattr(trainer, "compute_lr_factor", lambda *_: 1e30)
        train_tiny_model(dataset, tmp_path)
    assert not (tmp_path / "model").exists()


def test_classes_differing_only_in_color_are_distinguished(tmp_path):
    image_specs = generate_image_specs(12, class_count=2) + generate_image_specs(8, class_count=2, seed=1, split="val")
    # Both colors have the same gray level.
    dataset = write_spotted_dataset(
        tmp_path / "data", image_specs, colors=[(200, 60, 60), (60, 131, 60)], noise_sigma=4
    )
    train_tiny_model(dataset, tmp_path, {"steps": 300})
    assert compute_val_map50(dataset, tmp_path) > 0.8  # random class predictions give about 0.6


def test_ddp_ranks_sample_distinct_batches_and_match_single_process_accuracy(dataset, tmp_path):
    recipe = {"steps": 250}
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "-m", "support.tiny_training"]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1]), "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([*command, json.dumps(recipe)], env=environment, check=True, timeout=300)
    rank0_checksums, rank1_checksums = (
        json.loads((tmp_path / f"batch_checksums{rank}.json").read_text()) for rank in (0, 1)
    )
    assert len(rank0_checksums) == len(rank1_checksums) == recipe["steps"]
    assert not set(rank0_checksums) & set(rank1_checksums)
    assert not (tmp_path / "output1").exists()
    train_tiny_model(dataset, tmp_path / "single", recipe)
    assert compute_val_map50(dataset, tmp_path / "output0") == pytest.approx(
        compute_val_map50(dataset, tmp_path / "single"), abs=0.1
    )
    assert compute_val_map50(dataset, tmp_path / "output0") > 0.8
