"""YOLO: one text file per image, in the ultralytics, Roboflow or Darknet layout. Coordinates are normalized."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import yaml
from numpy.typing import NDArray

from castscan.dataset.formats.annotations import (
    Annotation,
    ImageAnnotations,
    LabelError,
    build_polygon_annotation,
    build_rectangle_points,
    check_box_count,
    parse_number,
    parse_points,
)
from castscan.dataset.manifest import Sample, Split
from castscan.dataset.names import parse_split_name
from castscan.structures.defects import Mask
from castscan.structures.masks import convert_to_polygons

_ROW_PATTERN = re.compile(r"\s*\d+(\.0*)?([\s,;]+[-+.\deE]+){4,}+\s*")
_HEADER_PATTERN = re.compile(r"(#|//).*|.*:|\[.*\]|(class|label)?[ _]?(names?)?|classes|labels", re.IGNORECASE)


@dataclass(frozen=True)
class YoloConfig:
    class_names: dict[int, str]
    split_paths: dict[Split, list[str]]  # the directories or list files of each split
    has_keypoints: bool  # keypoints follow the box in each row


def parse_yolo_config(text: str) -> YoloConfig | None:
    """Parse a `data.yaml`. Return None if `text` is other YAML."""
    if not re.search(r"""\bnames["']?\s*:""", text):
        return None
    if len(text) > 1_000_000:
        raise LabelError("over the limit of 1 MB for a data.yaml")
    try:
        document = yaml.load(text, yaml.BaseLoader)  # loads every scalar as a string, so a class may be named `no`
    except RecursionError as error:
        raise LabelError("nested too deeply for a data.yaml") from error
    except yaml.YAMLError as error:
        raise LabelError(f"not valid YAML ({' '.join(str(error).split())})") from error
    if not isinstance(document, dict) or "names" not in document:
        return None
    raw_names = document["names"]
    names = dict(enumerate(raw_names)) if isinstance(raw_names, list) else raw_names
    if not isinstance(names, dict) or not all(
        str(key).isdecimal() and isinstance(value, str) for key, value in names.items()
    ):
        raise LabelError("`names` must be a list of class names, or a mapping from class numbers to names")
    if "nc" in document and str(document["nc"]) != str(len(names)):
        raise LabelError(
            f"`nc` is {document['nc']}, but `names` has {len(names)}", "List every class, and correct `nc`."
        )
    split_paths = {
        split: [path for path in (paths if isinstance(paths, list) else [paths]) if isinstance(path, str) and path]
        for key, paths in document.items()
        if (split := parse_split_name(key))
    }
    return YoloConfig({int(index): name for index, name in names.items()}, split_paths, "kpt_shape" in document)


def parse_class_names(text: str) -> dict[int, str]:
    """Parse `classes.txt` or `obj.names`, which has one class name per line."""
    lines = text.strip().splitlines()
    if not all(line.strip() for line in lines):
        raise LabelError(
            "a blank line between the names makes the class numbers ambiguous", "Remove it, or put a class name on it."
        )
    if header := next((line for line in lines if _HEADER_PATTERN.fullmatch(line.strip())), None):
        raise LabelError(f"{header!r} may be a header, which makes the class numbers ambiguous", "Remove it.")
    matches = [re.fullmatch(r"\s*(\d+)[\s:,]+(\S.*)", line) for line in lines]
    if all(match and int(match[1]) == index for index, match in enumerate(matches)):
        return {index: match[2] for index, match in enumerate(matches) if match}
    return dict(enumerate(lines))


def has_yolo_rows(text: str) -> bool:
    return bool(_ROW_PATTERN.fullmatch(text.lstrip()[:100_000].partition("\n")[0]))


