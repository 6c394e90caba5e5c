"""Select the errors to show: the worst false negatives, false alarms and suspected missing labels."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from castscan.dataset.manifest import Sample
from castscan.evaluation.part_metrics import IMAGE_LEVEL_CLASS, get_group_id
from castscan.report.data import EvaluatedModel
from castscan.structures.defects import Defects, compute_box_areas, compute_box_intersections

MIN_OVERLAP_FRACTION = 0.25  # of the smaller box's area, for two boxes to refer to the same defect


class ErrorCase(NamedTuple):
    sample: Sample
    detections: Defects
    box: NDArray[np.float32]
    name: str
    score: float
    is_missed: bool = False


def find_missed_defects(model: EvaluatedModel) -> list[ErrorCase]:
    """Return the test defects that escaped or were not detected: those on passed images first, then by score."""
    cases = []
    for sample, detections in _iter_detections(model, "test"):
        if sample.has_image_level_label and sample.file in model.passed_files:
            image_box = np.array([0, 0, sample.width, sample.height], np.float32)
            max_score = float(detections.scores.max(initial=0))
            cases.append(ErrorCase(sample, detections, image_box, IMAGE_LEVEL_CLASS, max_score, is_missed=True))
        scores = _compute_label_scores(sample, detections)
        cases += [
            ErrorCase(sample, detections, box, model.dataset.classes[label], score, is_missed=True)
            for box, label, score in zip(sample.defects.boxes, sample.defects.labels, scores, strict=True)
            if score < model.threshold or sample.file in model.escaped_files
        ]
    return _select_first_per_part(
        sorted(cases, key=lambda case: (case.sample.file not in model.passed_files, case.score))
    )


def find_false_alarms(model: EvaluatedModel) -> list[ErrorCase]:
    """Return the anomaly region, or else the top detection, of each normal test part that was rejected."""
    cases = []
    for sample, detections in _iter_detections(model, "test"):
        if sample.file not in model.normal_files or sample.file in model.passed_files:
            continue
        if region := model.anomaly_regions.get(sample.file):
            anomaly = Defects.from_arrays([region["box"]], [0], [region["score"]])
            cases.append(ErrorCase(sample, anomaly, anomaly.boxes[0], "anomaly", anomaly.scores[0]))
        elif len(detections):
            class_name = model.dataset.classes[detections.labels[0]]
            cases.append(ErrorCase(sample, detections, detections.boxes[0], class_name, detections.scores[0]))
    return sorted(cases, key=lambda case: -case.score)


def find_suspected_missing_labels(model: EvaluatedModel) -> list[ErrorCase]:
    """Return the unlabeled detections that score above the first quartile of the detected labels."""
    pairs = [
        (sample, detections)
        for split in ("val", "test")
        for sample, detections in _iter_detections(model, split)
        if not sample.has_image_level_label
    ]
    label_scores = [score for pair in pairs for score in _compute_label_scores(*pair)]
    detected_scores = [score for score in label_scores if score >= model.metrics.score_threshold]
    min_score = np.quantile(detected_scores, 0.25) if detected_scores else 0.5
    cases = []
    for sample, detections in pairs:
        is_unlabeled = ~_compute_overlap_mask(sample.defects, detections).any(axis=0)
        unlabeled = detections[is_unlabeled & (detections.scores >= min_score)]
        cases += [
            ErrorCase(sample, detections, box, model.dataset.classes[label], score)
            for box, label, score in zip(unlabeled.boxes, unlabeled.labels, unlabeled.scores, strict=True)
        ]
    return _select_first_per_part(sorted(cases, key=lambda case: -case.score))


def _iter_detections(model: EvaluatedModel, split: str) -> Iterator[tuple[Sample, Defects]]:
    return ((sample, model.detections[sample.file]) for sample in model.dataset.samples if sample.split == split)


def _compute_label_scores(sample: Sample, detections: Defects) -> NDArray[np.float32]:
    """Return, for each label of `sample`, the highest score of a detection that overlaps it."""
    return np.asarray((_compute_overlap_mask(sample.defects, detections) * detections.scores).max(axis=1, initial=0))


def _compute_overlap_mask(ground_truth: Defects, detections: Defects) -> NDArray[np.bool_]:
    min_areas = np.minimum(compute_box_areas(ground_truth.boxes)[:, None], compute_box_areas(detections.boxes))
    return compute_box_intersections(ground_truth.boxes, detections.boxes) > MIN_OVERLAP_FRACTION * min_areas


def _select_first_per_part(cases: list[ErrorCase]) -> list[ErrorCase]:
    cases_by_group: dict[str, ErrorCase] = {}
    for case in cases:
        cases_by_group.setdefault(get_group_id(case.sample), case)
    return list(cases_by_group.values())
