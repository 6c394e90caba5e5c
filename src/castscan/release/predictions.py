"""Assemble the uncalibrated model, and run it on every image that a release is calibrated or tested on."""

import shutil
from dataclasses import replace
from pathlib import Path

from castscan.dataset.manifest import SPLITS, Dataset
from castscan.dataset.prepared import read_stage_output
from castscan.evaluation.comparison import get_label_mapping
from castscan.evaluation.segmentation import fit_segmentation
from castscan.files import copy_directory, write_atomically
from castscan.inference.frames import capture_frame
from castscan.inspector import Inspector
from castscan.model_card import ANOMALY_MODEL_FILENAME, ModelCard
from castscan.params.measure import MeasureParams
from castscan.paths import ANOMALY_METADATA_FILENAME, is_skipped
from castscan.release.baseline import select_normal_parts
from castscan.release.prediction_table import PredictionTable


def assemble_model(
    export_directory: Path, anomaly_directory: Path, dataset: Dataset, params: MeasureParams, output_directory: Path
) -> None:
    """Combine the exported detector, the anomaly model and the fitted segmentation. Only the verdict is missing."""
    card = ModelCard.read(export_directory)
    val, train = dataset.select_split("val"), dataset.select_split("train")
    updates: dict[str, object] = {"segmentation": fit_segmentation(val, params, train=train, scale=card.plan.scale)}
    with write_atomically(output_directory) as temporary_directory:
        copy_directory(export_directory, temporary_directory)
        if not is_skipped(anomaly_directory):
            shutil.copyfile(anomaly_directory / ANOMALY_MODEL_FILENAME, temporary_directory / ANOMALY_MODEL_FILENAME)
            metadata = read_stage_output(anomaly_directory / ANOMALY_METADATA_FILENAME)
            updates["anomaly_backbone"] = metadata["backbone"]
        card.model_copy(update=updates).save(temporary_directory)


def build_prediction_table(inspector: Inspector, dataset: Dataset) -> PredictionTable:
    """Predict val, test, and the normal train parts that give the baseline scores. Labels index `dataset.classes`."""
    label_mapping = get_label_mapping(inspector.card, dataset)
    train, val, test = map(dataset.select_split, SPLITS)
    table = PredictionTable()
    # Sequential: OpenVINO recompiles for a recurring shape, so the last bits of a score depend on the order of calls.
    for sample in (*val.samples, *test.samples, *select_normal_parts(train).samples):
        image = inspector.decode_image(capture_frame(dataset.get_path(sample)))
        prediction = inspector.predict_image(image).to_stored()
        detections = replace(prediction.detections, labels=label_mapping[prediction.detections.labels])
        table[sample.file] = replace(prediction, class_names=dataset.classes, detections=detections)
    return table
