"""Cluster-bootstrap confidence intervals for mAP: groups are resampled with replacement.

The resamples depend only on the images, so the resampled scores of two models are paired.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools.cocoeval import COCOeval
from scipy.sparse import csr_array

from castscan.dataset.manifest import Dataset
from castscan.evaluation.part_metrics import get_group_id
from castscan.params.section import Section

RESAMPLE_COUNT = 1000


class Estimate(Section):
    """A point estimate and its 95% confidence interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.2f} ({self.low:.2f}-{self.high:.2f})"

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0


def build_estimate(value: float, resampled_values: NDArray[np.float64]) -> Estimate:
    low, high = np.nanquantile(resampled_values, [0.025, 0.975])
    return Estimate(value=round(value, 4), low=round(low, 4), high=round(high, 4))


def resample_groups(ground_truth: Dataset, resample_count: int = RESAMPLE_COUNT) -> NDArray[np.float32]:
    """Return each image's multiplicity in each resample, with shape (images, resamples)."""
    group_ids, group_indices = np.unique([get_group_id(sample) for sample in ground_truth.samples], return_inverse=True)
    counts = np.random.default_rng(0).multinomial(
        len(group_ids), np.full(len(group_ids), 1 / len(group_ids)), size=resample_count
    )
    return counts.T[group_indices].astype(np.float32)


def compute_resampled_maps(coco_eval: COCOeval, weights: NDArray[np.float32]) -> NDArray[np.float64]:
    """Return pycocotools' mAP with shape (IoU thresholds, resamples), reusing the matches in `coco_eval`."""
    results_by_class: dict[int, list[dict[str, Any]]] = {}
    for result in filter(None, coco_eval.evalImgs):
        results_by_class.setdefault(result["category_id"], []).append(result)
    ap_sums, class_counts = np.zeros((len(coco_eval.params.iouThrs), weights.shape[1])), np.zeros(weights.shape[1])
    for results in results_by_class.values():
        image_ids = np.array([result["image_id"] for result in results])
        label_counts = np.array([len(result["gtIds"]) for result in results], np.float64) @ weights[image_ids]
        order = np.argsort(-np.concatenate([result["dtScores"] for result in results]), kind="stable")
        detection_image_ids = np.repeat(image_ids, [len(result["dtScores"]) for result in results])[order]
        is_true_positive = np.concatenate([result["dtMatches"] > 0 for result in results], axis=1)[:, order]
        ap_sums += [
            _compute_weighted_ap(row, detection_image_ids, weights, label_counts, coco_eval.params.recThrs)
            for row in is_true_positive
        ]
        class_counts += label_counts > 0
    return ap_sums / np.where(class_counts > 0, class_counts, np.nan)


def _compute_weighted_ap(
    is_true_positive: NDArray[np.bool_],
    image_ids: NDArray[np.int64],
    weights: NDArray[np.float32],
    label_counts: NDArray[np.float64],
    recall_thresholds: NDArray[np.float64],
) -> NDArray[np.float64]:
    # Recall steps only at true positives, so the many false positives are summed per segment between two steps.
    step_count = int(is_true_positive.sum())
    segment_indices: NDArray[np.int64] = np.cumsum(is_true_positive) - is_true_positive
    segment_counts = csr_array(
        (np.ones(len(is_true_positive)), (segment_indices, image_ids)), shape=(step_count + 1, len(weights))
    )
    detection_counts = np.cumsum((segment_counts @ weights)[:step_count], axis=0)
    true_positive_counts = np.cumsum(weights[image_ids[is_true_positive]], axis=0, dtype=np.float64)
    precision = np.maximum.accumulate((true_positive_counts / detection_counts.clip(1))[::-1], axis=0)[::-1]
    recall_indices = np.searchsorted(recall_thresholds, true_positive_counts / label_counts.clip(1), "right")
    return np.asarray((np.diff(recall_indices, axis=0, prepend=0) * precision).sum(axis=0) / len(recall_thresholds))
