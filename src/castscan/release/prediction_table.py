"""The exported model's stored predictions, from which thresholds and rates are computed without a network."""

from pathlib import Path
from typing import Self

import numpy as np

from castscan.dataset.manifest import Dataset
from castscan.files import write_atomically
from castscan.paths import RESULTS_DIRECTORY
from castscan.structures.defects import Defects
from castscan.structures.prediction import StoredPrediction
from castscan.structures.record import AnomalyRegion

PREDICTION_TABLE_PATH = RESULTS_DIRECTORY / "predict/predictions.npz"


class PredictionTable(dict[str, StoredPrediction]):
    """One prediction per `Sample.file`. Its split, group and labels are the dataset's."""

    def select_predictions(self, dataset: Dataset) -> list[StoredPrediction]:
        return [self[sample.file] for sample in dataset.samples]

    def select_detections(self, dataset: Dataset) -> list[Defects]:
        return [prediction.detections for prediction in self.select_predictions(dataset)]

    def save(self, path: Path) -> None:
        """Write the detections of all images as concatenated columns."""
        predictions = list(self.values())
        detections = Defects.concatenate([prediction.detections for prediction in predictions])
        regions = [prediction.anomaly_region for prediction in predictions]
        with write_atomically(path) as temporary_path:
            np.savez_compressed(
                temporary_path,
                class_names=list(predictions[0].class_names),
                files=list(self),
                failure_reasons=[prediction.failure_reason or "" for prediction in predictions],
                quality_factors=[prediction.quality_factor for prediction in predictions],
                anomaly_regions=[[region["score"], *region["box"]] if region else [np.nan] * 5 for region in regions],
                detection_counts=[len(prediction.detections) for prediction in predictions],
                boxes=detections.boxes,
                labels=detections.labels,
                scores=detections.scores,
                lengths=np.concatenate([prediction.lengths for prediction in predictions]),
            )

    @classmethod
    def read(cls, path: Path) -> Self:
        with np.load(path) as archive:
            columns = dict(archive)
        class_names, offsets = columns["class_names"].tolist(), [0, *columns["detection_counts"].cumsum().tolist()]
        table = cls()
        for index, file in enumerate(columns["files"].tolist()):
            rows = slice(offsets[index], offsets[index + 1])
            anomaly_score, *anomaly_box = columns["anomaly_regions"][index].tolist()
            table[file] = StoredPrediction(
                class_names,
                Defects.from_arrays(columns["boxes"][rows], columns["labels"][rows], columns["scores"][rows]),
                columns["lengths"][rows],
                str(columns["failure_reasons"][index]) or None,
                float(columns["quality_factors"][index]),
                None if np.isnan(anomaly_score) else AnomalyRegion(score=anomaly_score, box=anomaly_box),
            )
        return table
