"""COCO: one JSON file per dataset or per split. The pipeline stages also exchange labels in this format."""

import json
from collections import Counter, defaultdict
from pathlib import Path
from posixpath import basename
from typing import Any

from castscan.dataset.diagnostics import Diagnostics
from castscan.dataset.formats.annotations import (
    Annotation,
    DatasetAnnotations,
    ImageAnnotations,
    LabelError,
    build_polygon_annotation,
    build_rotated_box_annotation,
    capture_label_errors,
    check_box_count,
    is_prediction_score,
    parse_image_size,
    parse_number,
)
from castscan.dataset.manifest import SAMPLE_FIELDS_BY_COCO_KEY, Dataset, Sample
from castscan.dataset.names import find_split_in_name, find_split_in_path, parse_split_name
from castscan.files import write_atomically
from castscan.structures.defects import Mask
from castscan.structures.rle import compute_area, compute_rle_box, validate_rle

_DESCRIPTION = "Written by castscan"


def is_coco(document: Any) -> bool:
    return isinstance(document, dict) and "images" in document and bool({"annotations", "categories"} & set(document))


def read_coco(
    document: dict[str, Any], source: str, dataset_annotations: DatasetAnnotations, diagnostics: Diagnostics
) -> None:
    class_names: dict[str, str] = {}
    for category in document.get("categories") or []:
        class_name = str(category["name"] or "")
        if class_names.setdefault(_normalize_id(category["id"]), class_name) != class_name:
            raise LabelError(f"two categories have the id {category['id']!r}")
    dataset_annotations.classes += class_names.values()
    info = document["info"] if isinstance(document.get("info"), dict) else {}
    dataset_annotations.is_synthetic |= info.get("synthetic") is True
    annotations_by_image_id = defaultdict(list)
    for annotation in document.get("annotations") or []:
        annotations_by_image_id[_normalize_id(annotation["image_id"])].append(annotation)
    id_counts = Counter(_normalize_id(image["id"]) for image in document["images"])
    for missing_id in annotations_by_image_id.keys() - id_counts.keys():
        diagnostics.add_error(
            source,
            f"annotations refer to the image id {missing_id}, which is not in `images`",
            "Export the labels again.",
        )
    split = find_split_in_name(basename(source)) or find_split_in_path(source)
    for image in document["images"]:
        image_annotations = ImageAnnotations(source, str(image.get("file_name") or image["coco_url"]))
        dataset_annotations.images.append(image_annotations)
        with capture_label_errors(image_annotations, diagnostics):
            if id_counts[_normalize_id(image["id"])] > 1:
                raise LabelError(f"another image also has the id {image['id']!r}", "Give each image a unique id.")
            image_annotations.image_size = parse_image_size(image.get("width"), image.get("height"))
            # A file without `annotations` only lists images; it does not label them as normal.
            image_annotations.is_complete = document.get("annotations") is not None
            image_annotations.has_image_level_label = image.get("unlocated") is True
            has_scores = any(
                is_prediction_score(annotation.get("score"))
                for annotation in annotations_by_image_id[_normalize_id(image["id"])]
            )
            # A castscan export keeps its scores after a person has reviewed it and removed `model_made`.
            image_annotations.is_pseudo_labeled = (
                image.get("model_made", has_scores and info.get("description") != _DESCRIPTION) is True
            )
            image_annotations.split = parse_split_name(str(image.get("split"))) or split
            image_annotations.group = str(image.get("group") or "")
            check_box_count(len(annotations_by_image_id[_normalize_id(image["id"])]))
            image_annotations.annotations = [
                _parse_annotation(annotation, class_names)
                for annotation in annotations_by_image_id[_normalize_id(image["id"])]
            ]


def _normalize_id(value: Any) -> str:
    """Map 7, 7.0 and "7" to one key, because export scripts mix them."""
    return str(value).removesuffix(".0")


def _parse_annotation(annotation: dict[str, Any], class_names: dict[str, str]) -> Annotation:
    class_name = class_names.get(_normalize_id(annotation["category_id"]))
    if class_name is None:
        raise LabelError(f"the class number {annotation['category_id']!r} is unknown", "Add it to `categories`.")
    segmentation, mask_annotation = annotation.get("segmentation"), None
    if isinstance(segmentation, dict) and segmentation.get("counts"):
        rle = validate_rle(segmentation)
        mask_annotation = Annotation(class_name, compute_rle_box(rle), rle) if compute_area(rle) else None
    elif isinstance(segmentation, list) and any(segmentation):
        mask_annotation = build_polygon_annotation(
            class_name,
            [polygon for polygon in segmentation if polygon] if isinstance(segmentation[0], list) else [segmentation],
        )
    box = [parse_number(value, "each element of a bbox") for value in annotation.get("bbox") or []]
    if not any(box[2:]) and mask_annotation:
        return mask_annotation
    if len(box) != 4:
        raise LabelError(f"a bbox must have 4 numbers, but has {len(box)}")
    x, y, width, height = box
    attributes = annotation.get("attributes")
    if degrees := parse_number(attributes.get("rotation") or 0, "a rotation") if isinstance(attributes, dict) else 0:
        return mask_annotation or build_rotated_box_annotation(class_name, (x, y, x + width, y + height), degrees)
    return Annotation(class_name, (x, y, x + width, y + height), mask_annotation.mask if mask_annotation else None)


def write_coco(dataset: Dataset, path: Path) -> None:
    """Write `dataset` to `path`. Each `file_name` is `Sample.file`, so it is relative to `dataset.root`."""
    annotations: list[dict[str, Any]] = []
    for image_id, sample in enumerate(dataset.samples, 1):
        defects = sample.defects
        columns = defects.boxes.tolist(), defects.labels.tolist(), defects.scores.tolist(), defects.masks
        for box, label, score, mask in zip(*columns, strict=True):
            ids = {"id": len(annotations) + 1, "image_id": image_id, "category_id": label + 1}
            annotations.append(
                ids | _serialize_geometry(box, mask) | ({} if score == 1 else {"score": round(score, 4)})
            )
    document = {
        "info": {"description": _DESCRIPTION, "synthetic": dataset.is_synthetic},
        "images": [_serialize_image(image_id, sample) for image_id, sample in enumerate(dataset.samples, 1)],
        "annotations": annotations,
        "categories": [{"id": index, "name": name} for index, name in enumerate(dataset.classes, 1)],
    }
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(document, separators=(",", ":")) + "\n", encoding="ascii")


def _serialize_image(image_id: int, sample: Sample) -> dict[str, Any]:
    optional_values = {key: getattr(sample, field) for key, field in SAMPLE_FIELDS_BY_COCO_KEY.items()}
    image = {"id": image_id, "file_name": sample.file, "width": sample.width, "height": sample.height}
    return image | {key: value for key, value in optional_values.items() if value}


def _serialize_geometry(box: list[float], mask: Mask | None) -> dict[str, Any]:
    x1, y1, x2, y2 = (round(value, 3) for value in box)
    geometry = {"bbox": [x1, y1, round(x2 - x1, 3), round(y2 - y1, 3)], "iscrowd": 0}
    if mask:
        return geometry | {"area": round(compute_area(mask), 3), "segmentation": mask}
    return geometry | {"area": round((x2 - x1) * (y2 - y1), 3)}
