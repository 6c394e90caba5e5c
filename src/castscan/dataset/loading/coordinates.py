"""Convert annotations to pixel coordinates of the EXIF-oriented image, clipped to its bounds."""

import unicodedata

import numpy as np
from pycocotools import mask as coco_masks

from castscan.dataset.diagnostics import Diagnostics
from castscan.dataset.formats.annotations import Annotation, ImageAnnotations, LabelError
from castscan.dataset.loading.image_scan import ImageMetadata
from castscan.dataset.names import get_class_key
from castscan.images import apply_orientation, decompose_orientation
from castscan.structures.defects import Mask
from castscan.structures.rle import encode_patch_rle

# A fraction of the image's side. Labeling tools overshoot by a pixel or two, and rotated boxes by a corner.
_MAX_OVERSHOOT_FRACTION = 0.1


def convert_coordinates(
    image_annotations: ImageAnnotations, image: ImageMetadata, diagnostics: Diagnostics
) -> list[Annotation]:
    transform = _CoordinateTransform(image_annotations, image)
    if (
        image_annotations.annotations
        and image.orientation > 1
        and transform.orientation == 1
        and not transform.is_orientation_known
    ):
        diagnostics.add_warning(
            image_annotations.source,
            f"{image.file} has an EXIF orientation tag, and the label does not show whether its tool applied it",
            "The boxes are assumed to refer to the displayed image. If the tool ignored the tag, remove the tag.",
        )
    annotations: dict[tuple[str, tuple[float, ...]], Annotation] = {}
    for annotation in image_annotations.annotations:
        name = get_class_key(annotation.class_name)
        if not name or any(unicodedata.category(character) in ("Cc", "Cs") for character in name):
            raise LabelError(f"a box has an invalid class name ({annotation.class_name!r})", "Set its class name.")
        if (
            not image_annotations.is_normalized
            and max(annotation.box) <= 1
            and min(annotation.box) >= 0
            and any(coordinate % 1 for coordinate in annotation.box)
        ):
            raise LabelError("coordinates are between 0 and 1, but pixels were expected", "Export them in pixels.")
        (x1, y1), (x2, y2) = transform.convert_point(*annotation.box[:2]), transform.convert_point(*annotation.box[2:])
        (x1, x2), (y1, y2) = sorted((x1, x2)), sorted((y1, y2))
        description = f"the {name!r} box at ({x1:.0f}, {y1:.0f}, {x2:.0f}, {y2:.0f})"
        if _is_out_of_bounds(x1, x2, image.width) or _is_out_of_bounds(y1, y2, image.height):
            raise LabelError(
                f"{description} is far outside {image.file}, which is {image.width} x {image.height}",
                "Redraw the box, or restore the image that was labeled.",
            )
        if x1 == x2 or y1 == y2:
            diagnostics.add_warning(
                image_annotations.source,
                f"{description} has zero area",
                "It is expanded to 1 pixel. Delete it if it is accidental.",
            )
        (x1, x2), (y1, y2) = _clip_interval(x1, x2, image.width), _clip_interval(y1, y2, image.height)
        if (name, (x1, y1, x2, y2)) in annotations:
            diagnostics.add_warning(
                image_annotations.source,
                f"{description} is duplicated on {image.file}",
                "It is counted once. Delete the duplicate.",
            )
        else:
            annotations[name, (x1, y1, x2, y2)] = Annotation(
                name, (x1, y1, x2, y2), transform.convert_mask(annotation.mask)
            )
    return list(annotations.values())


def _is_out_of_bounds(low: float, high: float, size: int) -> bool:
    return high < 0 or low > size or max(-low, high - size) > _MAX_OVERSHOOT_FRACTION * size + 2


def _clip_interval(low: float, high: float, size: int) -> tuple[float, float]:
    low, high = max(0.0, low), min(float(size), high)
    if high - low < 1:
        low = min(max(0.0, (low + high - 1) / 2), size - 1.0)
        high = low + 1
    return round(low, 3), round(high, 3)


class _CoordinateTransform:
    """Maps a label file's coordinates to pixels of the EXIF-oriented image."""

    def __init__(self, image_annotations: ImageAnnotations, image: ImageMetadata) -> None:
        self.image_size = image.width, image.height
        self.scale = self.image_size if image_annotations.is_normalized else (1, 1)
        is_transposed = image.orientation >= 5 and image.width != image.height
        self.is_orientation_known = is_transposed and image_annotations.image_size is not None
        self.orientation = (
            image.orientation if is_transposed and image_annotations.image_size == self.image_size[::-1] else 1
        )
        self.labeled_size = self.image_size[::-1] if self.orientation > 1 else self.image_size
        if (
            image_annotations.image_size not in (None, self.labeled_size)
            and image_annotations.image_size
            and (image_annotations.annotations or not image_annotations.is_from_mask)
        ):
            raise LabelError(
                f"the label is for an image of {image_annotations.image_size[0]} x {image_annotations.image_size[1]}, "
                f"but {image.file} is {image.width} x {image.height}: it was later resized, cropped or rotated",
                "Restore the image that was labeled, or relabel this one.",
            )
        self.axis_operations = decompose_orientation(self.orientation)

    def convert_point(self, x: float, y: float) -> tuple[float, float]:
        swap_axes, flip_x, flip_y = self.axis_operations
        x, y = (y, x) if swap_axes else (x * self.scale[0], y * self.scale[1])
        return self.image_size[0] - x if flip_x else x, self.image_size[1] - y if flip_y else y

    def convert_mask(self, mask: Mask | None) -> Mask | None:
        if isinstance(mask, dict):
            if tuple(mask["size"]) != self.labeled_size[::-1]:
                raise LabelError(f"a mask is {mask['size'][1]} x {mask['size'][0]}, which is not its image's size")
            if self.orientation == 1:
                return mask
            return encode_patch_rle(
                apply_orientation(coco_masks.decode(mask), self.orientation) > 0, 0, 0, *self.image_size
            )
        if mask is None:
            return None
        polygons = (np.column_stack(self.convert_point(*np.reshape(polygon, (-1, 2)).T)) for polygon in mask)
        return [polygon.clip(0, self.image_size).round(3).ravel().tolist() for polygon in polygons]
