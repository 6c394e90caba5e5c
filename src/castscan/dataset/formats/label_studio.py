"""Label Studio's JSON export, full or minimal. Coordinates are percentages of the image's width and height."""

import base64
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from castscan.dataset.diagnostics import Diagnostics
from castscan.dataset.formats.annotations import (
    Annotation,
    DatasetAnnotations,
    ImageAnnotations,
    LabelError,
    build_box_annotation,
    build_ellipse_points,
    build_polygon_annotation,
    build_polyline_annotation,
    build_rectangle_points,
    capture_label_errors,
    check_box_count,
    parse_image_size,
    parse_number,
    parse_points,
    rotate_points,
)
from castscan.dataset.formats.masks import build_mask_annotation, decode_bitmap
from castscan.dataset.names import infer_image_label, split_words
from castscan.images import IMAGE_SUFFIXES, MAX_PIXELS
from castscan.params.data import DataParams

_GEOMETRY_KEYS = frozenset({"x", "points", "rle", "vertices", "imageDataURL"})
_CHOICE_FIELD_WORDS = frozenset({"choice", "choices", "class", "label", "taxonomy", "defect", "verdict"})


class _View(NamedTuple):
    """One image of a task."""

    field: str
    item_index: int | None  # set if the field is a list of images
    path: str


def is_label_studio(document: Any) -> bool:
    task = document[0] if isinstance(document, list) and document else document
    if not isinstance(task, dict):
        return False
    return isinstance(task.get("data"), dict) or ("id" in task and bool(_find_views(task)))


def read_label_studio(
    document: Any, source: str, dataset_annotations: DatasetAnnotations, params: DataParams, diagnostics: Diagnostics
) -> None:
    for task_index, task in enumerate(document if isinstance(document, list) else [document]):
        views = _find_views(task.get("data") or task)
        group = f"{source} task {task.get('id', task_index)}" if len(views) > 1 else ""
        annotations_by_view = {view: ImageAnnotations(source, view.path, group=group) for view in views}
        dataset_annotations.images += annotations_by_view.values()
        for first_image_annotations in list(annotations_by_view.values())[:1]:
            with capture_label_errors(first_image_annotations, diagnostics):
                _read_task(task, annotations_by_view, params)
            for image_annotations in annotations_by_view.values():
                image_annotations.has_error = first_image_annotations.has_error


def _read_task(task: dict[str, Any], annotations_by_view: dict[_View, ImageAnnotations], params: DataParams) -> None:
    regions = _extract_full_regions(task) if "data" in task else _extract_minimal_regions(task, params)
    check_box_count(len(regions or ()))
    shapes = [region for region in regions or () if _GEOMETRY_KEYS & region.keys()]
    tags = [tag for region in regions or () for tag in _get_choices(region)]
    for region in shapes:
        image_annotations = annotations_by_view[_select_view(region, list(annotations_by_view))]
        if not image_annotations.annotations:
            image_annotations.image_size = parse_image_size(region.get("original_width"), region.get("original_height"))
            image_annotations.is_normalized = image_annotations.image_size is None
        image_annotations.annotations.append(_parse_region(region, image_annotations.image_size))
    for image_annotations in annotations_by_view.values():
        # A result that is neither a shape nor a choice, such as a comment, may describe a defect.
        image_annotations.is_complete = regions is not None and bool(shapes or tags or not regions)
        # An unannotated view may be a reference image.
        image_annotations.is_optional = len(annotations_by_view) > 1 and not image_annotations.annotations
        if not shapes:
            image_annotations.apply_image_tags(tags, params)


def _find_views(fields: dict[str, Any]) -> list[_View]:
    """Return the task's images, ignoring a field that only repeats the file name of another field."""
    views = [
        _View(field, index if isinstance(value, list) else None, path)
        for field, value in sorted(fields.items(), key=lambda item: item[0] != "image")
        for index, path in enumerate(value if isinstance(value, list) else [value])
        if isinstance(path, str) and any(suffix in path.lower() for suffix in IMAGE_SUFFIXES)
    ]
    return [
        view
        for index, view in enumerate(views)
        if not any(view.path == other.path for other in views[:index])
        and not any(other.path.endswith((f"/{view.path}", f"-{view.path}")) for other in views)
    ]


def _select_view(region: dict[str, Any], views: list[_View]) -> _View:
    """Return the view of `region`. Its `to_name` is the name of an <Image> tag, which may differ from the field's."""
    target_name = str(region.get("source") or region.get("to_name") or "").removeprefix("$")
    if len({view.field for view in views}) > 1:
        views = [view for view in views if view.field.lower() == target_name.lower()] or views
    if len(views) > 1:
        views = [view for view in views if view.item_index == region.get("item_index", -1)] or views
    if len(views) > 1:
        raise LabelError(
            f"the task has the images {', '.join(dict.fromkeys(view.field for view in views))}, and a shape with "
            f"to_name={target_name!r} does not identify one of them",
            "Export the full JSON, and give each <Image> tag the name of its field.",
        )
    return views[0]


def _extract_full_regions(task: dict[str, Any]) -> list[dict[str, Any]] | None:
    """Use the ground-truth annotation, or else the latest. Ignore drafts, skipped tasks and predictions."""
    submissions = [
        submission
        for submission in task.get("annotations") or task.get("completions") or []
        if not submission.get("was_cancelled")
    ]
    if not submissions:
        return None
    selected_submission = max(
        reversed(submissions),
        key=lambda submission: (bool(submission.get("ground_truth")), str(submission.get("updated_at") or "")),
    )
    return _merge_regions(
        {key: value for key, value in result.items() if key != "value"} | result["value"]
        for result in selected_submission["result"]
        if "value" in result
    )


