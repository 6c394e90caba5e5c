"""Synthetic images of round plates with dark blobs, and a stub network that detects the blobs."""

import cv2
import numpy as np

from castscan.dataset.manifest import Dataset, Sample
from castscan.inspector import Inspector
from castscan.model_card import ModelCard
from castscan.model_card.plan import Plan
from castscan.structures.defects import Defects

IMAGE_SIZE = 160
PLAN = Plan(
    scale=1, crop_size=128, stride=4, depth=16, batch_size=4, channels=1, anchors=[(8, 8)] * 9, class_weights=[1, 1]
)


def draw_plate(seed, blobs=()):
    """Each blob is (x, y, radius, contrast), where contrast is the fraction by which it reduces the intensity."""
    rng = np.random.default_rng(seed)
    pixels = np.full((IMAGE_SIZE, IMAGE_SIZE), 130, np.float32)
    cv2.circle(pixels, tuple((80 + rng.integers(-3, 4, 2)).tolist()), 72, 180, -1)
    pixels += cv2.GaussianBlur(rng.normal(0, 14, pixels.shape).astype(np.float32), (0, 0), 1.2)
    for x, y, radius, contrast in blobs:
        pixels *= 1 - contrast * cv2.circle(np.zeros_like(pixels), (x, y), radius, 1, -1)
    return (pixels * rng.uniform(0.9, 1.1) + rng.normal(0, 1.5, pixels.shape)).clip(0, 255).astype(np.uint8)


def compute_blob_boxes(blobs):
    return [(x - radius, y - radius, x + radius + 1, y + radius + 1) for x, y, radius, _ in blobs]


def detect_plate_blobs(batch):
    """Score each blob by its contrast. Its label is 0 in the image's left half, and 1 in the right half."""
    background = np.median(batch[0, 50:110, 50:110])
    contrast = (background - batch[0, ..., 0]) / max(background, 100)
    _, components, stats, _ = cv2.connectedComponentsWithStats((contrast > 0.42).astype(np.uint8))
    boxes, scores = np.zeros((len(stats), 4), np.float32), np.zeros((len(stats), 2), np.float32)
    for index, (x, y, width, height, _) in enumerate(stats[1:], 1):
        boxes[index] = x, y, x + width, y + height
        scores[index, int(x + width / 2 > IMAGE_SIZE / 2)] = contrast[components == index].mean()
    return boxes[None], scores[None]


def make_plate_inspector(classes=("pore", "dent"), **card_fields):
    defaults = {"detector": "pinpoint", "settings": {}, "filter": "none", "plan": PLAN, "data_fingerprint": "0"}
    return Inspector(ModelCard(classes=list(classes), **defaults | card_fields), detect_plate_blobs)


def write_plate_dataset(directory, image_specs, classes=("pore", "dent")):
    """Each spec maps `Sample`'s fields, plus `blobs` to draw and label, and `unlabeled_blobs` to draw only."""
    directory.mkdir(parents=True, exist_ok=True)
    samples = []
    for seed, image_spec in enumerate(image_specs):
        fields = {"file": f"{seed}.png", **image_spec}
        blobs, unlabeled_blobs = fields.pop("blobs", []), fields.pop("unlabeled_blobs", [])
        cv2.imwrite(str(directory / fields["file"]), draw_plate(seed, blobs + unlabeled_blobs))
        defects = Defects.from_arrays(compute_blob_boxes(blobs), [int(x > IMAGE_SIZE / 2) for x, *_ in blobs])
        samples.append(Sample(width=IMAGE_SIZE, height=IMAGE_SIZE, defects=defects, **fields))
    return Dataset(directory, tuple(classes), tuple(samples))
