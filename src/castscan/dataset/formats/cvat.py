"""CVAT for images: one XML file per task or project."""

import re
from xml.etree.ElementTree import Element

import numpy as np

from castscan.dataset.diagnostics import Diagnostics
from castscan.dataset.formats.annotations import (
    Annotation,
    DatasetAnnotations,
    ImageAnnotations,
    LabelError,
    build_ellipse_points,
    build_polygon_annotation,
    build_polyline_annotation,
    build_rotated_box_annotation,
    capture_label_errors,
    check_box_count,
    parse_image_size,
    parse_number,
    rotate_points,
)
from castscan.dataset.formats.masks import build_mask_annotation
from castscan.dataset.names import parse_split_name
from castscan.params.data import DataParams
from castscan.structures.rle import validate_rle


def read_cvat(
    document: Element,
    source: str,
    dataset_annotations: DatasetAnnotations,
    params: DataParams,
    diagnostics: Diagnostics,
) -> None:
    if document.find("track") is not None:
        raise LabelError("contains video tracks", "Export the task as `CVAT for images`.")
    dataset_annotations.classes += [name.text or "" for name in document.iterfind("meta/*/labels/label/name")]
    for image in document.iterfind("image"):
        image_annotations = ImageAnnotations(
            source, image.get("name", ""), split=parse_split_name(image.get("subset", ""))
        )
        dataset_annotations.images.append(image_annotations)
        with capture_label_errors(image_annotations, diagnostics):
            image_annotations.image_size = parse_image_size(image.get("width"), image.get("height"))
            check_box_count(len(image))
            image_annotations.annotations = [
                _parse_shape(shape, image_annotations.image_size) for shape in image if shape.tag != "tag"
            ]
            image_annotations.apply_image_tags([tag.get("label", "") for tag in image.iterfind("tag")], params)


def _parse_shape(shape: Element, image_size: tuple[int, int] | None) -> Annotation:
    def parse_attributes(*keys: str) -> list[float]:
        return [parse_number(shape.get(key), f"`{key}` of a <{shape.tag}>") for key in keys]

    class_name, degrees = shape.get("label", ""), parse_number(shape.get("rotation") or 0, "a rotation")
    match shape.tag:
        case "box":
            x1, y1, x2, y2 = parse_attributes("xtl", "ytl", "xbr", "ybr")
            return build_rotated_box_annotation(class_name, (x1, y1, x2, y2), degrees)
        case "ellipse":
            x, y, radius_x, radius_y = parse_attributes("cx", "cy", "rx", "ry")
            return build_polygon_annotation(
                class_name, [rotate_points(build_ellipse_points(x, y, radius_x, radius_y), degrees, (x, y))]
            )
        case "polygon" | "polyline" | "points":
            points = [parse_number(value) for value in re.split("[,;]", shape.attrib["points"].strip("; "))]
            return (
                build_polygon_annotation(class_name, [points])
                if shape.tag == "polygon"
                else build_polyline_annotation(class_name, points)
            )
        case "mask":
            x, y, width, height = map(round, parse_attributes("left", "top", "width", "height"))
            counts = [int(count) for count in shape.attrib["rle"].split(",")]
            validate_rle({"size": [height, width], "counts": counts})
            # CVAT's runs are row-major, unlike COCO's, so pycocotools cannot decode them.
            patch = np.repeat(np.arange(len(counts)) % 2 == 1, counts).reshape(height, width)
            return build_mask_annotation(class_name, patch, x, y, image_size)
        case unsupported_tag:
            raise LabelError(f"the shape <{unsupported_tag}> is not supported", "Draw it again as a box or a polygon.")
