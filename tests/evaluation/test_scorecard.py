from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from castscan.dataset.manifest import Dataset, Sample
from castscan.evaluation.average_precision import compute_map50, run_coco_evaluation
from castscan.evaluation.bootstrap import compute_resampled_maps, resample_groups
from castscan.evaluation.part_metrics import (
    IMAGE_LEVEL_CLASS,
    PartResult,
    compute_part_rates,
    select_representative_indices,
)
from castscan.evaluation.scorecard import compute_paired_difference, score_model
from castscan.params.evaluate import EvaluateParams
from castscan.structures.defects import Defects

BOX_A, BOX_B, BOX_C = [0, 0, 10, 10], [30, 30, 40, 40], [70, 70, 80, 80]


def make_dataset(*samples, classes=("pore", "dent", "crack")):
    return Dataset(Path(), classes, tuple(samples))


def generate_random_case(seed, image_count=30, keep_probability=0.8):
    rng = np.random.default_rng(seed)
    samples, detections = [], []
    for index in range(image_count):
        count = rng.integers(4)
        corners = rng.uniform(0, 160, (count + 5, 2))
        boxes, labels = (
            np.hstack([corners, corners + rng.uniform(10, 40, corners.shape)]),
            rng.integers(3, size=count + 5),
        )
        samples.append(
            Sample(f"{index}.png", 200, 200, Defects.from_arrays(boxes[:count], labels[:count]), group=f"{index // 2}")
        )
        scores = rng.random(count + 5) * np.where(np.arange(count + 5) < count, 1, 0.6)
        predictions = Defects.from_arrays(boxes + rng.normal(0, 1.5, boxes.shape), labels, scores)
        detections.append(predictions[rng.random(count + 5) < keep_probability])
    return make_dataset(*samples), detections


def compute_reference_stats(ground_truth, detections):
    def to_coco_rows(defects_by_image):
        return [
            {"image_id": image_id, "category_id": int(label) + 1, "bbox": [*box[:2], *size], "score": float(score)}
            for image_id, defects in enumerate(defects_by_image, 1)
            for box, size, label, score in zip(
                defects.boxes, defects.box_sizes, defects.labels, defects.scores, strict=True
            )
        ]

    coco = COCO()
    rows = to_coco_rows([sample.defects for sample in ground_truth.samples])
    coco.dataset = {
        "info": {},
        "images": [{"id": index + 1} for index in range(len(detections))],
        "categories": [{"id": label} for label in (1, 2, 3)],
        "annotations": [row | {"id": row_id, "iscrowd": 0, "area": 1} for row_id, row in enumerate(rows, 1)],
    }
    coco.createIndex()
    coco_eval = COCOeval(coco, coco.loadRes(to_coco_rows(detections)), "bbox")
    coco_eval.evaluate()
    coco_eval.accumulate()
    coco_eval.summarize()
    return coco_eval.stats


@pytest.mark.parametrize("seed", range(3))
def test_ap_matches_pycocotools_defaults(seed):
    ground_truth, detections = generate_random_case(seed)
    metrics = score_model(ground_truth, detections, EvaluateParams()).metrics
    expected = compute_reference_stats(ground_truth, detections)
    assert metrics.map50_95.value == pytest.approx(expected[0], abs=1e-4)
    assert metrics.map50.value == pytest.approx(expected[1], abs=1e-4) == compute_map50(ground_truth, detections)
    assert np.mean([entry.ap75 for entry in metrics.class_metrics.values()]) == pytest.approx(expected[2], abs=1e-4)


@pytest.mark.parametrize("image_count", [4, 30])
def test_resampled_map_matches_explicitly_repeated_images(image_count):
    ground_truth, detections = generate_random_case(5, image_count)
    weights = resample_groups(ground_truth, 5)
    maps = compute_resampled_maps(run_coco_evaluation(ground_truth, detections), weights)
    for resample in range(5):
        indices = np.repeat(np.arange(image_count), weights[:, resample].astype(int))
        expected = compute_reference_stats(
            make_dataset(*(ground_truth.samples[i] for i in indices)), [detections[i] for i in indices]
        )
        assert (maps[:, resample].mean(), maps[0, resample]) == pytest.approx(expected[:2], abs=1e-6)


def test_duplicate_images_do_not_narrow_confidence_interval():
    ground_truth, detections = generate_random_case(1)
    duplicates = [
        replace(sample, file=f"{prefix}{sample.file}") for prefix in "abcd" for sample in ground_truth.samples
    ]
    expected = score_model(ground_truth, detections, EvaluateParams()).metrics.map50
    assert expected.low < expected.value < expected.high
    assert score_model(make_dataset(*duplicates), detections * 4, EvaluateParams()).metrics.map50 == expected


