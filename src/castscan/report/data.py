"""Load the outputs of the earlier stages."""

import csv
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from castscan.dataset.manifest import Dataset
from castscan.dataset.prepared import AUDIT_FILE, load_prepared_dataset
from castscan.evaluation.part_metrics import select_one_image_per_part
from castscan.evaluation.results import (
    EVALUATION_DIRECTORY,
    RELEASE_RESULTS_DIRECTORY,
    Comparison,
    ReleaseResult,
    get_detections_path,
    read_detections,
)
from castscan.evaluation.scorecard import DetectionMetrics, score_detections
from castscan.model_card import ModelCard
from castscan.paths import RELEASE_DIRECTORY, RESULTS_DIRECTORY, TRAINING_LOGS_DIRECTORY, PreparedPaths
from castscan.structures.defects import Defects
from castscan.structures.record import AnomalyRegion


@dataclass(frozen=True)
class DatasetResults:
    """One dataset, with the stages' results for it."""

    dataset: Dataset
    comparison: Comparison
    audit: dict[str, Any]
    filters: dict[str, Any]
    filter_milliseconds: dict[str, float]
    segmentation_scores: dict[str, Any]


@dataclass(frozen=True)
class EvaluatedModel:
    """A model for which the report shows per-class metrics and an error analysis."""

    name: str
    dataset_name: str
    dataset: Dataset
    metrics: DetectionMetrics
    detections: dict[str, Defects]
    threshold: float
    passed_files: set[str]
    """The test images that it passes."""
    normal_files: set[str]
    """One image of each normal test part."""
    is_released: bool
    escaped_files: set[str] = field(default_factory=set)
    """One image of each defective test part that passed: the anomaly model or a rule can override a detection."""
    anomaly_regions: dict[str, AnomalyRegion] = field(default_factory=dict)
    """Each image's `suspicion`, as in its record."""


@dataclass(frozen=True)
class ReportData:
    card: ModelCard
    release: ReleaseResult
    datasets: dict[str, DatasetResults]
    evaluated_models: list[EvaluatedModel]
    """The released model and, if that was trained on the target, the best source model."""
    training_timings: dict[str, dict[str, Any]]
    losses: dict[str, list[float]]
    benchmark: dict[str, Any]

    @property
    def seconds_per_image(self) -> dict[str, float]:
        return dict(self.benchmark.get("seconds_per_photo", {}))


def load_report_data() -> ReportData:
    card, release = ModelCard.read(RELEASE_DIRECTORY), ReleaseResult.read(RELEASE_RESULTS_DIRECTORY / "release.json")
    datasets = {name: _load_dataset_results(name) for name in dict.fromkeys(["source", release.dataset])}
    comparison = datasets["source"].comparison
    models = [_load_released_model(release, card, datasets[release.dataset].dataset)]
    if release.dataset != "source" and comparison.models:
        models.append(_load_best_source_model(datasets["source"]))
    timings = {name: _read_optional_json(TRAINING_LOGS_DIRECTORY / name / "timing.json") for name in comparison.models}
    losses = {
        name: _read_losses(path)
        for name in comparison.models
        if (path := TRAINING_LOGS_DIRECTORY / name / "curve.csv").is_file()
    }
    benchmark = _read_optional_json(RESULTS_DIRECTORY / "device_bench" / "bench.json")
    return ReportData(card, release, datasets, models, timings, losses, benchmark)


def _load_released_model(release: ReleaseResult, card: ModelCard, dataset: Dataset) -> EvaluatedModel:
    return EvaluatedModel(
        name=release.model,
        dataset_name=release.dataset,
        dataset=dataset,
        metrics=release.test,
        detections=read_detections(get_detections_path(RELEASE_RESULTS_DIRECTORY, release.dataset, release.model)),
        threshold=card.verdict.threshold,
        passed_files=set(release.passed_images),
        normal_files={part.file for part in release.test_parts if not part.nonconforming_classes},
        is_released=True,
        escaped_files={part.file for part in release.test_parts if part.nonconforming_classes}
        & set(release.passed_images),
        anomaly_regions={part.file: part.anomaly_region for part in release.test_parts if part.anomaly_region},
    )


def _load_best_source_model(source: DatasetResults) -> EvaluatedModel:
    name, test_dataset = source.comparison.select_best_model(), source.dataset.select_split("test")
    metrics = source.comparison.models[name].test
    detections = read_detections(get_detections_path(EVALUATION_DIRECTORY, "source", name))
    image_results = score_detections(test_dataset, [detections[sample.file] for sample in test_dataset.samples])
    return EvaluatedModel(
        name=name,
        dataset_name="source",
        dataset=source.dataset,
        metrics=metrics,
        detections=detections,
        threshold=metrics.score_threshold,
        passed_files={image.file for image in image_results if image.score < metrics.score_threshold},
        normal_files={
            sample.file for sample in select_one_image_per_part(test_dataset).samples if not sample.is_defective
        },
        is_released=False,
    )


def _load_dataset_results(dataset_name: str) -> DatasetResults:
    paths = PreparedPaths(dataset_name)
    segmentation_scores = _read_optional_json(RESULTS_DIRECTORY / "postprocess" / "outlines.json")
    return DatasetResults(
        dataset=load_prepared_dataset(paths),
        comparison=Comparison.read(EVALUATION_DIRECTORY / f"{dataset_name}.json"),
        audit=_read_optional_json(paths.labels / AUDIT_FILE),
        filters=_read_optional_json(paths.denoise / "comparison.json"),
        filter_milliseconds=_read_optional_json(paths.denoise / "timing.json"),
        segmentation_scores=segmentation_scores.get(dataset_name, {}),
    )


def _read_losses(curve_path: Path) -> list[float]:
    return [float(row["loss"]) for row in csv.DictReader(curve_path.read_text().splitlines()) if row["loss"]]


def _read_optional_json(path: Path) -> dict[str, Any]:
    """Return an empty mapping for the output of a skipped stage."""
    return dict(json.loads(path.read_bytes())) if path.is_file() else {}