def _extract_minimal_regions(task: dict[str, Any], params: DataParams) -> list[dict[str, Any]] | None:
    """Return None if `task` has no results: in the minimal export, skipped tasks and normal images are identical."""
    regions = []
    for field, value in task.items():
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, dict) and (isinstance(value, list) or _get_choices(item)):
                regions.append(item)
            # A single choice is a plain string, like the task's data fields.
            elif (
                isinstance(item, str)
                and item
                and not _find_views({field: item})
                and (infer_image_label(item, params) or _CHOICE_FIELD_WORDS.issuperset(split_words(field)))
            ):
                regions.append({"choices": [item]})
    return _merge_regions(regions) or None


def _merge_regions(results: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Merge `results` with equal geometry: a region's shape, class and choices may be separate results."""
    regions: dict[Any, dict[str, Any]] = {}
    for index, result in enumerate(results):
        geometry = [result.get(key) for key in (*sorted(_GEOMETRY_KEYS), "y", "width", "height", "radiusX", "radiusY")]
        # The minimal export has no ids.
        key = result.get("id"), repr(geometry) if _GEOMETRY_KEYS & result.keys() else index
        regions.setdefault(key, {}).update(result)
    return list(regions.values())


def _get_choices(region: dict[str, Any]) -> list[str]:
    """Return the choices of `region`. A taxonomy choice is a path, whose last element is the class."""
    return [*map(str, region.get("choices") or []), *(str(path[-1]) for path in region.get("taxonomy") or [])]


def _get_class_name(region: dict[str, Any]) -> str:
    names = next((value for key, value in region.items() if key.endswith("labels") and value), _get_choices(region))
    return str(names[0]) if names else ""


def _parse_region(region: dict[str, Any], image_size: tuple[int, int] | None) -> Annotation:
    class_name = _get_class_name(region)
    if "imageDataURL" in region:
        bitmap = decode_bitmap(base64.b64decode(region["imageDataURL"].partition(",")[2]))
        if bitmap.shape[::-1] != image_size:
            raise LabelError(f"a bitmask has the size {bitmap.shape[::-1]}, but its image has {image_size}")
        return build_mask_annotation(class_name, bitmap, 0, 0, image_size)
    scale_x, scale_y = (side / 100 for side in image_size or (1, 1))
    if "rle" in region:
        return build_mask_annotation(class_name, _decode_brush_rle(region["rle"], image_size), 0, 0, image_size)
    if "points" in region or "vertices" in region:
        points = region.get("points") or [[vertex["x"], vertex["y"]] for vertex in region["vertices"]]
        return build_polygon_annotation(class_name, [parse_points(points) * (scale_x, scale_y)])
    x, y, degrees = (
        parse_number(region["x"]) * scale_x,
        parse_number(region["y"]) * scale_y,
        parse_number(region.get("rotation") or 0),
    )
    if image_size is None and (degrees or not {"height", "radiusX"} & region.keys()):
        raise LabelError("a point or a rotated shape requires `original_width` and `original_height`")
    if "radiusX" in region:
        polygon = build_ellipse_points(
            x, y, parse_number(region["radiusX"]) * scale_x, parse_number(region["radiusY"]) * scale_y
        )
        return build_polygon_annotation(class_name, [rotate_points(polygon, degrees, (x, y))])
    if "height" not in region:
        return build_polyline_annotation(class_name, [x, y])
    corners = build_rectangle_points(
        x, y, x + parse_number(region["width"]) * scale_x, y + parse_number(region["height"]) * scale_y
    )
    return (
        build_polygon_annotation(class_name, [rotate_points(corners, degrees, (x, y))])
        if degrees
        else build_box_annotation(class_name, corners)
    )


def _decode_brush_rle(rle_bytes: list[int], image_size: tuple[int, int] | None) -> NDArray[np.bool_]:
    """Decode a brush mask: a bit stream with a header, then repeated or literal runs over RGBA values."""
    bits, bit_offset = (np.unpackbits(np.array(rle_bytes, np.uint8)) + ord("0")).tobytes(), 0

    def read_bits(bit_count: int) -> int:
        nonlocal bit_offset
        bit_offset += bit_count
        return int(bits[bit_offset - bit_count : bit_offset], 2)

    value_count, word_size = read_bits(32), read_bits(5) + 1
    if image_size is None or value_count != image_size[0] * image_size[1] * 4 or value_count > MAX_PIXELS * 4:
        raise LabelError(f"a brush mask has {value_count // 4:,} pixels, but its image has the size {image_size}")
    length_bit_counts = [read_bits(4) + 1 for _ in range(4)]
    mask, value_index = np.zeros(value_count // 4, bool), 0
    while value_index < value_count:
        is_repeated = read_bits(1)
        length = read_bits(length_bit_counts[read_bits(2)]) + 1
        for run_length in [length] if is_repeated else [1] * length:
            # The slice covers the pixels whose alpha value is in the run.
            mask[value_index // 4 : (value_index + run_length) // 4] = read_bits(word_size) > 127
            value_index += run_length
    return mask.reshape(image_size[1], image_size[0])
