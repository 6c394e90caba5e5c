"""Derive the plan from statistics of the training split. docs/training.md lists the rules."""

import math

import numpy as np
from numpy.typing import NDArray

from castscan.dataset.manifest import Dataset
from castscan.dataset.names import resolve_class_keys
from castscan.errors import CastscanError
from castscan.model_card.plan import Plan
from castscan.params.plan import PlanParams
from castscan.params.section import DetectorName
from castscan.structures.defects import Defects

_TARGET_SMALL_DEFECT_SIZE = 10  # pixels after scaling, for the lower quartile of the smallest class
_TARGET_THIN_DEFECT_WIDTH = 4  # pixels after scaling, for a crack
_MIN_SCALED_IMAGE_SIZE = 160  # large defects are often textures, which further downscaling would erase
_LARGE_DEFECT_SIZE = 42  # if every class's median long side reaches this, the network needs more context
_CROP_SIZE, _LARGE_CROP_SIZE = 128, 160
_STRIDE_16_RECEPTIVE_FIELD = 192  # approximate, for a backbone truncated at stride 16
_MAX_OBJECT_SIZE_RATIO = 0.8  # of the crop size
_FINE_STRIDE_THRESHOLD = 8  # smaller defects need stride 4
_ORIENTATION_THRESHOLD = 0.25  # on the mean of log(width / height)
# Constant across datasets, so that step count is proportional to time. pinpoint does better with fewer, larger batches.
_PIXELS_PER_STEP, _PINPOINT_PIXELS_PER_STEP = 12 * 128 * 128, 24 * 128 * 128
_PUBLISHED_INPUT_SIZE = 416
_CHROMA_THRESHOLD = 12  # gray levels between a pixel's channels; less is JPEG noise


def derive_plan(train_dataset: Dataset, plan_params: PlanParams, detector_name: DetectorName | None = None) -> Plan:
    defects = Defects.concatenate([sample.defects for sample in train_dataset.samples])
    if not len(defects):
        raise CastscanError("The training split has no labeled defect. Label more images, or change the split.")
    class_weights = resolve_class_keys(plan_params.class_weights, train_dataset.classes)
    if unknown_classes := sorted(set(class_weights) - set(train_dataset.classes)):
        raise CastscanError(
            f"plan.class_weights names {unknown_classes}, but the classes are {list(train_dataset.classes)}."
        )
    median_image_size = float(np.median([max(sample.width, sample.height) for sample in train_dataset.samples]))
    sizes_by_class = [defects.box_sizes[defects.labels == label].clip(1) for label in np.unique(defects.labels)]

    if plan_params.use_whole_images:
        crop_size = plan_params.crop_size or (
            _round_up_crop_size(median_image_size * plan_params.scale) if plan_params.scale else _PUBLISHED_INPUT_SIZE
        )
        scale = crop_size / median_image_size
    else:
        scale = plan_params.scale or _select_scale(sizes_by_class, median_image_size)
    has_only_large_defects = (
        min(float(np.median(sizes.max(axis=1))) for sizes in sizes_by_class) * scale >= _LARGE_DEFECT_SIZE
    )
    if not plan_params.use_whole_images:
        crop_size = plan_params.crop_size or (_LARGE_CROP_SIZE if has_only_large_defects else _CROP_SIZE)
    max_object_size = crop_size * _MAX_OBJECT_SIZE_RATIO
    large_defect_size = max(float(np.percentile(sizes.max(axis=1), 70)) for sizes in sizes_by_class) * scale
    # The last level accepts defects that fill a crop, so its limit is `crop_size` instead of `max_object_size`.
    level_count = (
        1
        if plan_params.use_whole_images
        else plan_params.level_count or 1 + max(0, math.ceil(math.log2(large_defect_size / crop_size) - 0.1))
    )
    is_pinpoint = detector_name == "pinpoint"
    # The other detectors learn poorly from defects that span fewer than two cells.
    fine_stride_threshold = plan_params.fine_stride_threshold or (
        _FINE_STRIDE_THRESHOLD if is_pinpoint else 2 * _FINE_STRIDE_THRESHOLD
    )
    defect_counts = np.bincount(defects.labels, minlength=len(train_dataset.classes))
    return Plan(
        scale=scale,
        level_count=level_count,
        max_object_size=max_object_size,
        crop_size=crop_size,
        stride=plan_params.stride
        or (4 if _compute_small_defect_size(sizes_by_class) * scale < fine_stride_threshold else 8),
        depth=plan_params.depth or (32 if crop_size > _STRIDE_16_RECEPTIVE_FIELD else 16),
        batch_size=plan_params.batch_size
        or max(2, round((_PINPOINT_PIXELS_PER_STEP if is_pinpoint else _PIXELS_PER_STEP) / crop_size**2)),
        channels=plan_params.channels or (3 if _has_color(train_dataset) else 1),
        anchors=plan_params.anchors
        or _compute_anchors(defects.box_sizes.clip(1) * scale, max_object_size, level_count),
        class_weights=[
            class_weights.get(class_name, round(math.sqrt(count / defect_counts.max()), 3)) if count else 0
            for class_name, count in zip(train_dataset.classes, defect_counts.tolist(), strict=True)
        ],
        use_whole_images=plan_params.use_whole_images,
        use_rotation=plan_params.use_whole_images or not _has_dominant_orientation(sizes_by_class)
        if plan_params.use_rotation is None
        else plan_params.use_rotation,
        # The components of a segmentation map that was trained on filled boxes merge with each other.
        use_segmentation=is_pinpoint
        and (all(defects.masks) if plan_params.use_segmentation is None else plan_params.use_segmentation),
        pixel_range=train_dataset.pixel_range,
    )


