"""One-to-one matching of an image's detections to its ground truth."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from castscan.dataset.manifest import Dataset
from castscan.structures.defects import Defects, compute_box_ious

IOU_THRESHOLD = 0.5


def match_detections(ground_truth: Defects, detections: Defects, min_iou: float = IOU_THRESHOLD) -> NDArray[np.int64]:
    """Return each detection's index into `ground_truth`, or -1.

    Matching is greedy by descending score, first within a class and then between classes.
    """
    ious = compute_box_ious(detections.boxes, ground_truth.boxes)
    is_same_class = detections.labels[:, None] == ground_truth.labels
    matched_indices = np.full(len(detections), -1)
    is_matched = np.zeros(len(ground_truth), bool)
    order = np.argsort(-detections.scores, kind="stable")
    for is_eligible in (is_same_class, ~is_same_class):
        eligible_ious = np.where(is_eligible & (ious >= min_iou), ious, 0)
        for index in order[eligible_ious[order].any(axis=1) & (matched_indices[order] < 0)]:
            if (unmatched_ious := eligible_ious[index] * ~is_matched).any():
                matched_indices[index] = unmatched_ious.argmax()
                is_matched[matched_indices[index]] = True
    return matched_indices


def compute_confusion_matrix(
    ground_truth: Dataset, detections: Sequence[Defects], score_threshold: float
) -> NDArray[np.int64]:
    """Return ground-truth classes as rows and predicted classes as columns. The last of each is the background."""
    background_index = len(ground_truth.classes)
    counts = np.zeros((background_index + 1, background_index + 1), np.int64)
    for sample, defects in zip(ground_truth.samples, detections, strict=True):
        if sample.has_image_level_label:
            continue
        thresholded = defects[defects.scores >= score_threshold]
        matched_indices = match_detections(sample.defects, thresholded)
        np.add.at(counts, (np.append(sample.defects.labels, background_index)[matched_indices], thresholded.labels), 1)
        np.add.at(
            counts[:, background_index], np.delete(sample.defects.labels, matched_indices[matched_indices >= 0]), 1
        )
    return counts
