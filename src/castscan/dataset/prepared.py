"""Load the outputs of the data stages. They are already validated, so this module imports no label parser."""

import json
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from castscan.dataset.manifest import SAMPLE_FIELDS_BY_COCO_KEY, Dataset, Sample
from castscan.errors import CastscanError
from castscan.images import PixelRange
from castscan.paths import PreparedPaths
from castscan.structures.defects import Defects

IMAGE_DIRECTORY = "photos"
IMAGE_LIST_FILE = "photos.json"
ANNOTATIONS_FILE = "annotations.json"
AUDIT_FILE = "audit.json"
SPLITS_FILE = "splits.json"


def load_prepared_dataset(prepared: PreparedPaths) -> Dataset:
    """Load the samples that are assigned to train, val or test, with their labels and groups."""
    dataset, splits = load_labeled_dataset(prepared), read_stage_output(prepared.split / SPLITS_FILE)["splits"]
    samples = (replace(sample, split=splits[sample.file]) for sample in dataset.samples if sample.file in splits)
    return replace(dataset, samples=tuple(samples))


def load_labeled_dataset(prepared: PreparedPaths) -> Dataset:
    """Load all usable samples as they are before the split stage: `Sample.split` is the predefined split."""
    ingest_output = read_stage_output(prepared.ingest / IMAGE_LIST_FILE)
    digests = {image["file"]: image["digest"] for image in ingest_output["photos"]}
    document = read_stage_output(prepared.labels / ANNOTATIONS_FILE)
    annotations_by_image_id = defaultdict(list)
    for annotation in document["annotations"]:
        annotations_by_image_id[annotation["image_id"]].append(annotation)
    samples = tuple(
        Sample(
            image["file_name"],
            image["width"],
            image["height"],
            _build_defects(annotations_by_image_id[image["id"]]),
            digests[image["file_name"]],
            **{field: image[key] for key, field in SAMPLE_FIELDS_BY_COCO_KEY.items() if key in image},
        )
        for image in document["images"]
    )
    classes = tuple(category["name"] for category in document["categories"])
    pixel_range = parse_pixel_range(ingest_output)
    return Dataset(prepared.ingest / IMAGE_DIRECTORY, classes, samples, document["info"]["synthetic"], pixel_range)


def read_pixel_range(prepared: PreparedPaths) -> PixelRange | None:
    return parse_pixel_range(read_stage_output(prepared.ingest / IMAGE_LIST_FILE))


def parse_pixel_range(ingest_output: dict[str, Any]) -> PixelRange | None:
    limits = ingest_output.get("pixel_range")
    return PixelRange(*limits) if limits else None


def list_ingested_images(prepared: PreparedPaths) -> list[tuple[Path, str]]:
    """Return the path and digest of every image, labeled or not."""
    images = read_stage_output(prepared.ingest / IMAGE_LIST_FILE)["photos"]
    return [(prepared.ingest / IMAGE_DIRECTORY / image["file"], image["digest"]) for image in images]


def read_stage_output(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise CastscanError(f"{path} is missing or damaged. Run `dvc repro`, or `dvc pull`.") from error


def _build_defects(annotations: list[dict[str, Any]]) -> Defects:
    return Defects.from_arrays(
        [(x, y, x + width, y + height) for x, y, width, height in (annotation["bbox"] for annotation in annotations)],
        [annotation["category_id"] - 1 for annotation in annotations],
        masks=[annotation.get("segmentation") for annotation in annotations],
    )
