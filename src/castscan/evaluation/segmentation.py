"""Score segmentation against ground-truth masks, and select each class's segmentation method."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from castscan.dataset.manifest import Dataset, Sample
from castscan.dataset.names import resolve_class_keys
from castscan.errors import CastscanError
from castscan.evaluation.part_metrics import get_group_id
from castscan.evaluation.segmentation_fitting import TrainingSample, build_training_sample, fit_weights
from castscan.images import Image
from castscan.inference.segmentation import SegmentationRequest, clip_box, segment_boxes
from castscan.inference.segmentation.polygons import (
    Box,
    convert_box_to_polygon,
    find_contours,
    measure_box,
    measure_polygon,
)
from castscan.model_card.segmentation import SegmentationCard
from castscan.params.measure import SEGMENTATION_METHODS, MeasureParams, SegmentationMethod
from castscan.structures.masks import decode_mask

MAX_DEFECT_COUNT = 400  # per class, for fitting or selection; more do not change the result
DICE_MARGIN = 0.1  # the sampling error, on one part, of the Dice difference between two methods


@dataclass(frozen=True)
class _Instance:
    class_name: str
    image: Image
    box: Box
    region: tuple[int, int, int, int]  # contains any polygon that a method can predict for `box`
    mask: NDArray[np.bool_]  # the ground truth within `region`


def measure_ground_truth(sample: Sample) -> list[dict[str, Any]]:
    """Measure each label in pixels, like a detection. A label without a mask falls back to its box."""
    records = []
    for (x1, y1, x2, y2), encoded_mask in zip(sample.defects.boxes.tolist(), sample.defects.masks, strict=True):
        box = (x1, y1, x2, y2)
        if encoded_mask and (mask := decode_mask(encoded_mask, _expand_box(box, sample, 2))).any():
            sizes = measure_polygon(np.concatenate(find_contours(mask)), area=float(np.count_nonzero(mask)))
            records.append({**sizes, "box_stands_in": False})
        else:
            records.append({**measure_box(box), "box_stands_in": True})
    return records


def fit_segmentation(
    val: Dataset, params: MeasureParams, train: Dataset | None = None, scale: float = 1
) -> SegmentationCard:
    """Fit the learned method on `train`, select each class's best method on `val`, then refit on both.

    A class with masks in only one split is fitted and scored on that split. `scale` is the model's `plan.scale`.
    """
    requested_methods = resolve_class_keys(params.segmentation_methods, val.classes)
    if unknown_classes := sorted(set(requested_methods) - set(val.classes)):
        raise CastscanError(f"measure.routines names {unknown_classes}, but the classes are {list(val.classes)}.")
    train_samples, val_samples = (
        _build_training_samples(train, scale) if train else {},
        _build_training_samples(val, scale),
    )
    weights = fit_weights(val_samples | train_samples)
    for class_name, method in requested_methods.items():
        if method == "learned" and class_name not in weights:
            raise CastscanError(
                f"measure.routines.{class_name} is `learned`, but {class_name} has no masks or polygons to train on. "
                "Annotate some, or set another segmentation method."
            )

    auto_classes = set(weights) - set(requested_methods)
    class_scores = _score_methods(val, auto_classes, weights, scale, MAX_DEFECT_COUNT)
    class_scores |= _score_methods(train or val, auto_classes - set(class_scores), weights, scale, MAX_DEFECT_COUNT)
    best_methods = {
        class_name: _select_best_method(scores, _count_parts(val, class_name))
        for class_name, scores in class_scores.items()
    }
    methods = best_methods | requested_methods
    fitted_classes = [class_name for class_name in val.classes if class_name in weights]
    return SegmentationCard(
        mm_per_pixel=params.mm_per_pixel,
        methods={class_name: methods[class_name] for class_name in val.classes if class_name in methods},
        weights=fit_weights(
            {
                class_name: train_samples.get(class_name, []) + val_samples.get(class_name, [])
                for class_name in fitted_classes
            }
        ),
    )


def score_segmentation(dataset: Dataset, card: SegmentationCard, scale: float = 1) -> dict[str, Any] | None:
    """Segment the ground-truth boxes, and return the mean Dice and the median relative diameter error.

    Return None if no label has a mask.
    """
    class_scores = _score_methods(dataset, set(dataset.classes), card.weights, scale, None)
    if not class_scores:
        return None
    class_summaries = {
        class_name: {
            "routine": card.get_method(class_name),
            **_summarize_scores(class_scores[class_name][card.get_method(class_name)], class_scores[class_name]["box"]),
            "dice_by_routine": {
                method: _round_metric(rows[:, 0].mean()) for method, rows in class_scores[class_name].items()
            },
        }
        for class_name in dataset.classes
        if class_name in class_scores
    }
    method_scores = np.concatenate([scores[card.get_method(class_name)] for class_name, scores in class_scores.items()])
    return {
        **_summarize_scores(method_scores, np.concatenate([scores["box"] for scores in class_scores.values()])),
        "classes": class_summaries,
    }


def _select_best_method(scores: dict[str, NDArray[np.float64]], part_count: int) -> SegmentationMethod:
    """Favor the learned method by a margin: at a small `part_count`, a published method can rank first by chance."""
    dice = {method: scores[method][:, 0].mean() for method in SEGMENTATION_METHODS}
    dice["learned"] += DICE_MARGIN / math.sqrt(max(part_count, 1))
    return max(SEGMENTATION_METHODS, key=lambda method: dice[method])


def _count_parts(dataset: Dataset, class_name: str) -> int:
    label = dataset.classes.index(class_name)
    return len({get_group_id(sample) for sample in dataset.samples if label in sample.defects.labels})


def _summarize_scores(method_scores: NDArray[np.float64], box_scores: NDArray[np.float64]) -> dict[str, float]:
    return {
        "defects": len(method_scores),
        "dice": _round_metric(method_scores[:, 0].mean()),
        "box_dice": _round_metric(box_scores[:, 0].mean()),
        "diameter_error": _round_metric(np.median(method_scores[:, 1])),
    }


def _round_metric(value: Any) -> float:
    return round(float(value), 4)


def _build_training_samples(dataset: Dataset, scale: float) -> dict[str, list[TrainingSample]]:
    samples_by_class: dict[str, list[TrainingSample]] = defaultdict(list)
    for instance in _iter_instances(dataset, set(dataset.classes), scale, MAX_DEFECT_COUNT):
        samples = samples_by_class[instance.class_name]
        samples.append(
            build_training_sample(instance.image, instance.box, instance.mask, instance.region[:2], seed=len(samples))
        )
    return samples_by_class


def _score_methods(
    dataset: Dataset, class_names: set[str], weights: dict[str, list[float]], scale: float, max_per_class: int | None
) -> dict[str, dict[str, NDArray[np.float64]]]:
    """Return one (Dice, diameter error) row per defect, keyed by class and method."""
    rows: dict[str, dict[str, list[tuple[float, float]]]] = defaultdict(lambda: defaultdict(list))
    for instance in _iter_instances(dataset, class_names, scale, max_per_class):
        rows[instance.class_name]["box"].append(_score_instance(instance, None, []))
        for method in SEGMENTATION_METHODS:
            if method != "learned" or instance.class_name in weights:
                rows[instance.class_name][method].append(
                    _score_instance(instance, method, weights.get(instance.class_name, []))
                )
    return {
        class_name: {method: np.array(scores) for method, scores in rows_by_method.items()}
        for class_name, rows_by_method in rows.items()
    }


def _score_instance(
    instance: _Instance, method: SegmentationMethod | None, weights: list[float]
) -> tuple[float, float]:
    prediction = (
        segment_boxes(instance.image, [SegmentationRequest(instance.box, method, weights)])[0] if method else None
    )
    polygon = convert_box_to_polygon(instance.box) if prediction is None else prediction
    mask = decode_mask([polygon.ravel().tolist()], instance.region)
    true_area = np.count_nonzero(instance.mask)
    dice = 2 * np.count_nonzero(mask & instance.mask) / (np.count_nonzero(mask) + true_area)
    return float(dice), abs(math.sqrt(measure_polygon(polygon)["area"] / true_area) - 1)


def _iter_instances(
    dataset: Dataset, class_names: set[str], scale: float, max_per_class: int | None
) -> Iterator[_Instance]:
    """Yield the labels that have masks, except pseudo-labels, with one image in memory at a time."""
    counts: Counter[str] = Counter()
    # In digest order, the first `max_per_class` are an unbiased sample.
    for sample in sorted(dataset.samples, key=lambda sample: (sample.digest, sample.file)):
        image, defects = None, sample.defects
        for (x1, y1, x2, y2), label, encoded_mask in zip(
            defects.boxes.tolist(), defects.labels, defects.masks, strict=True
        ):
            class_name = dataset.classes[label]
            if (
                not encoded_mask
                or sample.is_pseudo_labeled
                or class_name not in class_names
                or counts[class_name] == max_per_class
            ):
                continue
            image = image or dataset.read_image(sample, scale=scale, gray=True)
            if not (box := clip_box(image, (x1, y1, x2, y2))):
                continue
            region = _expand_box(box, sample, 0.8 * max(x2 - x1, y2 - y1) + 2)
            if (mask := decode_mask(encoded_mask, region)).any():
                counts[class_name] += 1
                yield _Instance(class_name, image, box, region, mask)


def _expand_box(box: Box, sample: Sample, margin: float) -> tuple[int, int, int, int]:
    return (
        max(math.floor(box[0] - margin), 0),
        max(math.floor(box[1] - margin), 0),
        min(math.ceil(box[2] + margin), sample.width),
        min(math.ceil(box[3] + margin), sample.height),
    )
