"""Pascal VOC: one XML file per image. Coordinates are 1-based, and a box's maximum is inclusive."""

import re
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

from castscan.dataset.formats.annotations import (
    Annotation,
    ImageAnnotations,
    LabelError,
    build_polygon_annotation,
    build_rotated_box_annotation,
    check_box_count,
    parse_image_size,
    parse_number,
)
from castscan.dataset.manifest import Sample
from castscan.structures.masks import convert_to_polygons

_BOX_TAGS = ("xmin", "ymin", "xmax", "ymax")


def read_voc(document: Element, image_annotations: ImageAnnotations) -> None:
    image_annotations.image_file = (document.findtext("filename") or "").strip()
    image_annotations.image_size = parse_image_size(document.findtext("size/width"), document.findtext("size/height"))
    image_annotations.is_pseudo_labeled = document.findtext("model_made") == "1"
    object_elements = [element for element in document.iterfind(".//object") if element.findtext("deleted") != "1"]
    check_box_count(len(object_elements))
    image_annotations.annotations = [_parse_object(object_element) for object_element in object_elements]
    if document.find(".//object") is None and document.find(".//bndbox") is not None:
        raise LabelError("a <bndbox> lies outside any <object>")


def _parse_object(object_element: Element) -> Annotation:
    class_name = object_element.findtext("name") or ""
    polygons = [
        [parse_number(element.text) for element in polygon.iter() if element.tag.rstrip("0123456789") in ("x", "y")]
        for polygon in object_element.findall("polygon")
    ]
    polygon_annotation = build_polygon_annotation(class_name, polygons) if any(polygons) else None
    box_element = object_element.find("bndbox")
    if box_element is None:
        if polygon_annotation is None:
            raise LabelError(f"the object {class_name!r} has no <bndbox>")
        degrees = _read_rotation(object_element)
        return (
            build_rotated_box_annotation(class_name, polygon_annotation.box, degrees) if degrees else polygon_annotation
        )
    x1, y1, x2, y2 = (parse_number(box_element.findtext(tag), f"<{tag}>") for tag in _BOX_TAGS)
    if max(x1, y1, x2, y2) < 1 and x1 < x2:  # normalized coordinates: return them unchanged for the audit to reject
        return Annotation(class_name, (x1, y1, x2, y2))
    box = min(x1, x2) - 1, min(y1, y2) - 1, max(x1, x2), max(y1, y2)
    return (
        Annotation(class_name, box, polygon_annotation.mask)
        if polygon_annotation
        else build_rotated_box_annotation(class_name, box, _read_rotation(object_element))
    )


def _read_rotation(object_element: Element) -> float:
    """Read CVAT's rotation: an <attribute> element in its VOC export, or `rotation=30` in its LabelMe XML."""
    text_match = re.search(r"\brotation=([-\d.]+)", object_element.findtext("attributes") or "")
    degrees = text_match[1] if text_match else object_element.findtext("attributes/attribute[name='rotation']/value")
    return parse_number(degrees or 0, "a rotation")


def write_voc(sample: Sample, classes: tuple[str, ...], path: Path) -> None:
    document = Element("annotation")
    _add_children(document, filename=sample.file.rpartition("/")[2])
    _add_children(SubElement(document, "size"), width=sample.width, height=sample.height, depth=3)
    if sample.is_pseudo_labeled:
        _add_children(document, model_made=1)
    defects = sample.defects
    for box, label, mask in zip(defects.boxes.tolist(), defects.labels, defects.masks, strict=True):
        object_element = SubElement(document, "object")
        _add_children(object_element, name=classes[label], pose="Unspecified", truncated=0, difficult=0)
        _add_children(SubElement(object_element, "bndbox"), xmin=box[0] + 1, ymin=box[1] + 1, xmax=box[2], ymax=box[3])
        for polygon in convert_to_polygons(mask):
            _add_children(
                SubElement(object_element, "polygon"),
                **{f"{'xy'[index % 2]}{index // 2 + 1}": value for index, value in enumerate(polygon)},
            )
    indent(document)
    path.parent.mkdir(parents=True, exist_ok=True)
    ElementTree(document).write(path, encoding="utf-8")


def _add_children(parent: Element, **children: str | float) -> None:
    for tag, value in children.items():
        SubElement(parent, tag).text = value if isinstance(value, str) else f"{value:.3f}".rstrip("0").rstrip(".")
