"""A tiny dataset that any detector can fit in seconds, and helpers to train on it."""

import hashlib
from contextlib import chdir

import cv2
import numpy as np
import torch

from castscan.dataset.manifest import Dataset, Sample
from castscan.model_card.plan import Plan
from castscan.models.common.protocol import Target
from castscan.params import Params
from castscan.params.train import TrainParams
from castscan.project.settings import merge_params, read_preset
from castscan.structures.defects import Defects
from castscan.training.job import train_model

IMAGE_SIZE = 64
PLAN = Plan(
    scale=1,
    crop_size=IMAGE_SIZE,
    stride=8,
    depth=32,
    batch_size=2,
    channels=3,
    anchors=[(10, 13), (16, 30), (33, 23), (30, 61), (62, 45), (59, 119), (116, 90), (156, 198), (373, 326)],
    class_weights=[1, 1],
)


def create_painted_dataset(directory, splits=("train",) * 4):
    """Write one image per item of `splits`, with a dark pit in one half and a bright bump in the other."""
    rng, samples = np.random.default_rng(0), []
    for index, split in enumerate(splits):
        pixels = rng.normal(128, 4, (IMAGE_SIZE, IMAGE_SIZE)).astype(np.uint8)
        boxes = []
        for left, intensity in zip(rng.permutation([2, 34]), (30, 230), strict=True):
            x, y, (width, height) = left + rng.integers(8), rng.integers(2, 40), rng.integers(12, 21, 2)
            pixels[y : y + height, x : x + width] = intensity
            boxes.append([x, y, x + width, y + height])
        cv2.imwrite(str(directory / f"{index}.png"), pixels)
        digest = hashlib.sha256(pixels).hexdigest()
        samples.append(
            Sample(
                f"{index}.png", IMAGE_SIZE, IMAGE_SIZE, Defects.from_arrays(boxes, [0, 1]), digest, str(index), split
            )
        )
    return Dataset(directory, ("pit", "bump"), tuple(samples), is_synthetic=True)


def make_target(boxes=(), labels=(), ignored_boxes=()):
    box_tensor, ignored_tensor = (
        torch.tensor(rows, dtype=torch.float32).view(-1, 4) for rows in (boxes, ignored_boxes)
    )
    return Target(box_tensor, torch.tensor(labels, dtype=torch.int64), ignored_tensor)


def load_preset_params(name, **overrides):
    content = read_preset(name)
    merge_params(content, {section: values for section, values in overrides.items() if values})
    return Params.model_validate(content)


def train_detector(name, dataset, params, model_directory):
    params = params.model_copy(update={"train": TrainParams(accelerator="cpu", precision="fp32")})
    train_model(
        name, dataset, {}, "none", params, model_directory, model_directory.with_name(f"{model_directory.name}-logs")
    )
    return model_directory


def overfit_detector(name, dataset, directory):
    """Train from random weights until the detector fits `dataset`, and return the model directory."""
    recipe = {"start": "random", "steps": 120, "backbone_rate": 1}
    params = Params.model_validate({"plan": {"window": IMAGE_SIZE, "batch": 4, "scale": 1}, name: recipe})
    with chdir(directory):
        return train_detector(name, dataset, params, directory / "model")
