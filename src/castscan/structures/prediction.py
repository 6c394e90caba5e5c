"""What the networks and the input validator found in one image, before any threshold or rule is applied."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from castscan.structures.defects import Defects, MinScore
from castscan.structures.record import AnomalyRegion

SCORE_FLOOR = 0.001  # no detection scores lower


class Detection(NamedTuple):
    class_name: str
    score: float
    box: tuple[float, ...] = ()
    length: float | None = None  # in pixels; None if it was not measured, or segmentation found no polygon


class Prediction(Protocol):
    """The input of `decide_verdict`. `LazyPrediction` computes it on demand, and `StoredPrediction` from arrays."""

    @property
    def class_names(self) -> Sequence[str]: ...

    @property
    def failure_reason(self) -> str | None:
        """Why the image failed input validation."""

    @property
    def quality_factor(self) -> float:
        """The fraction of their scores that faint defects retain at the image's blur and exposure."""

    @property
    def anomaly_region(self) -> AnomalyRegion | None:
        """None without an anomaly model, and for an image that failed input validation."""

    def list_detections(self, min_score: MinScore, min_measured_score: float = math.inf) -> list[Detection]:
        """Return the detections by descending score. Those from `min_measured_score` up have their length."""

    def estimate_kth_score(self, k: int) -> float:
        """Return a `min_score` that gives about `k` detections. It affects only the cost of a decision."""


@dataclass(frozen=True)
class StoredPrediction:
    class_names: Sequence[str]
    detections: Defects  # all from `SCORE_FLOOR` up
    lengths: NDArray[np.float64] | None = None  # one per detection; NaN where segmentation found no polygon
    failure_reason: str | None = None
    quality_factor: float = 1
    anomaly_region: AnomalyRegion | None = None

    def list_detections(self, min_score: MinScore, min_measured_score: float = math.inf) -> list[Detection]:
        order = np.argsort(-self.detections.scores, kind="stable")
        indices = order[self.detections.is_above(min_score)[order]]
        lengths = [math.nan] * len(indices) if self.lengths is None else self.lengths[indices].tolist()
        return [
            detection._replace(length=length)
            if detection.score >= min_measured_score and not math.isnan(length)
            else detection
            for detection, length in zip(
                to_detections(self.detections[indices], self.class_names), lengths, strict=True
            )
        ]

    def estimate_kth_score(self, k: int) -> float:
        return float(np.sort(self.detections.scores)[-k]) if len(self.detections) >= k else 0


def to_detections(defects: Defects, class_names: Sequence[str]) -> list[Detection]:
    return [
        Detection(class_names[label], score, tuple(box))
        for label, score, box in zip(
            defects.labels.tolist(), defects.scores.tolist(), defects.round_boxes(), strict=True
        )
    ]
