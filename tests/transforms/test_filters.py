import json

import numpy as np
import pytest
from PIL import Image
from scipy import fft, ndimage
from skimage import metrics

from castscan.evaluation.filter_comparison import add_gaussian_noise, compare_filters, compute_ssim
from castscan.params.denoise import DenoiseParams
from castscan.synthetic import generate_casting
from castscan.transforms.denoise import read_selected_filter
from castscan.transforms.filters import FILTERS, apply_filter

RANDOM_PIXELS = np.random.default_rng(0).integers(60, 190, (40, 50), dtype=np.uint8)
INTERIOR_SLICES = np.s_[6:-6, 6:-6]


def apply_sliding_window_dct(pixels):
    accumulator = np.zeros(pixels.shape)
    for top, left in np.ndindex(pixels.shape[0] - 6, pixels.shape[1] - 6):
        spectrum = fft.dctn(pixels[top : top + 7, left : left + 7], norm="ortho")
        spectrum[3:] = spectrum[:, 3:] = 0
        accumulator[top : top + 7, left : left + 7] += fft.idctn(spectrum, norm="ortho")
    return accumulator / 49


@pytest.mark.parametrize(
    ("filter_name", "reference_filter"),
    [
        ("none", lambda pixels: pixels),
        ("median", lambda pixels: ndimage.median_filter(pixels, 7)),
        ("mean", lambda pixels: ndimage.uniform_filter(pixels, 7)),
        ("gaussian", lambda pixels: ndimage.gaussian_filter(pixels, 1.4, radius=3)),
        ("dct", apply_sliding_window_dct),
    ],
)
def test_filter_matches_reference_implementation(filter_name, reference_filter):
    error = apply_filter(RANDOM_PIXELS, filter_name) - reference_filter(RANDOM_PIXELS.astype(float))
    assert np.abs(error)[INTERIOR_SLICES].max() <= 1.5


@pytest.mark.parametrize("channel_shape", [(), (3,)])
def test_bilateral_filter_reduces_noise_and_preserves_edge(channel_shape):
    step_edge = np.full((40, 40, *channel_shape), 50, np.uint8)
    step_edge[:, 20:] = 200
    filtered = apply_filter(add_gaussian_noise(step_edge, 8, np.random.default_rng(0)), "bilateral")
    error = filtered - step_edge.astype(float)
    assert error.std() < 3
    assert np.abs(error[:, 19:21]).mean() < 3


@pytest.mark.parametrize("filter_name", FILTERS)
@pytest.mark.parametrize("shape", [(9, 12), (9, 12, 1), (9, 12, 3), (1, 1)])
def test_uniform_image_is_unchanged(filter_name, shape):
    pixels = np.full(shape, 131, np.uint8)
    assert np.array_equal(apply_filter(pixels, filter_name), pixels)


@pytest.mark.parametrize("is_color", [False, True])
def test_ssim_matches_scikit_image(is_color):
    gray = generate_casting("source", 1, size=128)[0]
    pixels = np.dstack([gray, gray.T, 255 - gray]) if is_color else gray
    noisy_pixels = add_gaussian_noise(pixels, 12, np.random.default_rng(1))
    expected = metrics.structural_similarity(pixels, noisy_pixels, channel_axis=2 if is_color else None)
    assert compute_ssim(pixels, noisy_pixels) == pytest.approx(expected, abs=1e-4)


def run_comparison(directory, images, **denoise_params):
    directory.mkdir()
    for index, pixels in enumerate(images):
        Image.fromarray(pixels).save(directory / f"{index}.png")
    compare_filters(
        [(path, path.name) for path in directory.iterdir()], DenoiseParams(**denoise_params), directory / "output"
    )
    return json.loads((directory / "output/comparison.json").read_text()), directory / "output"


def test_best_filter_depends_on_images_and_explicit_filter_overrides_it(tmp_path):
    gradient = np.tile(np.arange(60, 160, dtype=np.uint8), (80, 1))
    smooth_result, output_directory = run_comparison(tmp_path / "smooth", [gradient], filter="best")
    assert read_selected_filter(output_directory) == smooth_result["best"] == "mean"
    assert smooth_result["filters"]["none"]["psnr_restored"] == pytest.approx(20 * np.log10(255 / 10), abs=0.2)
    assert smooth_result["filters"]["none"]["psnr_input"] is None

    textured_result, output_directory = run_comparison(
        tmp_path / "textured", [RANDOM_PIXELS], filter="median", noise_sigma=2
    )
    assert (textured_result["best"], read_selected_filter(output_directory)) == ("none", "median")
    expected = metrics.peak_signal_noise_ratio(RANDOM_PIXELS, apply_filter(RANDOM_PIXELS, "median"))
    assert textured_result["filters"]["median"]["psnr_input"] == pytest.approx(expected, abs=0.01)


def test_comparison_of_unusual_shapes_is_deterministic_and_draws_each_filter(tmp_path):
    images = [np.dstack([RANDOM_PIXELS] * 3), RANDOM_PIXELS[:4, :3], np.zeros((600, 20), np.uint8)]
    first_result, output_directory = run_comparison(tmp_path / "a", images)
    second_result, _ = run_comparison(tmp_path / "b", images)
    assert first_result == second_result
    assert len({(output_directory / f"{name}.png").read_bytes() for name in (*FILTERS, "filters")}) == 7
    assert set(json.loads((output_directory / "timing.json").read_text())) == set(FILTERS)
