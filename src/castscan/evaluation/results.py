"""The files that the `evaluate` and `release` stages write to `results/`, for later stages and for users."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from pydantic import Field

from castscan.dataset.manifest import Sample
from castscan.evaluation.bootstrap import Estimate
from castscan.evaluation.confidence_intervals import Rate
from castscan.evaluation.part_metrics import PartRates, PartResult
from castscan.evaluation.scorecard import DetectionMetrics
from castscan.files import write_json
from castscan.params.section import Section
from castscan.paths import RESULTS_DIRECTORY
from castscan.structures.defects import Defects

EVALUATION_DIRECTORY = RESULTS_DIRECTORY / "evaluate"
RELEASE_RESULTS_DIRECTORY = RESULTS_DIRECTORY / "release"
CONTROL_SUFFIX = "-control"  # of the name of a target model trained from the generic initial weights
MIN_SAVED_SCORE = 0.02  # lower-scoring detections count towards AP, but are not worth visualizing


class JsonResult(Section):
    def save(self, path: Path) -> None:
        write_json(path, self.model_dump(mode="json"))

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.model_validate_json(path.read_bytes(), by_name=False)


class ModelResult(Section):
    val: DetectionMetrics
    test: DetectionMetrics
    test_differences: dict[str, Estimate | None] = Field(alias="test_difference")
    """This model's mAP50 minus each other model's, on paired resamples."""
    test_resamples: list[float | None]
    """mAP50 on each resample of the groups, for pairing with other experiments on the same test set."""


class Comparison(JsonResult):
    """The models of one dataset, in `results/evaluate/DATASET.json`."""

    test_fingerprint: str
    models: dict[str, ModelResult]

    def select_best_model(self) -> str:
        """Rank by val mAP50, then by val ROC AUC."""

        def get_sort_key(model_name: str) -> tuple[float, float]:
            val = self.models[model_name].val
            return val.map50.value if val.map50 else 0, val.part_rates.auc or 0

        return max(self.models, key=get_sort_key)

    def get_transfer_gains(self) -> dict[str, Estimate | None]:
        return {
            model_name: result.test_differences[model_name + CONTROL_SUFFIX]
            for model_name, result in self.models.items()
            if model_name + CONTROL_SUFFIX in self.models
        }


class ReleaseResult(JsonResult):
    """The released model's metrics, in `results/release/release.json`."""

    dataset: str
    model: str
    test_fingerprint: str
    test: DetectionMetrics
    val_rates: PartRates
    test_rates: PartRates
    test_parts: list[PartResult]
    passed_images: list[str] = Field(alias="passed_photos")
    validation_failures: Rate = Field(alias="guard_trips")
    """The input validation failures among all test images."""


def save_detections(path: Path, samples: Sequence[Sample], detections: Sequence[Defects]) -> None:
    """Write a JSON object that maps each image file to rows of x1, y1, x2, y2, label and score."""
    rows = {
        sample.file: [
            [*(round(coordinate, 1) for coordinate in box), label, round(score, 5)]
            for box, label, score in zip(
                selected.boxes.tolist(), selected.labels.tolist(), selected.scores.tolist(), strict=True
            )
        ]
        for sample, defects in zip(samples, detections, strict=True)
        for selected in [
            defects[(defects.scores >= MIN_SAVED_SCORE) | (defects.scores == defects.scores.max(initial=0))]
        ]
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(rows))


def read_detections(path: Path) -> dict[str, Defects]:
    return {
        file: Defects.from_arrays([row[:4] for row in rows], [row[4] for row in rows], [row[5] for row in rows])
        for file, rows in json.loads(path.read_bytes()).items()
    }


def get_detections_path(directory: Path, dataset_name: str, model_name: str) -> Path:
    return directory / "detections" / dataset_name / f"{model_name}.json"