def test_paired_difference_separates_small_gain_from_sampling_error():
    ground_truth, detections = generate_random_case(2, 60)
    detections_a = [defects[1:] if index % 4 == 0 else defects for index, defects in enumerate(detections)]
    detections_b = [defects[1:] if index % 4 == 1 else defects for index, defects in enumerate(detections)]
    baseline, degraded_a, degraded_b = (
        score_model(ground_truth, predictions, EvaluateParams())
        for predictions in (detections, detections_a, detections_b)
    )
    assert degraded_a.metrics.map50.high > baseline.metrics.map50.low
    assert compute_paired_difference(baseline, degraded_a).low > 0
    assert not compute_paired_difference(degraded_a, degraded_b).excludes_zero


def test_confusion_matrix_and_rates_match_known_values():
    ground_truth = make_dataset(
        Sample("a", 99, 99, Defects.from_arrays([BOX_A, BOX_B, BOX_C], [0, 1, 1])),
        Sample("normal", 99, 99, Defects.from_arrays()),
    )
    detections = [
        # The pore twice, and as a higher-scoring dent; the first dent as a pore; the second below the score threshold.
        Defects.from_arrays([BOX_A, BOX_A, BOX_A, BOX_B, BOX_C], [0, 0, 1, 0, 1], [0.8, 0.7, 0.9, 0.6, 0.2]),
        Defects.from_arrays([BOX_A], [2], [0.5]),
    ]
    metrics = score_model(ground_truth, detections, EvaluateParams()).metrics
    assert metrics.confusion_matrix == [[1, 0, 0, 0], [1, 0, 0, 1], [0, 0, 0, 0], [1, 1, 1, 0]]
    assert (metrics.precision.value, metrics.recall.value, metrics.class_agnostic_recall.value) == (1 / 5, 1 / 3, 2 / 3)
    assert (metrics.part_rates.detection_rate.value, metrics.part_rates.false_alarms.value) == (1, 1)
    assert metrics.class_metrics["crack"].ap50 is None
    assert not metrics.meets_specification
    lenient_params = EvaluateParams(min_recall=0.3, min_precision=0.2)
    assert score_model(ground_truth, detections, lenient_params).metrics.meets_specification


def test_image_level_label_counts_for_part_rates_but_not_ap():
    image_level_samples = [Sample(name, 99, 99, Defects.from_arrays(), has_image_level_label=True) for name in "bc"]
    ground_truth = make_dataset(Sample("a", 99, 99, Defects.from_arrays([BOX_A], [0])), *image_level_samples)
    detections = [
        Defects.from_arrays([BOX_A], [0], [0.5]),
        Defects.from_arrays([BOX_B], [0], [0.9]),
        Defects.from_arrays(),
    ]
    metrics = score_model(ground_truth, detections, EvaluateParams()).metrics
    assert (metrics.map50.value, metrics.precision.value) == (1, 1)
    assert (metrics.part_rates.escapes.count, metrics.part_rates.escapes.total) == (1, 3)
    assert metrics.part_rates.escapes_by_class[IMAGE_LEVEL_CLASS].value == 0.5
    assert metrics.part_rates.false_alarms.value is None


@pytest.mark.parametrize("samples", [(), (Sample("normal", 99, 99, Defects.from_arrays()),)])
def test_split_without_defects_has_no_map(samples):
    result = score_model(make_dataset(*samples), [Defects.from_arrays([BOX_A], [0])] * len(samples), EvaluateParams())
    assert result.metrics.map50 is None
    assert compute_paired_difference(result, result) is None
    assert not result.metrics.meets_specification


def test_group_representative_is_independent_of_order_and_filenames():
    samples = [
        Sample(f"{i}.png", 9, 9, Defects.from_arrays(), digest=f"{i:064}", group=f"{i // 6}") for i in range(120)
    ]
    renamed_samples = [replace(sample, file=f"x{sample.file}") for sample in samples[::-1]]
    indices = select_representative_indices(make_dataset(*samples))
    assert [index // 6 for index in indices] == list(range(20))
    assert len({index % 6 for index in indices}) > 3
    renamed_indices = select_representative_indices(make_dataset(*renamed_samples))
    assert {renamed_samples[i].digest for i in renamed_indices} == {samples[i].digest for i in indices}


def test_part_with_defect_in_any_image_is_defective():
    samples = [
        Sample(f"{i}.png", 99, 99, Defects.from_arrays([BOX_A], [0])[: int(i % 4 == 0)], group=f"{i // 4}")
        for i in range(40)
    ]
    detections = [sample.defects for sample in samples]
    rates = score_model(make_dataset(*samples), detections, EvaluateParams()).metrics.part_rates
    assert (rates.detection_rate.count, rates.detection_rate.total, rates.false_alarms.total) == (10, 10, 0)


def test_auc_equals_fraction_of_concordant_pairs():
    rng = np.random.default_rng(0)
    positives, negatives = rng.integers(2, 10, 30) / 10, rng.integers(0, 6, 20) / 10
    parts = [
        PartResult(file="", score=score, nonconforming_classes=classes)
        for scores, classes in ((positives, ["a"]), (negatives, []))
        for score in scores
    ]
    expected = np.mean((positives[:, None] > negatives) + (positives[:, None] == negatives) / 2)
    assert compute_part_rates(parts, 0.5, ["a"]).auc == pytest.approx(expected)
