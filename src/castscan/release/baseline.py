"""Each class's baseline score: the model's mean score for it on normal parts."""

import heapq
from collections.abc import Sequence
from dataclasses import replace

from castscan.dataset.manifest import Dataset
from castscan.decision.scoring import TOP_K, aggregate_scores
from castscan.evaluation.part_metrics import select_one_image_per_part
from castscan.structures.defects import Defects

_MAX_PART_COUNT = 60
_MIN_PART_COUNT = 8  # a smaller sample is zero-padded, so that one mislabeled part can't suppress a class


def select_normal_parts(dataset: Dataset) -> Dataset:
    normal_samples = [
        sample
        for sample in select_one_image_per_part(dataset).samples
        if not sample.is_defective and not sample.is_pseudo_labeled
    ]
    return replace(dataset, samples=tuple(normal_samples[:: 1 + len(normal_samples) // _MAX_PART_COUNT]))


def compute_baseline_scores(detections: Sequence[Defects], classes: Sequence[str]) -> dict[str, float]:
    """Return the mean part score from each class alone. `detections` has one entry per normal part."""
    return {
        class_name: sum(
            aggregate_scores(heapq.nlargest(TOP_K, defects.scores[defects.labels == label].tolist()))
            for defects in detections
        )
        / max(len(detections), _MIN_PART_COUNT)
        for label, class_name in enumerate(classes)
    }
