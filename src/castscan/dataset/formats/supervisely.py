"""Supervisely: one JSON file per image. Coordinates are pixel indices, so a shape's maximum is inclusive."""

import base64
import zlib
from typing import Any

from castscan.dataset.formats.annotations import (
    Annotation,
    ImageAnnotations,
    LabelError,
    build_box_annotation,
    build_polygon_annotation,
    build_polyline_annotation,
    check_box_count,
    parse_image_size,
    parse_number,
    parse_points,
)
from castscan.dataset.formats.documents import MAX_LABEL_BYTES
from castscan.dataset.formats.masks import build_mask_annotation, decode_bitmap
from castscan.params.data import DataParams


def is_supervisely(document: Any) -> bool:
    return isinstance(document, dict) and isinstance(document.get("size"), dict) and "objects" in document


def is_supervisely_meta(document: Any) -> bool:
    return isinstance(document, dict) and "tags" in document and isinstance(document.get("classes"), list)


def read_supervisely(document: dict[str, Any], image_annotations: ImageAnnotations, params: DataParams) -> None:
    if "frames" in document or "figures" in document:
        raise LabelError("labels a video or a volume", "Export the frames as an images project.")
    image_annotations.image_size = parse_image_size(document["size"].get("width"), document["size"].get("height"))
    check_box_count(len(document["objects"]))
    image_annotations.annotations = [_parse_object(item, image_annotations.image_size) for item in document["objects"]]
    image_annotations.is_pseudo_labeled = any(
        _get_tag_name(tag) == "confidence" for item in document["objects"] for tag in item.get("tags") or []
    )
    image_annotations.apply_image_tags([_get_tag_text(tag) for tag in document.get("tags") or []], params)


def _get_tag_name(tag: str | dict[str, Any]) -> str:
    return tag if isinstance(tag, str) else str(tag["name"])


def _get_tag_text(tag: str | dict[str, Any]) -> str:
    """Return the string value of a `tag` such as `quality: ok`, or else its name."""
    return tag["value"] if isinstance(tag, dict) and isinstance(tag.get("value"), str) else _get_tag_name(tag)


def _parse_object(item: dict[str, Any], image_size: tuple[int, int] | None) -> Annotation:
    class_name, geometry_type = str(item["classTitle"] or ""), item.get("geometryType")
    if geometry_type in ("bitmap", "alpha_mask") or (geometry_type is None and item.get("bitmap")):
        content = base64.b64decode(item["bitmap"]["data"])
        x, y = (round(parse_number(value)) for value in item["bitmap"]["origin"])
        return build_mask_annotation(class_name, decode_bitmap(_decompress_bitmap(content)), x, y, image_size)
    if geometry_type not in ("rectangle", "polygon", "line", "point", None):
        raise LabelError(f"geometryType {geometry_type!r} is not supported", "Convert it to a polygon or a bitmap.")
    points = parse_points(item["points"]["exterior"])
    box_annotation = build_box_annotation(class_name, [points.min(0), points.max(0) + 1])
    match geometry_type or {1: "point", 2: "rectangle"}.get(len(points), "polygon"):  # old exports have no type
        case "rectangle":
            return box_annotation
        case "polygon":
            return box_annotation._replace(mask=build_polygon_annotation(class_name, [points + 0.5]).mask)
    return build_polyline_annotation(class_name, points + 0.5)


def _decompress_bitmap(content: bytes) -> bytes:
    try:
        return content if content.startswith(b"\x89PNG") else zlib.decompressobj().decompress(content, MAX_LABEL_BYTES)
    except zlib.error as error:
        raise LabelError(f"a bitmap can't be decompressed ({error})") from error
