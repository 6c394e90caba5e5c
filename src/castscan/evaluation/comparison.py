"""Evaluate all models of a dataset under one protocol."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from castscan.dataset.manifest import Dataset
from castscan.errors import CastscanError
from castscan.evaluation.results import CONTROL_SUFFIX, Comparison, ModelResult, get_detections_path, save_detections
from castscan.evaluation.scorecard import compute_paired_difference, score_model
from castscan.inspector import Inspector
from castscan.model_card import CARD_FILENAME, ModelCard
from castscan.params.evaluate import EvaluateParams
from castscan.params.section import DETECTORS
from castscan.paths import MODELS_DIRECTORY, TRANSFER_DIRECTORY
from castscan.structures.defects import Defects

logger = logging.getLogger(__name__)


def find_trained_models(dataset_name: str) -> dict[str, Path]:
    """Return the directories of the models trained on `dataset_name`, which is `source` or `target`."""
    if dataset_name == "source":
        directories = [MODELS_DIRECTORY / name for name in DETECTORS]
    else:
        directories = [TRANSFER_DIRECTORY / (name + suffix) for name in DETECTORS for suffix in ("", CONTROL_SUFFIX)]
    return {directory.name: directory for directory in directories if (directory / CARD_FILENAME).is_file()}


def get_label_mapping(card: ModelCard, dataset: Dataset) -> NDArray[np.int64]:
    """Return the index in `dataset.classes` of each of `card.classes`."""
    if not set(card.classes) <= set(dataset.classes):
        raise CastscanError(
            f"The {card.detector} model has the classes {', '.join(card.classes)}, but the "
            f"dataset has {', '.join(dataset.classes)}. Run `dvc repro` to retrain it."
        )
    return np.array([dataset.classes.index(class_name) for class_name in card.classes])


def predict_dataset(inspector: Inspector, dataset: Dataset) -> list[Defects]:
    """Return each sample's detections, with labels that index `dataset.classes`."""
    label_mapping = get_label_mapping(inspector.card, dataset)
    detections = (inspector.detect_defects(dataset.get_path(sample)) for sample in dataset.samples)
    return [replace(defects, labels=label_mapping[defects.labels]) for defects in detections]


def compare_models(
    inspectors: Mapping[str, Inspector],
    dataset: Dataset,
    dataset_name: str,
    params: EvaluateParams,
    output_directory: Path,
) -> Comparison:
    """Score each model on val and test. Save the result and the detections under `output_directory`."""
    val, test = dataset.select_split("val"), dataset.select_split("test")
    val_results, test_results = {}, {}
    for model_name, inspector in inspectors.items():
        logger.info(
            "Scoring %s on %d val and %d test images of the %s dataset",
            model_name,
            *map(len, (val.samples, test.samples)),
            dataset_name,
        )
        val_detections, test_detections = predict_dataset(inspector, val), predict_dataset(inspector, test)
        val_results[model_name] = score_model(val, val_detections, params)
        test_results[model_name] = score_model(test, test_detections, params)
        save_detections(
            get_detections_path(output_directory, dataset_name, model_name),
            val.samples + test.samples,
            val_detections + test_detections,
        )
    comparison = Comparison(
        test_fingerprint=test.compute_fingerprint(),
        models={
            model_name: ModelResult(
                val=val_results[model_name].metrics,
                test=test_result.metrics,
                test_resamples=[None if np.isnan(map50) else round(map50, 4) for map50 in test_result.resampled_map50],
                test_differences={
                    other_name: compute_paired_difference(test_result, test_results[other_name])
                    for other_name in test_results
                    if other_name != model_name
                },
            )
            for model_name, test_result in test_results.items()
        },
    )
    comparison.save(output_directory / f"{dataset_name}.json")
    return comparison
