import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy.ndimage import gaussian_filter
from support.spotted_dataset import find_dark_box

from castscan.params.augment import AugmentParams
from castscan.structures.defects import Defects
from castscan.structures.masks import decode_mask, encode_mask
from castscan.transforms.augmentation import (
    Augmentation,
    build_augmentations,
    copy_augmentations,
    read_augmentations,
    sample_augmentations,
    save_augmentations,
)
from castscan.transforms.warping import apply_photometric_augmentation, augment_whole_image

deterministic_settings = settings(max_examples=60, deadline=None, derandomize=True)
GEOMETRIC_PARAMS = AugmentParams(
    augmentation_count=1, rotation_probability=1, intensity_jitter=0, blur_probability=0, noise_probability=0
)


@st.composite
def generate_image_with_boxes(draw, max_box_count):
    width, height = draw(st.integers(40, 160)), draw(st.integers(40, 160))
    boxes = []
    for _ in range(draw(st.integers(1, max_box_count))):
        x, y = draw(st.integers(0, width - 6)), draw(st.integers(0, height - 6))
        boxes.append([x, y, draw(st.integers(x + 6, width)), draw(st.integers(y + 6, height))])
    pixels = np.full((height, width), 140, np.uint8)
    for x1, y1, x2, y2 in boxes:
        pixels[y1:y2, x1:x2] = 0
    return pixels, boxes


@deterministic_settings
@given(generate_image_with_boxes(max_box_count=1), st.integers(0, 10_000))
def test_boxes_and_masks_align_with_pixels(image_with_boxes, seed):
    pixels, boxes = image_with_boxes
    (augmentation,) = sample_augmentations("photo", GEOMETRIC_PARAMS, seed)
    augmented_pixels, defects = augment_whole_image(
        pixels, Defects.from_arrays(boxes, [0], masks=[encode_mask(pixels == 0)]), augmentation
    )
    np.testing.assert_allclose(find_dark_box(augmented_pixels), defects.boxes[0], atol=1)
    bitmap = decode_mask(defects.masks[0], (0, 0, *augmented_pixels.shape))
    np.testing.assert_allclose(find_dark_box(np.where(bitmap, 0, 255)), defects.boxes[0], atol=1)


@deterministic_settings
@given(generate_image_with_boxes(max_box_count=4), st.integers(0, 10_000))
def test_crop_contains_all_defects(image_with_boxes, seed):
    pixels, boxes = image_with_boxes
    (augmentation,) = sample_augmentations("photo", GEOMETRIC_PARAMS, seed)
    _, defects = augment_whole_image(pixels, Defects.from_arrays(boxes, [0] * len(boxes)), augmentation, output_size=64)
    assert defects.boxes.min() >= -1e-3
    assert defects.boxes.max() <= 64 + 1e-3


@pytest.mark.parametrize("rot90_count", range(4))
@pytest.mark.parametrize("horizontal_flip", [0, 1])
def test_flip_and_rot90_match_numpy(rot90_count, horizontal_flip):
    pixels = np.random.default_rng(0).integers(0, 256, (32, 32), np.uint8)
    augmented_pixels, _ = augment_whole_image(
        pixels, Defects.from_arrays(), Augmentation(horizontal_flip=horizontal_flip, rot90_count=rot90_count)
    )
    np.testing.assert_array_equal(
        augmented_pixels, np.rot90(pixels[:, ::-1] if horizontal_flip else pixels, -rot90_count)
    )


def test_hue_shift_is_in_degrees():
    red_pixels = np.full((2, 2, 3), (200, 0, 0), np.uint8)
    shifted_pixels = apply_photometric_augmentation(red_pixels, Augmentation(hue_shift=120))
    hue = Image.fromarray(shifted_pixels).convert("HSV").getpixel((0, 0))[0]
    assert hue == pytest.approx(255 / 3, abs=2)


def test_blur_and_noise_match_requested_sigmas():
    pixels = np.random.default_rng(0).integers(60, 200, (64, 64, 1), np.uint8)
    blurred_pixels = apply_photometric_augmentation(pixels, Augmentation(blur_sigma=1.2))
    np.testing.assert_allclose(blurred_pixels, gaussian_filter(pixels / 1, (1.2, 1.2, 0), mode="mirror"), atol=1.5)
    noisy_pixels = apply_photometric_augmentation(pixels, Augmentation(blur_sigma=1.2, noise_sigma=3))
    assert (noisy_pixels / 1 - blurred_pixels).std() == pytest.approx(3, rel=0.05)


def test_augmentations_depend_only_on_digest_and_seed():
    subset = build_augmentations(["a"], AugmentParams(augmentation_count=5), 0)
    superset = build_augmentations(["b", "a"], AugmentParams(augmentation_count=9), 0)
    np.testing.assert_array_equal(subset["a"], superset["a"][:5])
    assert not np.array_equal(superset["a"], superset["b"])
    assert not np.array_equal(subset["a"], build_augmentations(["a"], AugmentParams(augmentation_count=5), 1)["a"])


@pytest.mark.parametrize("augmentation_count", [0, 3])
def test_copy_includes_only_requested_digests(tmp_path, augmentation_count):
    augmentations = build_augmentations(["aa", "bb"], AugmentParams(augmentation_count=augmentation_count), 0)
    save_augmentations(augmentations, tmp_path / "all")
    copy_augmentations(tmp_path / "all", tmp_path / "train", ["bb"])
    copied_augmentations = read_augmentations(tmp_path / "train")
    assert list(copied_augmentations) == ["bb"]
    np.testing.assert_array_equal(copied_augmentations["bb"], augmentations["bb"])
