"""Small datasets of uniform plates with solid ellipses, whose boxes can be recovered from the pixels."""

import hashlib
from pathlib import Path

import numpy as np
from PIL import Image

from castscan.dataset.manifest import Dataset, Sample
from castscan.model_card.plan import Plan
from castscan.structures.defects import Defects
from castscan.structures.masks import encode_mask


def render_plate(image_size, boxes, colors, seed=0, noise_sigma=0):
    """Return RGB pixels with an ellipse in each of `boxes`, and the ellipses' bitmaps."""
    width, height = image_size
    pixels = np.random.default_rng(seed).normal(170, noise_sigma, (height, width, 1)).repeat(3, axis=2)
    y, x = np.mgrid[:height, :width] + 0.5
    bitmaps = []
    for (x1, y1, x2, y2), color in zip(boxes, colors, strict=True):
        bitmaps.append(((2 * x - x1 - x2) / (x2 - x1)) ** 2 + ((2 * y - y1 - y2) / (y2 - y1)) ** 2 <= 1.02)
        pixels[bitmaps[-1]] = color
    return pixels.clip(0, 255).astype(np.uint8), bitmaps


def write_spotted_dataset(directory: Path, image_specs, colors=((10, 10, 10),), has_masks=True, noise_sigma=0):
    """Write one image per (image_size, boxes, labels, split) in `image_specs`."""
    directory.mkdir(exist_ok=True)
    samples = []
    for index, (image_size, boxes, labels, split) in enumerate(image_specs):
        pixels, bitmaps = render_plate(
            image_size, boxes, [colors[label % len(colors)] for label in labels], index, noise_sigma
        )
        path = directory / f"{index}.png"
        Image.fromarray(pixels).save(path, compress_level=1)
        defects = Defects.from_arrays(
            boxes, labels, masks=[encode_mask(bitmap) for bitmap in bitmaps] if has_masks else None
        )
        digest = hashlib.sha256(path.read_bytes()).hexdigest()
        samples.append(Sample(path.name, *image_size, defects, digest, str(index), split))
    class_count = 1 + max(label for _, _, labels, _ in image_specs for label in labels)
    return Dataset(directory, tuple(f"kind{label}" for label in range(class_count)), tuple(samples))


def generate_image_specs(image_count, image_size=96, defect_size_range=(12, 24), class_count=1, seed=0, split="train"):
    rng = np.random.default_rng(seed)
    image_specs = []
    for index in range(image_count):
        box_size = rng.integers(*defect_size_range, 2)
        corner = rng.integers(2, image_size - 2 - box_size)
        image_specs.append(((image_size, image_size), [[*corner, *(corner + box_size)]], [index % class_count], split))
    return image_specs


def find_dark_box(pixels, threshold=70):
    rows, columns = np.nonzero(np.atleast_3d(pixels)[..., 0] < threshold)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1] if len(rows) else None


def make_plan(**overrides):
    defaults = {
        "scale": 1,
        "crop_size": 64,
        "stride": 4,
        "depth": 16,
        "batch_size": 4,
        "channels": 1,
        "max_object_size": 40,
    }
    return Plan(**defaults | {"anchors": [(8, 8)] * 9, "class_weights": [1]} | overrides)