def format_plan(plan: Plan, classes: tuple[str, ...]) -> str:
    """Format `plan` with the keys that override it in params.yaml."""
    weights = ", ".join(f"{name} {weight:g}" for name, weight in zip(classes, plan.class_weights, strict=True))
    return (
        f"Plan: scale {plan.scale:.3g}, levels {plan.level_count}, window {plan.crop_size}, stride {plan.stride}, "
        f"depth {plan.depth}, batch {plan.batch_size}, channels {plan.channels}, turns {plan.use_rotation}, "
        f"regions {plan.use_segmentation}\n"
        f"  class weights: {weights}\n"
        f"  anchors: {' '.join(f'{width:g}x{height:g}' for width, height in plan.anchors)}"
    )


def select_level(long_side: float, max_object_size: float, level_count: int) -> int:
    """Return the finest pyramid level at which `long_side` is at most `max_object_size`, or the last level."""
    return min(level_count - 1, max(0, math.ceil(math.log2(max(long_side, 1) / max_object_size))))


def _compute_small_defect_size(sizes_by_class: list[NDArray[np.float32]]) -> float:
    return min(float(np.percentile(np.sqrt(sizes.prod(axis=1)), 25)) for sizes in sizes_by_class)


def _has_dominant_orientation(sizes_by_class: list[NDArray[np.float32]]) -> bool:
    """Check whether the classes are mostly horizontal or mostly vertical, after subtracting the standard error."""
    log_ratios_by_class = [np.log(sizes[:, 0] / sizes[:, 1]) for sizes in sizes_by_class]
    biases = [abs(ratios.mean()) - ratios.std() / math.sqrt(len(ratios)) for ratios in log_ratios_by_class]
    return bool(np.mean(biases) > _ORIENTATION_THRESHOLD)


def _select_scale(sizes_by_class: list[NDArray[np.float32]], image_size: float) -> float:
    small_defect_size = _compute_small_defect_size(sizes_by_class)
    if small_defect_size < _TARGET_SMALL_DEFECT_SIZE / 2:
        return 2.0
    thin_defect_width = min(float(np.percentile(sizes.min(axis=1), 25)) for sizes in sizes_by_class)
    target_scale = max(_TARGET_SMALL_DEFECT_SIZE / small_defect_size, _TARGET_THIN_DEFECT_WIDTH / thin_defect_width)
    # A JPEG can be decoded directly at a power-of-two scale.
    scale = min(1.0, 2.0 ** round(math.log2(target_scale)))
    return max(scale, min(1.0, _MIN_SCALED_IMAGE_SIZE / image_size))


def _round_up_crop_size(size: float) -> int:
    return 32 * max(2, math.ceil(size / 32))


def _has_color(train_dataset: Dataset) -> bool:
    """Check up to three images per class for a pixel that is not gray."""
    for label in range(len(train_dataset.classes)):
        samples = [sample for sample in train_dataset.samples if label in sample.defects.labels]
        for sample in samples[:: max(1, len(samples) // 3)][:3]:
            pixels = train_dataset.read_image(sample, scale=512 / max(512, sample.width)).pixels
            if pixels.ndim == 3 and np.ptp(pixels, axis=2).max() > _CHROMA_THRESHOLD:
                return True
    return False


def _compute_anchors(
    box_sizes: NDArray[np.float32], max_object_size: float, level_count: int
) -> list[tuple[float, float]]:
    """Return three scales times three aspect ratios, from `box_sizes` at their assigned pyramid levels."""
    level_sizes = np.array(
        [size / 2 ** select_level(float(size.max()), max_object_size, level_count) for size in box_sizes]
    )
    scales, aspect_factors = np.sqrt(level_sizes.prod(axis=1)), np.sqrt(level_sizes[:, 0] / level_sizes[:, 1])
    elongation = max(1.3, float(np.percentile(np.maximum(aspect_factors, 1 / aspect_factors), 75)))
    return [
        (round(scale * aspect_factor, 1), round(scale / aspect_factor, 1))
        for scale in np.percentile(scales, [15, 50, 85]).tolist()
        for aspect_factor in (1 / elongation, 1, elongation)
    ]
