"""Measure the input validator's failure rate on test images, on corrupted copies, and on other datasets' images.

    python benchmarks/guard.py DATASET...

Each dataset needs predefined splits. Other datasets' images are resized to match, so that size is not a cue.
"""

import sys
import time
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np

from castscan.dataset.loading.reader import read_dataset
from castscan.dataset.manifest import Dataset
from castscan.images import Image, Pixels, convert_array_to_image, read_image
from castscan.inference.input_validation.validator import MAX_FIT_IMAGE_COUNT, InputValidator, fit_input_validator
from castscan.params.data import DataParams

IMAGES_PER_CASE = 50
CORRUPTIONS: dict[str, Callable[[Pixels], Pixels]] = {
    "blur 1.5 px": lambda pixels: cv2.GaussianBlur(pixels, (0, 0), 1.5),
    "blur 3 px": lambda pixels: cv2.GaussianBlur(pixels, (0, 0), 3),
    "gain 0.5": lambda pixels: pixels // 2,
    "gain 0.1": lambda pixels: pixels // 10,
    "gain 4": lambda pixels: cv2.convertScaleAbs(pixels, alpha=4),
    "blank": lambda pixels: np.full_like(pixels, pixels.mean()),
}


def sample_images(dataset: Dataset, max_count: int) -> list[Image]:
    samples = dataset.samples[:: -(-len(dataset.samples) // max_count)]
    return [read_image(dataset.get_path(sample), gray=True) for sample in samples]


def main(directories: list[Path]) -> None:
    datasets = {directory.name: read_dataset(directory, DataParams()) for directory in directories}
    sampled = {name: sample_images(dataset.select_split("test"), IMAGES_PER_CASE) for name, dataset in datasets.items()}
    for name, dataset in datasets.items():
        validator = InputValidator(
            fit_input_validator(sample_images(dataset.select_split("train"), MAX_FIT_IMAGE_COUNT))
        )
        test_images = sample_images(dataset.select_split("test"), len(dataset.samples))
        start_time = time.process_time()
        failure_count = sum(validator.validate_image(image).failure_reason is not None for image in test_images)
        latency_ms = (time.process_time() - start_time) / len(test_images) * 1000
        print(
            f"{name}: {failure_count} of {len(test_images)} test images fail validation (target: under 1%); "
            f"{latency_ms:.2f} ms per image"
        )
        size = sampled[name][0].width, sampled[name][0].height
        cases = {
            case_name: [corrupt(image.pixels) for image in sampled[name]] for case_name, corrupt in CORRUPTIONS.items()
        } | {
            other_name: [cv2.resize(image.pixels, size, interpolation=cv2.INTER_AREA) for image in sampled[other_name]]
            for other_name in datasets
            if other_name != name
        }
        for case_name, arrays in cases.items():
            results = [validator.validate_image(convert_array_to_image(pixels)) for pixels in arrays]
            print(f"  {case_name:<16}{np.mean([result.failure_reason is not None for result in results]):5.0%}")


if __name__ == "__main__":
    main([Path(directory) for directory in sys.argv[1:]] or sys.exit(__doc__))
