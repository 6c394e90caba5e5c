import numpy as np
import pytest
from support.spotted_dataset import find_dark_box, generate_image_specs, make_plan, write_spotted_dataset

from castscan.params.augment import AugmentParams
from castscan.training.crop_sampler import CropSampler
from castscan.training.image_cache import ImageCache
from castscan.training.mining import mine_hard_negatives
from castscan.transforms.augmentation import build_augmentations
from castscan.transforms.preprocessing import PADDING_VALUE

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def make_sampler(dataset, plan, **augment_params):
    augmentations = build_augmentations(
        [sample.digest for sample in dataset.samples], AugmentParams(**augment_params), 0
    )
    return CropSampler(dataset, augmentations, plan, ImageCache(dataset, plan, "none"))


@pytest.mark.parametrize("has_masks", [True, False])
@pytest.mark.parametrize("scale", [1, 0.6])
def test_boxes_align_with_pixels_at_any_rotation_scale_and_level(tmp_path, has_masks, scale):
    dataset = write_spotted_dataset(
        tmp_path / "data", generate_image_specs(8, image_size=257, defect_size_range=(16, 130)), has_masks=has_masks
    )
    sampler = make_sampler(dataset, make_plan(level_count=3, scale=scale), rotation_probability=1, intensity_jitter=0)
    unclipped_crops = [
        crop
        for crop in sampler.sample_batch([0], 200)
        if len(crop.defects) and crop.defects.boxes.min() > 0 and crop.defects.boxes.max() < 64
    ]
    assert len(unclipped_crops) > 100
    for crop in unclipped_crops:
        np.testing.assert_allclose(find_dark_box(crop.pixels, threshold=65), crop.defects.boxes[0], atol=2)


def test_visible_defect_is_never_labeled_background(tmp_path):
    dataset = write_spotted_dataset(tmp_path / "data", generate_image_specs(6, image_size=128))
    sampler = make_sampler(dataset, make_plan(), intensity_jitter=0)
    positive_crops = [crop for crop in sampler.sample_batch([1], 400) if find_dark_box(crop.pixels, threshold=30)]
    assert any(len(crop.ignored_boxes) for crop in positive_crops)
    assert all(len(crop.defects) + len(crop.ignored_boxes) == 1 for crop in positive_crops)


def test_crops_without_augmentation_are_exact_subarrays(tmp_path):
    dataset = write_spotted_dataset(tmp_path / "data", generate_image_specs(1, image_size=72), noise_sigma=20)
    sampler = make_sampler(dataset, make_plan(), augmentation_count=0)
    padded_pixels = np.pad(sampler.image_cache.get_pixels(0, 0)[..., 0], 32, constant_values=PADDING_VALUE)
    subarrays = np.lib.stride_tricks.sliding_window_view(padded_pixels, (64, 64))
    for crop in sampler.sample_batch([0], 20):
        assert (subarrays == crop.pixels[..., 0]).all(axis=(2, 3)).any()


def test_classes_are_sampled_by_weight_not_frequency(tmp_path):
    image_specs = [
        (size, boxes, [int(index == 0)], split)
        for index, (size, boxes, _, split) in enumerate(generate_image_specs(20, 256))
    ]
    sampler = make_sampler(write_spotted_dataset(tmp_path / "data", image_specs), make_plan(class_weights=[1, 1]))
    labels = np.concatenate([crop.defects.labels for crop in sampler.sample_batch([0], 400)])
    assert labels.mean() == pytest.approx(0.5, abs=0.05)


def test_images_spilled_to_disk_match_in_memory_images(tmp_path):
    dataset = write_spotted_dataset(tmp_path / "data", generate_image_specs(5), noise_sigma=20)
    plan = make_plan(level_count=2, channels=3)
    memory_cache = ImageCache(dataset, plan, "none")
    disk_cache = ImageCache(dataset, plan, "none", memory_budget_bytes=40_000)
    assert isinstance(disk_cache.get_pixels(4, 1), np.memmap)
    for image_index, level in np.ndindex(5, 2):
        np.testing.assert_array_equal(
            disk_cache.get_pixels(image_index, level), memory_cache.get_pixels(image_index, level)
        )


def test_mining_returns_only_false_positives(tmp_path):
    dataset = write_spotted_dataset(tmp_path / "data", [((128, 128), [[10, 10, 30, 30]], [0], "train")])

    def predict_boxes(pixels):
        return np.float32([[[10, 10, 30, 30], [90, 80, 100, 95]]]), np.float32([[[0.9], [0.8]]])

    (anchor,) = mine_hard_negatives(predict_boxes, make_sampler(dataset, make_plan()), [0])
    assert [*anchor.vertices.min(axis=0), *anchor.vertices.max(axis=0)] == [90, 80, 100, 95]


def test_hard_negatives_on_normal_parts_are_oversampled(tmp_path):
    image_specs = [((128, 128), [[10, 10, 30, 30]], [0], "train"), ((128, 128), [], [], "train")]

    def predict_boxes(pixels):
        return np.float32([[[90, 80, 100, 95]]]), np.float32([[[0.8]]])

    sampler = make_sampler(write_spotted_dataset(tmp_path / "data", image_specs), make_plan())
    sampler.set_hard_negatives(mine_hard_negatives(predict_boxes, sampler, [0]))
    assert len(sampler.hard_negatives) == 2
    rng = np.random.default_rng(0)
    is_normal = [not len(sampler.annotations[sampler._sample_anchor(rng, 0.99).image_index].boxes) for _ in range(500)]
    assert 0.9 < np.mean(is_normal) < 1
