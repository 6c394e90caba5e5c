"""Convert a mask image to annotations."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from castscan.dataset.diagnostics import Diagnostics
from castscan.dataset.formats.annotations import Annotation, ImageAnnotations, LabelError, check_box_count
from castscan.dataset.formats.mask_legends import COLOR_FLAG, MaskLegend
from castscan.images import MAX_PIXELS, ImageError, decode_raw_image, open_image
from castscan.images.headers import PARSE_ERRORS
from castscan.structures.rle import compute_rle_box, encode_patch_rle

MIN_COMPONENT_AREA = 4  # pixels
MAX_SOLID_LEVEL_COUNT = 8
UNNAMED_CLASS = "defect"
_MAX_CLASS_INDEX = 63
_IGNORE_INDEX = 255  # Pascal VOC's value for ambiguous pixels on an object's border
_MAX_BORDER_WIDTH = 8
_MIN_JPEG_LEVEL = 32  # JPEG ringing stays below this
_JPEG_BLOCK_SIZE = 16


def decode_mask_values(content: bytes, *, use_palette_colors: bool = False) -> NDArray[Any]:
    """Return one value per pixel: its gray level, its palette index, or its color as 0x1RRGGBB."""
    try:
        raw = decode_raw_image(content)  # Pillow would accept missing rows, which decode as background
        image = open_image(content)
        if image.mode == "L" and raw.orientation == 1:
            return raw.samples
        # `raw` has no palette indices and no alpha, and it comes from another JPEG decoder.
        can_reuse_samples = (
            image.mode == "RGB" and image.format != "JPEG" and raw.orientation == 1 and raw.samples.dtype == np.uint8
        )
        if image.mode == "P":
            indices, palette = np.asarray(image), np.reshape(image.getpalette() or [], (-1, 3))
            pixel_counts = np.bincount(indices.ravel())
            colors = palette[np.flatnonzero(pixel_counts[: len(palette)])]
            has_index_0_background = not palette[0].any() or pixel_counts.argmax() == 0
            if (colors != colors[:, :1]).any() and has_index_0_background and not use_palette_colors:
                return np.where(indices == _IGNORE_INDEX, 0, indices)
            image = image.convert("RGB")  # type: ignore[assignment]
        values = raw.samples if can_reuse_samples else np.asarray(image.convert("L") if image.mode == "1" else image)
    except (ImageError, *PARSE_ERRORS) as error:
        raise LabelError(f"the mask can't be read: {error}", "Copy or export it again.") from error
    if values.ndim == 2:
        return values
    if image.format == "JPEG":
        return np.asarray(values.max(axis=2))
    if values.shape[2] in (2, 4):
        values, alpha = values[..., :-1], values[..., -1]
        if alpha.min() != alpha.max():  # drawn on a transparent background
            if not use_palette_colors:
                return alpha
            values = values * (alpha > 0)[..., None]
    is_gray = (values == values[..., :1]).all(axis=2)
    if is_gray.all():
        return values[..., 0]
    return np.where(is_gray, values[..., 0], values.astype(np.int32) @ np.array([1 << 16, 1 << 8, 1]) | COLOR_FLAG)


def decode_bitmap(content: bytes) -> NDArray[np.bool_]:
    """Decode the PNG of one shape. Foreground is nonzero alpha or, without transparency, a nonzero value."""
    try:
        image = open_image(content)
        if image.has_transparency_data:
            return np.asarray(image.convert("RGBA"))[..., 3] > 0
    except (ImageError, *PARSE_ERRORS) as error:
        raise LabelError(f"the mask can't be read: {error}", "Export it again.") from error
    return np.asarray(decode_mask_values(content) > 0)


def read_mask(
    content: bytes,
    image_annotations: ImageAnnotations,
    legend: MaskLegend | None,
    diagnostics: Diagnostics,
    instances: NDArray[Any] | None = None,
) -> None:
    """Add an annotation for each connected component with one mask value and one id in `instances`.

    A value that is not in `legend` gets a default class name, which the directory's class may replace.
    """
    values = decode_mask_values(content, use_palette_colors=bool(legend and legend.has_colors))
    height, width = values.shape
    image_annotations.image_size = width, height
    if instances is not None and instances.shape != values.shape:
        raise LabelError(
            f"the class mask has the size {values.shape[::-1]}, but its instance mask has {instances.shape[::-1]}"
        )
    if content.startswith(b"\xff\xd8"):
        values, class_names = _binarize_jpeg(values, legend), {255: _get_single_class(legend)}
    else:
        values, class_names = _assign_classes(values, legend)
    for level, class_name in class_names.items():
        is_level = values == level
        for instance_id in [0] if instances is None else np.unique(instances[is_level]).tolist():
            _add_components(
                image_annotations, class_name, is_level if instances is None else is_level & (instances == instance_id)
            )
    if class_names and values.any() and not image_annotations.annotations:
        message = f"has only components of under {MIN_COMPONENT_AREA} pixels, so its image counts as normal"
        diagnostics.add_warning(
            image_annotations.source, message, "If the part is defective, enlarge the defect in the mask."
        )


def _add_components(image_annotations: ImageAnnotations, class_name: str, mask: NDArray[np.bool_]) -> None:
    component_count, component_ids, stats, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8), connectivity=8)
    check_box_count(len(image_annotations.annotations) + component_count - 1)
    for component_id, (x, y, width, height, area) in enumerate(stats.tolist()[1:], 1):
        if area >= MIN_COMPONENT_AREA:
            image_annotations.annotations.append(
                build_mask_annotation(
                    class_name,
                    component_ids[y : y + height, x : x + width] == component_id,
                    x,
                    y,
                    image_annotations.image_size,
                )
            )


def _assign_classes(values: NDArray[Any], legend: MaskLegend | None) -> tuple[NDArray[Any], dict[int, str]]:
    """Return `values`, binarized if its edges are soft, and the class name of each foreground value."""
    known_classes = {0: None, **(legend.class_names_by_value if legend else {})}
    levels = [0] * (not values.all()) + np.unique(values[values != 0]).tolist()
    unknown_levels = [level for level in levels if level not in known_classes]
    if len(levels) > 1 and unknown_levels == [_IGNORE_INDEX] and any(known_classes.get(level) for level in levels):
        unknown_levels = []
    if not unknown_levels:
        return values, {level: class_name for level in levels if (class_name := known_classes.get(level))}
    _check_background(values)
    levels = [level for level in levels if level]
    if levels[-1] == _IGNORE_INDEX and levels[:-1] and levels[-2] <= _MAX_CLASS_INDEX and _has_ignore_border(values):
        levels = levels[:-1]
    if _has_soft_edges(values, levels):
        if levels[-1] & COLOR_FLAG:
            values = np.maximum.reduce([values >> shift & 255 for shift in (16, 8, 0)])
        foreground_level = 255 if 127 < values.max() <= 255 else values.max()
        return np.where(values > foreground_level // 2, np.uint8(255), np.uint8(0)), {255: _get_single_class(legend)}
    if not legend:
        return values, {level: _get_default_class_name(level) for level in levels}
    if len(levels) > 1 or (levels[0] not in (255, 65535) and len(legend.classes) > 1):
        raise LabelError(
            f"has {_describe_value(unknown_levels[0])}, which is not listed in {legend.source}",
            "List every class there, with `background` first.",
        )
    return values, {levels[0]: _get_single_class(legend)}


def _get_single_class(legend: MaskLegend | None) -> str:
    return legend.classes[0] if legend and len(legend.classes) == 1 else UNNAMED_CLASS


def _check_background(values: NDArray[Any]) -> None:
    is_foreground = values > 0
    if is_foreground.mean() > 0.9 and is_foreground[[0, -1]].all() and values.min() != values.max():
        raise LabelError(
            "nearly all of the mask is foreground",
            "The background must be black: invert the mask, or list the background's color in a labelmap.txt.",
        )


def _has_ignore_border(values: NDArray[Any]) -> bool:
    """Return whether the ignore index forms a thin border around class pixels, rather than a white defect."""
    kernel = np.ones((_MAX_BORDER_WIDTH + 1,) * 2, np.uint8)
    is_ignored, is_class = values == _IGNORE_INDEX, (values > 0) & (values != _IGNORE_INDEX)
    solid_regions = cv2.erode(is_class.view(np.uint8), np.ones((2, 2), np.uint8))
    return bool(cv2.dilate(solid_regions, kernel, iterations=2)[is_ignored].all())


def _binarize_jpeg(values: NDArray[Any], legend: MaskLegend | None) -> NDArray[np.uint8]:
    """Threshold at half of the local maximum, which keeps a dark color and removes the ringing."""
    if (legend and legend.has_colors and len(legend.classes) > 1) or 0 < values.max() < _MIN_JPEG_LEVEL:
        raise LabelError("JPEG compression has corrupted the values of this mask", "Export the masks as PNG.")
    local_max = cv2.dilate(values, np.ones((2 * _JPEG_BLOCK_SIZE + 1,) * 2, np.uint8))
    binary_mask = np.where((values > local_max // 2) & (values >= _MIN_JPEG_LEVEL), np.uint8(255), np.uint8(0))
    _check_background(binary_mask)
    return binary_mask


def _has_soft_edges(values: NDArray[Any], levels: list[int]) -> bool:
    """Detect `levels` from antialiasing or JPEG ringing. Class values are small indices or a few solid levels."""
    if len(levels) < 2 or levels[-1] <= _MAX_CLASS_INDEX:
        return False
    if len(levels) > MAX_SOLID_LEVEL_COUNT * 4 or np.diff([0, *levels]).min() < 8:
        return True
    is_uniform = (
        (values[1:, 1:] == values[:-1, :-1])
        & (values[1:, :-1] == values[:-1, 1:])
        & (values[1:, 1:] == values[1:, :-1])
    )
    return not np.isin(levels, values[1:, 1:][is_uniform & (values[1:, 1:] > 0)]).all()


def _get_default_class_name(level: int) -> str:
    if level & COLOR_FLAG:
        return f"colour {level & 0xFFFFFF:06x}"
    return UNNAMED_CLASS if level in (1, 255, 65535) else f"class {level}"


def _describe_value(level: int) -> str:
    return (
        f"the color {level >> 16 & 255},{level >> 8 & 255},{level & 255}"
        if level & COLOR_FLAG
        else f"the value {level}"
    )


def build_mask_annotation(
    class_name: str, patch: NDArray[np.bool_], x: int, y: int, image_size: tuple[int, int] | None
) -> Annotation:
    """Build an RLE annotation from the binary `patch`, whose top-left corner is at (`x`, `y`)."""
    if image_size is None or image_size[0] * image_size[1] > MAX_PIXELS:
        raise LabelError(f"a mask requires the image's actual width and height, but the label gives {image_size}")
    patch = patch[max(0, -y) : max(0, image_size[1] - y), max(0, -x) : max(0, image_size[0] - x)]
    if not patch.any():
        raise LabelError(f"the mask of a {class_name!r} is empty, or lies outside the image")
    rle = encode_patch_rle(patch, max(0, x), max(0, y), *image_size)
    return Annotation(class_name, compute_rle_box(rle), rle)
