"""Inspect a dataset with the released model, and write masks, overlays and a database."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image as PilImage
from PIL import ImageColor

from castscan.dataset.manifest import Dataset
from castscan.evaluation.segmentation import fit_segmentation, score_segmentation
from castscan.files import write_json
from castscan.inspector import Inspector
from castscan.model_card import ModelCard
from castscan.params.measure import MeasureParams
from castscan.storage.database import Database
from castscan.structures.masks import decode_mask
from castscan.structures.record import Record
from castscan.visualization.overlay import draw_overlay

logger = logging.getLogger(__name__)

SUMMARY_KEYS = ("dice", "box_dice", "diameter_error")


def archive_defects(inspector: Inspector, dataset: Dataset, output_directory: Path) -> None:
    """Write a row and a mask for every image, and an overlay for each image that is rejected or has defects."""
    classes, defect_count = inspector.card.classes, 0
    write_json(output_directory / "masks" / "classes.json", dict(enumerate(classes, 1)))
    with Database(output_directory / "defects.db", is_stage_output=True) as database:
        records = inspector.inspect_all(map(dataset.get_path, dataset.samples))
        for sample, record in zip(dataset.samples, records, strict=True):
            database.add_record(record)
            if record["verdict"] == "error":
                logger.warning("%s was not inspected: %s", sample.file, record["error"])
                continue
            defect_count += len(record["defects"])
            _save_image(
                render_class_mask(record, classes), output_directory / "masks" / f"{sample.file}.png", compress_level=3
            )
            if record["defects"] or record["verdict"] == "reject":
                overlay = draw_overlay(dataset.read_image(sample), record)
                _save_image(overlay, output_directory / "overlays" / f"{sample.file}.jpg", quality=90, subsampling=0)
    logger.info("Segmented %d defects in %d images; wrote %s.", defect_count, len(dataset.samples), output_directory)


def render_class_mask(record: Record, classes: Sequence[str]) -> PilImage.Image:
    """Set each pixel to its defect's 1-based class index, or to 0. In an overlap, the higher score takes precedence."""
    width, height = record["width"], record["height"]
    label_map = np.zeros((height, width), np.min_scalar_type(len(classes)))
    for defect in sorted(record["defects"], key=lambda defect: defect["score"]):
        points = np.clip(defect["outline"], 0, (width, height))
        (x1, y1), (x2, y2) = map(math.floor, points.min(axis=0)), map(math.ceil, points.max(axis=0))
        if x2 > x1 and y2 > y1:
            mask = decode_mask([points.ravel().tolist()], (x1, y1, x2, y2))
            label_map[y1:y2, x1:x2][mask] = classes.index(defect["class"]) + 1
    image = PilImage.fromarray(label_map)
    if image.mode == "L":
        # Without a palette, a viewer renders the small class indices as black.
        colors = (ImageColor.getrgb(f"hsv({index * 137 % 360},75%,100%)") for index in range(len(classes)))
        image.putpalette([0, 0, 0, *(channel for color in colors for channel in color)])
    return image


def score_dataset_segmentations(
    datasets: dict[str, Dataset], release_dataset_name: str, card: ModelCard
) -> dict[str, dict[str, Any]]:
    """Score each test split: `release_dataset_name` with `card`'s methods, others with those selected on their val."""
    scores = {}
    for dataset_name, dataset in datasets.items():
        if dataset_name == release_dataset_name:
            score = score_segmentation(dataset.select_split("test"), card.segmentation, card.plan.scale)
        else:
            segmentation = fit_segmentation(dataset.select_split("val"), MeasureParams(), dataset.select_split("train"))
            score = score_segmentation(dataset.select_split("test"), segmentation)
        if score:
            scores[dataset_name] = score
            logger.info(
                "Segmentation on %s: Dice %.3f (filled box: %.3f).", dataset_name, score["dice"], score["box_dice"]
            )
        else:
            logger.info("Segmentation on %s is not scored: its test split has no masks or polygons.", dataset_name)
    return scores


def summarize_scores(scores: dict[str, dict[str, Any]]) -> dict[str, dict[str, float]]:
    return {dataset_name: {key: score[key] for key in SUMMARY_KEYS} for dataset_name, score in scores.items()}


def _save_image(image: PilImage.Image, path: Path, **options: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
