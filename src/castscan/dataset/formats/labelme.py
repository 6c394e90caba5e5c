"""LabelMe: one JSON file per image."""

import base64
import math
from collections import defaultdict
from typing import Any

from castscan.dataset.formats.annotations import (
    Annotation,
    ImageAnnotations,
    LabelError,
    build_box_annotation,
    build_ellipse_points,
    build_polygon_annotation,
    build_polyline_annotation,
    check_box_count,
    is_prediction_score,
    parse_image_size,
    parse_points,
)
from castscan.dataset.formats.masks import build_mask_annotation, decode_bitmap
from castscan.params.data import DataParams

_IGNORED_LABELS = ("_background_", "__ignore__")


def is_labelme(document: Any) -> bool:
    return isinstance(document, dict) and "shapes" in document


def read_labelme(document: dict[str, Any], image_annotations: ImageAnnotations, params: DataParams) -> None:
    image_annotations.image_file = str(document.get("imagePath") or "")
    image_annotations.image_size = parse_image_size(document.get("imageWidth"), document.get("imageHeight"))
    check_box_count(len(document["shapes"]))
    # Polygons with the same label and group_id form one defect.
    polygons_by_instance: dict[tuple[str, Any], list[list[float]]] = defaultdict(list)
    for shape in document["shapes"]:
        if shape["label"] in _IGNORED_LABELS:
            continue
        annotation = _parse_shape(shape, image_annotations.image_size)
        image_annotations.is_pseudo_labeled |= is_prediction_score(shape.get("score"))  # X-AnyLabeling's predictions
        if shape.get("group_id") is not None and isinstance(annotation.mask, list):
            polygons_by_instance[annotation.class_name, shape["group_id"]] += annotation.mask
        else:
            image_annotations.annotations.append(annotation)
    image_annotations.annotations += [
        build_polygon_annotation(class_name, polygons) for (class_name, _), polygons in polygons_by_instance.items()
    ]
    image_annotations.apply_image_tags(
        [flag for flag, is_set in (document.get("flags") or {}).items() if is_set], params
    )


def _parse_shape(shape: dict[str, Any], image_size: tuple[int, int] | None) -> Annotation:
    class_name, points = str(shape["label"] or ""), parse_points(shape["points"])
    match shape.get("shape_type") or "polygon":
        case "rectangle":
            return build_box_annotation(class_name, points)
        case "polygon" | "rotation" | "oriented_rectangle" | "quadrilateral" if len(points) >= 3:
            return build_polygon_annotation(class_name, [points])
        case "circle":
            radius = math.dist(points[0], points[1])
            return build_polygon_annotation(
                class_name, [build_ellipse_points(points[0, 0], points[0, 1], radius, radius)]
            )
        case "point" | "points" | "line" | "linestrip" | "polygon":
            return build_polyline_annotation(class_name, points)
        case "mask":
            patch = decode_bitmap(base64.b64decode(shape["mask"]))
            return build_mask_annotation(
                class_name, patch, int(points[:, 0].min()), int(points[:, 1].min()), image_size
            )
        case shape_type:
            raise LabelError(f"the shape type {shape_type!r} is unknown", "Draw it again as a rectangle or a polygon.")
