"""Part-level metrics: each group of images counts as one part."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import attrgetter

import numpy as np
from pydantic import Field

from castscan.dataset.manifest import Dataset, Sample
from castscan.evaluation.confidence_intervals import Rate
from castscan.params.section import Section
from castscan.structures.record import AnomalyRegion

IMAGE_LEVEL_CLASS = "defective, place unknown"


class PartResult(Section):
    file: str
    score: float
    nonconforming_classes: list[str] = Field(alias="faults")
    """The classes of its ground-truth defects that no rule accepts."""
    reason: str | None = None
    """The input validation failure, for which `score` is 1."""
    anomaly_region: AnomalyRegion | None = Field(default=None, alias="suspicion")
    """As in its inspection record."""


class PartRates(Section):
    escapes: Rate
    false_alarms: Rate
    escapes_by_class: dict[str, Rate]
    auc: float | None
    """The area under the part score's ROC curve."""

    @property
    def detection_rate(self) -> Rate:
        return Rate(count=self.escapes.total - self.escapes.count, total=self.escapes.total)


def select_representative_indices(
    dataset: Dataset, is_defective: Callable[[Sample], bool] = attrgetter("is_defective")
) -> list[int]:
    """Select one image per group by content hash: independent of scores, and identical for every model.

    A part with a defect in any image is defective, so its representative is one of the images that show a defect.
    """
    index_by_group: dict[str, int] = {}
    sort_keys = [(not is_defective(sample), _hash_sample(sample)) for sample in dataset.samples]
    for index in sorted(range(len(sort_keys)), key=sort_keys.__getitem__):
        index_by_group.setdefault(get_group_id(dataset.samples[index]), index)
    return sorted(index_by_group.values())


def select_one_image_per_part(dataset: Dataset) -> Dataset:
    return replace(dataset, samples=tuple(dataset.samples[index] for index in select_representative_indices(dataset)))


def get_group_id(sample: Sample) -> str:
    return sample.group or sample.file


def compute_part_rates(parts: Sequence[PartResult], threshold: float, classes: Sequence[str]) -> PartRates:
    defective_parts = [part for part in parts if part.nonconforming_classes]
    normal_parts = [part for part in parts if not part.nonconforming_classes]

    def compute_escape_rate(subset: list[PartResult]) -> Rate:
        return Rate(count=sum(part.score < threshold for part in subset), total=len(subset))

    class_names = dict.fromkeys([*classes, *(name for part in defective_parts for name in part.nonconforming_classes)])
    return PartRates(
        escapes=compute_escape_rate(defective_parts),
        false_alarms=Rate(count=sum(part.score >= threshold for part in normal_parts), total=len(normal_parts)),
        escapes_by_class={
            name: compute_escape_rate([part for part in defective_parts if name in part.nonconforming_classes])
            for name in class_names
        },
        auc=_compute_auc([part.score for part in defective_parts], [part.score for part in normal_parts]),
    )


def _compute_auc(positive_scores: list[float], negative_scores: list[float]) -> float | None:
    if not positive_scores or not negative_scores:
        return None
    negatives = np.sort(negative_scores)
    ranks = np.searchsorted(negatives, positive_scores, "left") + np.searchsorted(negatives, positive_scores, "right")
    return float(ranks.mean() / 2 / len(negative_scores))


def _hash_sample(sample: Sample) -> bytes:
    return hashlib.sha256((sample.digest or sample.file).encode()).digest()