def read_yolo(
    text: str,
    image_annotations: ImageAnnotations,
    class_names: dict[int, str],
    class_names_file: str,
    has_keypoints: bool = False,
) -> None:
    image_annotations.is_normalized = True
    rows = [
        (line_number, row) for line_number, row in enumerate(text.splitlines(), 1) if row.strip()[:1] not in ("", "#")
    ]
    check_box_count(len(rows))
    for line_number, row in rows:
        cells = [cell.strip(",;") for cell in row.split()]
        cells = cells if len(cells) > 1 else row.strip().split(";" if ";" in row else ",")
        class_index, *values = (parse_number(cell, f"each value on line {line_number}") for cell in cells)
        if class_index not in class_names:
            raise LabelError(
                f"line {line_number} has the class number {cells[0]}, but "
                + (
                    f"{class_names_file} names only {min(class_names)} to {max(class_names)}"
                    if class_names
                    else "no file names the classes"
                ),
                "List the classes in classes.txt or data.yaml, in the order that was used for labeling.",
            )
        class_name = class_names[int(class_index)]
        is_keypoint_row = has_keypoints and len(values) > 5
        if len(values) >= 5 and len(values) % 2 and not is_keypoint_row:
            image_annotations.is_pseudo_labeled, confidence = True, values.pop()
            if not 0 <= confidence <= 1:
                raise LabelError(
                    f"line {line_number} ends in {cells[-1]}, which is not a confidence from 0 to 1; "
                    "it may be an angle or a track id"
                )
        if (
            len(values) == 6
            and not has_keypoints
            and cells[-1].isdecimal()
            and values[-1]
            and not image_annotations.is_pseudo_labeled
        ):
            raise LabelError(f"line {line_number} may be a triangle, or a box with a confidence and a track id")
        if len(values) == 4 or is_keypoint_row:
            x, y, width, height = values[:4]
            image_annotations.annotations.append(
                Annotation(class_name, (x - width / 2, y - height / 2, x + width / 2, y + height / 2))
            )
        elif len(values) >= 6:
            annotation = build_polygon_annotation(class_name, [values])
            is_rectangle = values == build_rectangle_points(*annotation.box).ravel().tolist()
            image_annotations.annotations.append(annotation._replace(mask=None) if is_rectangle else annotation)
        else:
            raise LabelError(f"line {line_number} has {len(cells)} values; a box has 5, and a polygon 7, 9 or more")
        if max(image_annotations.annotations[-1].box) > 2:
            raise LabelError(
                f"line {line_number} is in pixels, or far outside the image", "Use normalized coordinates, from 0 to 1."
            )


def write_yolo(sample: Sample, path: Path) -> None:
    """Write only boxes or only polygons, as ultralytics requires. It uses a polygon's extent as the box."""
    boxes = sample.defects.boxes.astype(float)
    polygons = [_convert_to_single_polygon(mask, box) for mask, box in zip(sample.defects.masks, boxes, strict=True)]
    has_polygons = any(polygon is not None for polygon in polygons)
    rows = []
    for box, label, points in zip(boxes, sample.defects.labels, polygons, strict=True):
        if points is None:
            points = (
                build_rectangle_points(*box) if has_polygons else np.array([(box[:2] + box[2:]) / 2, box[2:] - box[:2]])
            )
        normalized_points = (points / (sample.width, sample.height)).clip(0, 1)
        rows.append(f"{label} {' '.join(f'{value:.8f}' for value in normalized_points.ravel())}\n")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(rows), encoding="ascii")


def _convert_to_single_polygon(mask: Mask | None, box: NDArray[np.float64]) -> NDArray[np.float64] | None:
    rings = [parse_points(polygon) for polygon in convert_to_polygons(mask)]
    if not rings:
        return None
    # Several rings become one polygon, connected by zero-width edges that are traversed in both directions.
    points = np.concatenate([np.vstack([ring, ring[0], rings[0][0]]) for ring in rings]) if rings[1:] else rings[0]
    return points if np.allclose([*points.min(0), *points.max(0)], box, atol=0.01) else None


def write_yolo_config(classes: tuple[str, ...], split_directories: dict[str, str], path: Path) -> None:
    document = split_directories | {"names": dict(enumerate(classes))}
    path.write_text(yaml.safe_dump(document, sort_keys=False, allow_unicode=True), encoding="utf-8")
