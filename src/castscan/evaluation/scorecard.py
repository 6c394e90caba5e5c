"""The detection metrics of one model on one split."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from castscan.dataset.manifest import Dataset
from castscan.evaluation.acceptance import score_parts
from castscan.evaluation.average_precision import (
    IOU_THRESHOLDS,
    compute_nanmean,
    get_precision_curves,
    run_coco_evaluation,
)
from castscan.evaluation.bootstrap import Estimate, build_estimate, compute_resampled_maps, resample_groups
from castscan.evaluation.confidence_intervals import Rate
from castscan.evaluation.matching import compute_confusion_matrix
from castscan.evaluation.part_metrics import PartRates, PartResult, compute_part_rates, select_representative_indices
from castscan.model_card.verdict import VerdictCard
from castscan.params.evaluate import EvaluateParams
from castscan.params.section import Section
from castscan.structures.defects import Defects
from castscan.structures.prediction import StoredPrediction

RECALL_THRESHOLDS = np.linspace(0, 1, 101)


class ClassMetrics(Section):
    """The APs are None, and `precision_curve` is empty, for a class without ground truth in the split."""

    ap50: float | None
    ap75: float | None
    ap90: float | None
    ap50_95: float | None
    precision: Rate
    recall: Rate
    precision_curve: list[float] = Field(alias="curve")
    """Precision at each of `RECALL_THRESHOLDS`, at IoU 0.5."""


class DetectionMetrics(Section):
    """All metrics except the APs are computed at `score_threshold`."""

    score_threshold: float = Field(alias="score")
    map50: Estimate | None
    map50_95: Estimate | None
    precision: Rate
    recall: Rate
    """The fraction of defects detected with the correct class."""
    class_agnostic_recall: Rate = Field(alias="found")
    """The fraction of defects detected with any class."""
    meets_specification: bool
    """In precision and recall. The `device_bench` stage measures latency."""
    class_metrics: dict[str, ClassMetrics] = Field(alias="classes")
    confusion_matrix: list[list[int]] = Field(alias="confusion")
    part_rates: PartRates = Field(alias="parts")
    """From the detector alone, with `score_threshold` as the threshold."""

    @property
    def precision_curve(self) -> list[float]:
        """The mean over the classes."""
        curves = [metrics.precision_curve for metrics in self.class_metrics.values() if metrics.precision_curve]
        return list(np.mean(curves, axis=0).round(4).tolist()) if curves else []


@dataclass(frozen=True)
class ScoredModel:
    metrics: DetectionMetrics
    resampled_map50: NDArray[np.float64]


def score_model(ground_truth: Dataset, detections: Sequence[Defects], params: EvaluateParams) -> ScoredModel:
    coco_eval = run_coco_evaluation(ground_truth, detections)
    curves = get_precision_curves(coco_eval)
    aps = curves.mean(axis=1)
    has_labels = not np.isnan(aps).all()
    resampled_maps = (
        compute_resampled_maps(coco_eval, resample_groups(ground_truth))
        if has_labels
        else np.empty((len(IOU_THRESHOLDS), 0))
    )
    confusion_matrix = compute_confusion_matrix(ground_truth, detections, params.score_threshold)
    true_positive_count = confusion_matrix[:-1, :-1].trace()
    precision = Rate(count=true_positive_count, total=confusion_matrix[:, :-1].sum())
    recall = Rate(count=true_positive_count, total=confusion_matrix[:-1].sum())
    image_results = score_detections(ground_truth, detections)
    parts = [image_results[index] for index in select_representative_indices(ground_truth)]
    metrics = DetectionMetrics(
        score_threshold=params.score_threshold,
        map50=build_estimate(compute_nanmean(aps[0]), resampled_maps[0]) if has_labels else None,
        map50_95=build_estimate(compute_nanmean(aps), resampled_maps.mean(axis=0)) if has_labels else None,
        precision=precision,
        recall=recall,
        class_agnostic_recall=Rate(count=confusion_matrix[:-1, :-1].sum(), total=recall.total),
        meets_specification=is_at_least(precision, params.min_precision) and is_at_least(recall, params.min_recall),
        class_metrics={
            class_name: _compute_class_metrics(curves[..., label], confusion_matrix, label)
            for label, class_name in enumerate(ground_truth.classes)
        },
        confusion_matrix=confusion_matrix.tolist(),
        part_rates=compute_part_rates(parts, params.score_threshold, ground_truth.classes),
    )
    return ScoredModel(metrics, resampled_maps[0])


def score_detections(dataset: Dataset, detections: Sequence[Defects]) -> list[PartResult]:
    """Score each image from the detector alone: without rules, baseline scores or input validation."""
    return score_parts(dataset, [StoredPrediction(dataset.classes, defects) for defects in detections], VerdictCard())


def compute_paired_difference(first: ScoredModel, second: ScoredModel) -> Estimate | None:
    """Estimate the mAP50 of `first` minus that of `second`, on the same resamples of one split."""
    if first.metrics.map50 is None or second.metrics.map50 is None:
        return None
    return build_estimate(
        first.metrics.map50.value - second.metrics.map50.value, first.resampled_map50 - second.resampled_map50
    )


def is_at_least(rate: Rate, min_value: float) -> bool:
    return rate.value is not None and rate.value >= min_value


def _compute_class_metrics(
    curves: NDArray[np.float64], confusion_matrix: NDArray[np.int64], label: int
) -> ClassMetrics:
    has_labels = confusion_matrix[label].sum() > 0

    def compute_ap(iou: float | None) -> float | None:
        return round(curves[np.isclose(IOU_THRESHOLDS, iou) if iou else slice(None)].mean(), 4) if has_labels else None

    return ClassMetrics(
        ap50=compute_ap(0.5),
        ap75=compute_ap(0.75),
        ap90=compute_ap(0.9),
        ap50_95=compute_ap(None),
        precision=Rate(count=confusion_matrix[label, label], total=confusion_matrix[:, label].sum()),
        recall=Rate(count=confusion_matrix[label, label], total=confusion_matrix[label].sum()),
        precision_curve=curves[0].round(4).tolist() if has_labels else [],
    )
