"""A training run small enough for tests. As a script, it is one rank of a DDP run."""

import json
import sys
from pathlib import Path

import torch
from support.spotted_dataset import generate_image_specs, write_spotted_dataset

import castscan
from castscan.evaluation.average_precision import compute_map50
from castscan.params import Params
from castscan.training import job, trainer
from castscan.transforms.augmentation import build_augmentations

BACKBONE = "test_efficientnet"  # timm's minimal test model


def train_tiny_model(dataset, output_directory, pinpoint=None, **sections):
    """Train pinpoint and return its weights' bytes. `pinpoint` and `sections` take params.yaml keys."""
    recipe = {"backbone": BACKBONE, "start": "random", "steps": 12, "width": 16, "backbone_rate": 1} | (pinpoint or {})
    defaults = {"plan": {"window": 64, "batch": 4, "stride": 4, "depth": 16}, "train": {"accelerator": "cpu"}}
    params = Params.model_validate(defaults | {"pinpoint": recipe} | sections)
    augmentations = build_augmentations([sample.digest for sample in dataset.samples], params.augment, params.seed)
    job.train_model(
        "pinpoint", dataset, augmentations, "none", params, output_directory / "model", output_directory / "logs"
    )
    return (output_directory / "model/weights.safetensors").read_bytes()


def compute_val_map50(dataset, output_directory):
    val_dataset, inspector = dataset.select_split("val"), castscan.load(output_directory / "model")
    return compute_map50(
        val_dataset, [inspector.detect_defects(val_dataset.get_path(sample)) for sample in val_dataset.samples]
    )


def write_tiny_dataset(directory):
    return write_spotted_dataset(
        directory, generate_image_specs(12) + generate_image_specs(12, seed=1, split="val"), noise_sigma=8
    )


if __name__ == "__main__":
    import os

    rank, original_iter_batches, batch_checksums = os.environ["RANK"], trainer.iter_batches, []

    def iter_recorded_batches(*arguments):
        for pixels, targets in original_iter_batches(*arguments):
            batch_checksums.append(float(pixels.sum()))
            yield pixels, targets

    trainer.iter_batches = iter_recorded_batches
    output_directory = Path(f"output{rank}")
    try:
        train_tiny_model(
            write_tiny_dataset(Path(f"data{rank}")),
            output_directory,
            json.loads(sys.argv[1]),
            train={"accelerator": "cpu", "devices": 2},
        )
    except FileNotFoundError:
        assert rank != "0"
    Path(f"batch_checksums{rank}.json").write_text(json.dumps(batch_checksums))
    torch.distributed.destroy_process_group()
