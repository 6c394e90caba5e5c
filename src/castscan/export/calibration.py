"""Calibration data for the activation ranges of INT8 quantization."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from castscan.dataset.prepared import load_prepared_dataset
from castscan.errors import CastscanError
from castscan.inference.detection.tiling import pad_to_stride
from castscan.model_card import ModelCard
from castscan.paths import PreparedPaths
from castscan.transforms.preprocessing import build_pyramid, preprocess_image, read_image_for_plan

MAX_IMAGE_COUNT = 48
CROP_SIZE = 512


def sample_calibration_crops(image_paths: Sequence[Path], card: ModelCard, seed: int = 0) -> list[NDArray[np.uint8]]:
    """Return one crop per pyramid level from a seeded sample of `image_paths`, preprocessed as for inference."""
    if not image_paths:
        raise CastscanError("INT8 needs calibration images, but there are none. Specify a directory with --photos.")
    rng = np.random.default_rng(seed)
    crops = []
    for index in rng.permutation(len(image_paths))[:MAX_IMAGE_COUNT]:
        image = read_image_for_plan(image_paths[index], card.plan)
        for pixels in map(
            pad_to_stride, build_pyramid(preprocess_image(image, card.plan, card.filter), card.plan.level_count)
        ):
            top, left = (rng.integers(max(0, size - CROP_SIZE) + 1) for size in pixels.shape[:2])
            crops.append(pixels[None, top : top + CROP_SIZE, left : left + CROP_SIZE].copy())
    return crops


def find_training_images(model_directory: Path) -> list[Path]:
    """Search the project that contains `model_directory`, then the one that contains the working directory."""
    card = ModelCard.read(model_directory)
    for root in (*model_directory.resolve().parents, Path.cwd(), *Path.cwd().parents):
        for dataset_name in ("source", "target"):
            prepared = PreparedPaths(dataset_name, root / PreparedPaths(dataset_name).base_directory)
            if prepared.split.is_dir():
                train = load_prepared_dataset(prepared).select_split("train")
                if train.compute_fingerprint() == card.data_fingerprint:
                    return [train.get_path(sample) for sample in train.samples]
    raise CastscanError(
        f"INT8 needs calibration images, but the training images of {model_directory} were not found. "
        "Run `dvc pull` in its project, or specify a directory of similar images with --photos."
    )
