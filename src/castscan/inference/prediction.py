"""A `Prediction` that runs NMS and segmentation only for the detections that are requested.

Doing so for every faint candidate would take several times as long as the forward pass.
"""

import math

import numpy as np

from castscan.images import Image
from castscan.inference.detection.multiscale import MultiScaleInference
from castscan.inference.input_validation.validator import ValidationResult
from castscan.inference.segmentation import measure_defects
from castscan.model_card import ModelCard
from castscan.structures.defects import Defects, MinScore
from castscan.structures.prediction import SCORE_FLOOR, Detection, StoredPrediction, to_detections
from castscan.structures.record import AnomalyRegion, Defect


class LazyPrediction:
    def __init__(
        self,
        image: Image,
        card: ModelCard,
        inference: MultiScaleInference,
        validation: ValidationResult,
        anomaly_region: AnomalyRegion | None,
    ) -> None:
        self.class_names = card.classes
        self.failure_reason, self.quality_factor = validation
        self.anomaly_region = anomaly_region
        self._image, self._segmentation, self._inference = image, card.segmentation, inference
        self._detections: list[Detection] = []  # from the latest NMS, complete from `_complete_from_score` up
        self._complete_from_score = math.inf
        self._defects: dict[Detection, Defect] = {}

    def list_detections(self, min_score: MinScore, min_measured_score: float = math.inf) -> list[Detection]:
        self._detections = to_detections(self._inference.get_detections(min_score), self.class_names)
        self._complete_from_score = max(min_score.tolist()) if isinstance(min_score, np.ndarray) else min_score
        measured = [detection for detection in self._detections if detection.score >= min_measured_score]
        return [
            detection if defect["box_stands_in"] else detection._replace(length=defect["length"])
            for detection, defect in zip(measured, self._measure_detections(measured), strict=True)
        ] + self._detections[len(measured) :]

    def estimate_kth_score(self, k: int) -> float:
        return self._inference.get_kth_score(k)

    def list_defects(self, min_score: float) -> list[Defect]:
        """Return the detections from `min_score` up, with their polygons and sizes."""
        if min_score < self._complete_from_score:
            self.list_detections(max(min_score, SCORE_FLOOR))
        return self._measure_detections([detection for detection in self._detections if detection.score >= min_score])

    def to_stored(self) -> StoredPrediction:
        """Compute everything that any threshold or rule could request."""
        detections = self._inference.get_detections(SCORE_FLOOR)
        defects = self._measure_detections(to_detections(detections, self.class_names))
        lengths = np.array([math.nan if defect["box_stands_in"] else defect["length"] for defect in defects])
        return StoredPrediction(
            self.class_names, detections, lengths, self.failure_reason, self.quality_factor, self.anomaly_region
        )

    def _measure_detections(self, detections: list[Detection]) -> list[Defect]:
        if unmeasured := [detection for detection in detections if detection not in self._defects]:
            class_names, scores, boxes, _ = zip(*unmeasured, strict=True)
            arrays = Defects.from_arrays(boxes, [self.class_names.index(name) for name in class_names], scores)
            defects = measure_defects(self._image, arrays, self.class_names, self._segmentation)
            self._defects.update(zip(unmeasured, defects, strict=True))
        return [self._defects[detection] for detection in detections]
