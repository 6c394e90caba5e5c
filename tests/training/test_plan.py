from dataclasses import replace

import pytest
from support.spotted_dataset import generate_image_specs, write_spotted_dataset

from castscan.errors import CastscanError
from castscan.params.plan import PlanParams
from castscan.structures.defects import Defects
from castscan.training.plan import derive_plan


def derive_plan_from_sizes(tmp_path, image_size, box_sizes_by_class, **overrides):
    """Share one small image between all samples, because the plan reads pixels only to detect color."""
    dataset = write_spotted_dataset(tmp_path / "data", generate_image_specs(1))
    samples = tuple(
        replace(
            dataset.samples[0],
            width=image_size[0],
            height=image_size[1],
            defects=Defects.from_arrays([[0, 0, *box_size]], [label]),
        )
        for label, box_sizes in enumerate(box_sizes_by_class)
        for box_size in box_sizes
    )
    classes = tuple(f"kind{label}" for label in range(len(box_sizes_by_class)))
    return derive_plan(replace(dataset, classes=classes, samples=samples), PlanParams(**overrides))


def test_pyramid_covers_both_tiny_and_image_sized_defects(tmp_path):
    plan = derive_plan_from_sizes(tmp_path, (1000, 1000), [[(3, 3)] * 50, [(900, 800)] * 5])
    assert 3 * plan.scale >= plan.stride
    assert 900 * plan.scale / 2 ** (plan.level_count - 1) <= plan.crop_size * 1.1


def test_large_images_with_large_defects_are_downscaled(tmp_path):
    plan = derive_plan_from_sizes(tmp_path, (5184, 3456), [[(80, 80)] * 9])
    assert (plan.scale, plan.level_count) == (0.125, 1)


def test_scale_preserves_thin_crack_width(tmp_path):
    plan = derive_plan_from_sizes(tmp_path, (2000, 2000), [[(400, 4)] * 9])
    assert 4 * plan.scale >= 2


def test_pixels_per_step_are_constant_across_datasets(tmp_path):
    small_plan = derive_plan_from_sizes(tmp_path, (512, 512), [[(12, 12)]])
    large_plan = derive_plan_from_sizes(tmp_path, (200, 200), [[(150, 120)]])
    assert small_plan.crop_size < large_plan.crop_size
    assert small_plan.batch_size * small_plan.crop_size**2 == pytest.approx(
        large_plan.batch_size * large_plan.crop_size**2, rel=0.1
    )


def test_rare_classes_are_oversampled_and_absent_classes_have_zero_weight(tmp_path):
    plan = derive_plan_from_sizes(tmp_path, (512, 512), [[(12, 12)] * 100, [(12, 12)] * 4, []])
    common_weight, rare_weight, absent_weight = plan.class_weights
    assert 0.04 < rare_weight / common_weight <= 1
    assert absent_weight == 0


@pytest.mark.parametrize(("colors", "expected_channels"), [([(10, 10, 10)], 1), ([(10, 10, 10), (200, 150, 150)], 3)])
def test_three_channels_are_used_only_for_color_images(tmp_path, colors, expected_channels):
    dataset = write_spotted_dataset(tmp_path / "data", generate_image_specs(4, class_count=2), colors)
    assert derive_plan(dataset, PlanParams()).channels == expected_channels


def test_params_override_derived_values(tmp_path):
    overrides = {
        "scale": 0.3,
        "level_count": 3,
        "crop_size": 96,
        "stride": 8,
        "depth": 32,
        "batch_size": 5,
        "channels": 3,
    }
    plan = derive_plan_from_sizes(tmp_path, (512, 512), [[(12, 12)]], **overrides, class_weights={"kind0": 2})
    assert plan.model_dump(include=set(overrides), by_alias=False) == overrides
    assert plan.class_weights == [2]


def test_weight_for_unknown_class_raises(tmp_path):
    with pytest.raises(CastscanError, match=r"kind7.*kind0"):
        derive_plan_from_sizes(tmp_path, (512, 512), [[(12, 12)]], class_weights={"kind7": 2})


def test_training_split_without_defects_raises(tmp_path):
    with pytest.raises(CastscanError, match="no labeled defect"):
        derive_plan_from_sizes(tmp_path, (512, 512), [[]])


def test_dominant_orientation_disables_rotation(tmp_path):
    assert not derive_plan_from_sizes(tmp_path, (512, 512), [[(10, 40), (12, 60)] * 9]).use_rotation
    assert derive_plan_from_sizes(tmp_path, (512, 512), [[(10, 40), (60, 12)] * 9]).use_rotation


@pytest.mark.parametrize("has_masks", [True, False])
def test_segmentation_requires_masks(tmp_path, has_masks):
    dataset = write_spotted_dataset(tmp_path / "data", generate_image_specs(2), has_masks=has_masks)
    assert derive_plan(dataset, PlanParams(), "pinpoint").use_segmentation == has_masks


@pytest.mark.parametrize(("threshold", "expected_stride"), [(None, 8), (16, 4)])
def test_fine_stride_threshold_is_configurable(tmp_path, threshold, expected_stride):
    dataset = write_spotted_dataset(tmp_path / "data", [((128, 128), [[10, 10, 22, 22]], [0], "train")])
    assert derive_plan(dataset, PlanParams(fine_stride_threshold=threshold), "pinpoint").stride == expected_stride
