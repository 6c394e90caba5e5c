"""Compare the denoising filters by fidelity to their input, as the study does, and by restoration of added noise.

Restoration selects the filter, because the identity always has the best fidelity.
"""

import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from castscan.files import write_json
from castscan.images import PixelRange, Pixels, read_image
from castscan.params.denoise import DenoiseParams, FilterName
from castscan.transforms.denoise import write_selected_filter
from castscan.transforms.filters import FILTERS, KERNEL_SIZE, apply_filter
from castscan.visualization.filter_grid import draw_filter_grid

logger = logging.getLogger(__name__)

CROP_SIZE = 512  # a larger image is scored on its center crop


def compare_filters(
    images: Sequence[tuple[Path, str]],
    params: DenoiseParams,
    output_directory: Path,
    pixel_range: PixelRange | None = None,
) -> FilterName:
    """Write the metrics, timings, image grids and selected filter, and return that filter.

    `images` holds (path, digest) pairs.
    """
    # Sampling by digest is unbiased, and mostly stable when images are added or renamed.
    paths = [path for path, _ in sorted(images, key=lambda image: image[1])[: params.image_count]]
    rng = np.random.default_rng(0)
    rows: dict[FilterName, list[tuple[float, ...]]] = defaultdict(list)
    for index, path in enumerate(paths):
        pixels = read_image(path, pixel_range=pixel_range).pixels
        reference = _crop_center(pixels)
        noisy = add_gaussian_noise(reference, params.noise_sigma, rng)
        for name in FILTERS:
            filtered, restored = apply_filter(reference, name), apply_filter(noisy, name)
            rows[name].append(
                (
                    cv2.PSNR(reference, filtered),
                    compute_ssim(reference, filtered),
                    cv2.PSNR(reference, restored),
                    compute_ssim(reference, restored),
                )
            )
        if index == 0:
            draw_filter_grid(reference, noisy, output_directory)
            write_json(output_directory / "timing.json", {name: _measure_latency_ms(pixels, name) for name in FILTERS})

    table = {name: _compute_means(rows[name]) for name in FILTERS}
    table["none"]["psnr_input"] = None  # infinite
    best_filter = max(FILTERS, key=lambda name: table[name]["psnr_restored"])
    selected_filter = best_filter if params.filter == "best" else params.filter
    comparison = {
        "chosen": selected_filter,
        "best": best_filter,
        "photos": len(paths),
        "noise_sigma": params.noise_sigma,
        "filters": table,
    }
    write_json(output_directory / "comparison.json", comparison)
    write_selected_filter(output_directory, selected_filter)
    _log_table(table, best_filter, selected_filter)
    return selected_filter


def add_gaussian_noise(pixels: Pixels, sigma: float, rng: Generator) -> Pixels:
    return np.rint(pixels + sigma * rng.standard_normal(pixels.shape, np.float32)).clip(0, 255).astype(np.uint8)


def compute_ssim(first: Pixels, second: Pixels) -> float:
    """Compute the structural similarity with scikit-image's defaults, in a fraction of its run time."""

    def compute_local_mean(values: NDArray[Any]) -> NDArray[Any]:
        border = KERNEL_SIZE // 2 if min(values.shape[:2]) >= KERNEL_SIZE else 0
        return cv2.blur(values, (KERNEL_SIZE, KERNEL_SIZE))[border : -border or None, border : -border or None]

    a, b = first.astype(np.float32), second.astype(np.float32)
    mean_a, mean_b = compute_local_mean(a), compute_local_mean(b)
    product, square_sum = mean_a * mean_b, mean_a * mean_a + mean_b * mean_b
    bessel_factor = KERNEL_SIZE**2 / (KERNEL_SIZE**2 - 1)
    covariance, variance_sum = (
        bessel_factor * (compute_local_mean(a * b) - product),
        bessel_factor * (compute_local_mean(a * a + b * b) - square_sum),
    )
    c1, c2 = (0.01 * 255) ** 2, (0.03 * 255) ** 2
    return float(((2 * product + c1) * (2 * covariance + c2) / ((square_sum + c1) * (variance_sum + c2))).mean())


def _crop_center(pixels: Pixels) -> Pixels:
    top, left = (max(size - CROP_SIZE, 0) // 2 for size in pixels.shape[:2])
    return np.ascontiguousarray(pixels[top : top + CROP_SIZE, left : left + CROP_SIZE])


def _compute_means(rows: list[tuple[float, ...]]) -> dict[str, Any]:
    psnr_input, ssim_input, psnr_restored, ssim_restored = np.array(rows).T
    # No filter changes a constant image, and OpenCV's finite value for an infinite PSNR would dominate the mean.
    return {
        "psnr_input": round(float(psnr_input.clip(max=100).mean()), 2),
        "ssim_input": round(float(ssim_input.mean()), 3),
        "psnr_restored": round(float(psnr_restored.clip(max=100).mean()), 2),
        "ssim_restored": round(float(ssim_restored.mean()), 3),
    }


def _measure_latency_ms(pixels: Pixels, filter_name: FilterName) -> float:
    """Return the minimum over 5 runs, or over those that start within 0.1 s."""
    durations: list[float] = []
    while len(durations) < 5 and sum(durations) < 0.1:
        start_time = time.perf_counter()
        apply_filter(pixels, filter_name)
        durations.append(time.perf_counter() - start_time)
    return round(min(durations) * 1000, 2)


def _log_table(table: dict[FilterName, dict[str, Any]], best_filter: FilterName, selected_filter: FilterName) -> None:
    logger.info("%-10s %18s %18s", "", "input fidelity", "noise removal")
    logger.info("%-10s %10s %7s %10s %7s", "filter", "PSNR dB", "SSIM", "PSNR dB", "SSIM")
    for name, row in table.items():
        logger.info(
            "%-10s %10.2f %7.3f %10.2f %7.3f", name, *(np.inf if value is None else value for value in row.values())
        )
    logger.info("Best filter for noise removal: %s. Selected filter: %s.", best_filter, selected_filter)
