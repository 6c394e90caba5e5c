import cv2
import numpy as np
import pytest
from support.plates import IMAGE_SIZE, PLAN, draw_plate, make_plate_inspector

from castscan.images import convert_array_to_image, read_image
from castscan.inference.input_validation.validator import InputValidator, fit_input_validator
from castscan.model_card.input_validator import InputValidatorCard
from castscan.model_card.verdict import VerdictCard
from castscan.synthetic import generate_casting


def generate_casting_pixels(index, size=IMAGE_SIZE):
    return generate_casting("source", index, size=size)[0]


def get_failure_reason(image, card):
    return InputValidator(card).validate_image(image).failure_reason


@pytest.fixture(scope="module")
def castings():
    return [generate_casting_pixels(index) for index in range(170)]


@pytest.fixture(scope="module")
def validator_card(castings):
    card = fit_input_validator(map(convert_array_to_image, castings[:50]), PLAN)
    return InputValidatorCard.model_validate_json(card.model_dump_json())


def test_under_one_percent_of_rotated_normal_images_fail(castings, validator_card):
    images = [convert_array_to_image(np.rot90(pixels, index)) for index, pixels in enumerate(castings[50:])]
    assert np.mean([get_failure_reason(image, validator_card) is not None for image in images]) < 0.01


def test_jpeg_recompression_passes_validation(castings, validator_card):
    for pixels in castings[50:70]:
        image = read_image(cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, 85])[1].tobytes())
        assert get_failure_reason(image, validator_card) is None


def add_noise(pixels, sigma=2):
    return (pixels + np.random.default_rng(0).normal(0, sigma, pixels.shape)).clip(0, 255).astype(np.uint8)


def match_exposure(reference, pixels):
    return (
        ((pixels - pixels.mean()) / pixels.std() * reference.std() * 1.2 + reference.mean())
        .clip(0, 255)
        .astype(np.uint8)
    )


CORRUPTIONS = {
    "black": (np.zeros_like, "too dark"),
    "underexposed": (lambda pixels: pixels // 3, "too dark"),
    "white": (lambda pixels: np.full_like(pixels, 255), "too bright"),
    "overexposed": (lambda pixels: cv2.convertScaleAbs(pixels, alpha=4), "too bright"),
    "blurred": (lambda pixels: cv2.GaussianBlur(pixels, (0, 0), 1.5), "blurred"),
    "defocus with sensor noise": (lambda pixels: add_noise(cv2.GaussianBlur(pixels, (0, 0), 3)), "blurred"),
    "motion blur": (lambda pixels: cv2.blur(pixels, (1, 9)), "blurred"),
    "no part": (lambda pixels: add_noise(np.full_like(pixels, pixels.mean()), 6), "no part in view"),
    "white noise": (lambda pixels: add_noise(np.full_like(pixels, pixels.mean()), 60), "no part in view"),
    "truncated frame": (lambda pixels: np.vstack([pixels[:80], np.full_like(pixels[80:], 90)]), ""),
    "other part type": (lambda pixels: match_exposure(pixels, draw_plate(0)), "another kind of part"),
    "new size": (lambda pixels: pixels[:, :-8], "152×160"),
}


@pytest.mark.parametrize(("corrupt_pixels", "expected_reason"), CORRUPTIONS.values(), ids=CORRUPTIONS)
def test_corrupted_image_fails_with_matching_reason(castings, validator_card, corrupt_pixels, expected_reason):
    for pixels in castings[50:60]:
        assert expected_reason in get_failure_reason(convert_array_to_image(corrupt_pixels(pixels)), validator_card)


def test_size_is_unchecked_when_training_sizes_vary(castings):
    card = fit_input_validator(
        (convert_array_to_image(pixels[: IMAGE_SIZE - index % 3]) for index, pixels in enumerate(castings[:50])), PLAN
    )
    assert get_failure_reason(convert_array_to_image(castings[60][:-5]), card) is None
    for shape in ((1, 1), (3, 500), (20, 20, 3)):
        assert get_failure_reason(convert_array_to_image(np.full(shape, 80, np.uint8)), card)


def test_validator_fitted_on_downscaled_jpegs_handles_full_size_color_arrays(castings):
    full_size = [cv2.resize(pixels, (640, 640), interpolation=cv2.INTER_CUBIC) for pixels in castings[:50]]
    downscaled = [read_image(cv2.imencode(".jpg", pixels)[1].tobytes(), scale=0.25, gray=True) for pixels in full_size]
    card = fit_input_validator(downscaled[:40], PLAN.model_copy(update={"scale": 0.25}))
    for pixels in full_size[40:]:
        assert get_failure_reason(convert_array_to_image(np.dstack([pixels] * 3)), card) is None
        assert get_failure_reason(convert_array_to_image(cv2.GaussianBlur(pixels, (0, 0), 6)), card) == "blurred"


def test_color_model_rejects_grayscale_image(castings):
    color_images = [
        convert_array_to_image((np.dstack([pixels] * 3) * (1, 0.9, 0.6)).astype(np.uint8)) for pixels in castings[:41]
    ]
    gray_image = convert_array_to_image(cv2.cvtColor(color_images[40].pixels, cv2.COLOR_RGB2GRAY))
    card = fit_input_validator(color_images[:40], PLAN.model_copy(update={"channels": 3}))
    assert get_failure_reason(color_images[40], card) is None
    assert "no colour" in get_failure_reason(gray_image, card)
    assert get_failure_reason(gray_image, fit_input_validator(color_images[:40], PLAN)) is None


@pytest.mark.parametrize("image_count", [1, 2, 5])
def test_validator_fits_on_few_images(castings, image_count):
    card = fit_input_validator(map(convert_array_to_image, castings[:image_count]), PLAN)
    assert get_failure_reason(convert_array_to_image(castings[0]), card) is None
    assert get_failure_reason(convert_array_to_image(np.zeros_like(castings[0])), card)


def test_marginal_reject_does_not_escape_under_increasing_defocus():
    def draw_blurred_plate(seed, sigma):
        return cv2.GaussianBlur(draw_plate(seed, [(70, 80, 2, 0.9)] * (seed % 2)), (0, 0), sigma)

    validator_card = fit_input_validator(
        (convert_array_to_image(draw_blurred_plate(seed, 0.3 + seed / 60)) for seed in range(40)), PLAN
    )
    verdict, frames = VerdictCard(threshold=0.61), [draw_blurred_plate(99, sigma) for sigma in np.arange(0.6, 2, 0.1)]

    def collect_verdicts(card):
        return {
            make_plate_inspector(input_validator=card, verdict=verdict).inspect(pixels)["verdict"] for pixels in frames
        }

    assert collect_verdicts(validator_card) == {"reject"}
    assert "pass" in collect_verdicts(validator_card.model_copy(update={"medians": {}})), (
        "expected an escape without quality_factor"
    )
