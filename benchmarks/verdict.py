"""Measure a model's part rates on test, and whether input validation fails before image corruption causes escapes.

    python benchmarks/verdict.py MODEL DATASET

DATASET needs predefined splits. The threshold is calibrated on its val parts, as in the `release` stage.
"""

import sys
from collections.abc import Callable
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

import cv2
import numpy as np

from castscan.dataset.loading.reader import read_dataset
from castscan.evaluation.acceptance import score_parts
from castscan.evaluation.part_metrics import compute_part_rates, select_one_image_per_part
from castscan.images import Pixels
from castscan.inference.frames import capture_frame
from castscan.inference.input_validation.validator import InputValidator
from castscan.loading import load
from castscan.params.data import DataParams
from castscan.params.verdict import VerdictParams
from castscan.release.calibration import calibrate_verdict
from castscan.release.predictions import build_prediction_table


def apply_blur(pixels: Pixels, sigma: float) -> Pixels:
    return cv2.GaussianBlur(pixels, (0, 0), sigma)


def apply_defocus(pixels: Pixels, sigma: float) -> Pixels:
    """Add sensor noise after the blur, as a lens does not blur it. This is harder to detect than plain blur."""
    sensor_noise = np.random.default_rng(0).standard_normal(pixels.shape, np.float32) * 1.5
    return (apply_blur(pixels, sigma) + sensor_noise).round().clip(0, 255).astype(np.uint8)


def apply_gain(pixels: Pixels, gain: float) -> Pixels:
    return cv2.convertScaleAbs(pixels, alpha=gain)


CORRUPTION_LEVELS: dict[Callable[[Pixels, float], Pixels], tuple[float, ...]] = {
    apply_blur: (0.5, 0.75, 1, 1.5, 2, 4),
    apply_defocus: (1, 1.5, 2, 3, 5),
    apply_gain: (0.8, 0.6, 0.4, 0.2, 0.1),
}


def main(model_directory: Path, dataset_directory: Path) -> None:
    dataset, inspector = read_dataset(dataset_directory, DataParams()), load(model_directory)
    # With digests, each group is represented by the same image as in the pipeline.
    hashed_samples = (
        replace(sample, digest=sha256(dataset.get_path(sample).read_bytes()).hexdigest()) for sample in dataset.samples
    )
    dataset = replace(dataset, samples=tuple(hashed_samples))
    table = build_prediction_table(inspector, dataset)
    verdict, _ = calibrate_verdict(table, dataset, {}, VerdictParams().max_escape_rate)
    inspector = inspector.replace_card(verdict=verdict)
    test_parts = select_one_image_per_part(dataset.select_split("test"))
    parts = score_parts(test_parts, table.select_predictions(test_parts), verdict)
    rates = compute_part_rates(parts, verdict.threshold, dataset.classes)
    print(f"Threshold {verdict.threshold:.3f}. {verdict.statement}")
    print(f"Escapes: {rates.escapes} (target: 5%)\nFalse alarms: {rates.false_alarms} (target: 15%)")
    print(f"ROC AUC: {'not known' if rates.auc is None else round(rates.auc, 3)} (target with thorough: 0.97)")
    true_positives = [
        inspector.decode_image(capture_frame(dataset_directory / part.file))
        for part in parts
        if part.nonconforming_classes and part.score >= verdict.threshold
    ]
    print(f"Of the {len(true_positives)} correctly rejected parts (target: no escapes):")
    validator = InputValidator(inspector.card.input_validator)
    for corrupt, levels in CORRUPTION_LEVELS.items():
        for level in levels:
            corrupted_images = [replace(image, pixels=corrupt(image.pixels, level)) for image in true_positives]
            valid_images = [image for image in corrupted_images if not validator.validate_image(image).failure_reason]
            escape_count = sum(inspector.inspect(image, 1)["verdict"] == "pass" for image in valid_images)
            print(
                f"  {corrupt.__name__.removeprefix('apply_'):<10}{level:<5}"
                f"{len(corrupted_images) - len(valid_images):>4} fail validation{escape_count:>4} escape"
            )


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:])) if len(sys.argv) == 3 else sys.exit(__doc__)
