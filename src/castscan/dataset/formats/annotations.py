"""Annotations as parsed from label files, before they are validated against their images."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from castscan.dataset.diagnostics import Diagnostics
from castscan.dataset.manifest import Split
from castscan.dataset.names import infer_image_label, parse_split_name
from castscan.params.data import DataParams
from castscan.structures.defects import Mask

MAX_BOX_COUNT = 10_000

type Box = tuple[float, float, float, float]


class LabelError(Exception):
    def __init__(self, message: str, hint: str = "Correct the label, or export it again.") -> None:
        super().__init__(message)
        self.hint = hint


class Annotation(NamedTuple):
    class_name: str
    box: Box
    mask: Mask | None = None


@dataclass
class ImageAnnotations:
    source: str  # the label file
    image_file: str = ""  # as written in the label file
    annotations: list[Annotation] = field(default_factory=list)
    image_size: tuple[int, int] | None = None  # width and height according to the label file
    stem: str = ""  # for a per-image label file: the stem that it has in common with its image
    is_normalized: bool = False  # coordinates are fractions of the image's width and height
    is_complete: bool = True  # if False, the image is neither known to be normal nor defective
    has_error: bool = False  # already reported, so its image needs no second error
    is_from_mask: bool = False
    is_optional: bool = False  # its image may be missing from the dataset
    has_image_level_label: bool = False
    is_pseudo_labeled: bool = False
    split: Split | None = None
    group: str = ""

    def apply_image_tags(self, tags: list[str], params: DataParams) -> None:
        """Set the split and the image-level label from `tags`. A tag such as `crack` gives a class but no box."""
        self.split = next(filter(None, map(parse_split_name, tags)), self.split)
        class_tags = [tag for tag in tags if not parse_split_name(tag)]
        self.has_image_level_label = not self.annotations and any(
            infer_image_label(tag, params) != "healthy" for tag in class_tags
        )


@dataclass
class DatasetAnnotations:
    images: list[ImageAnnotations] = field(default_factory=list)
    classes: list[str] = field(default_factory=list)  # in the order that the label files declare
    is_synthetic: bool = False


@contextmanager
def capture_label_errors(image_annotations: ImageAnnotations, diagnostics: Diagnostics) -> Iterator[None]:
    """Add a parse error in `image_annotations` to `diagnostics` and suppress it, so that parsing continues."""
    prefix = f"{image_annotations.image_file}: " if image_annotations.image_file and not image_annotations.stem else ""
    try:
        yield
    except LabelError as error:
        image_annotations.has_error = True
        diagnostics.add_error(image_annotations.source, f"{prefix}{error}", error.hint)
    except (KeyError, TypeError, ValueError, AttributeError, IndexError, OverflowError) as error:
        image_annotations.has_error = True
        message = f"{error} is missing" if isinstance(error, KeyError) else f"a label is malformed ({str(error)[:200]})"
        diagnostics.add_error(image_annotations.source, prefix + message, "Correct the label, or export it again.")


def check_box_count(box_count: int) -> None:
    if box_count > MAX_BOX_COUNT:
        raise LabelError(
            f"{box_count:,} boxes in one image; the limit is {MAX_BOX_COUNT:,}", "Split the image into tiles."
        )


def parse_number(value: Any, description: str = "a coordinate") -> float:
    """Parse `value` as a finite number. Accept a decimal comma, which tools write under some locales."""
    try:
        number = float(value.replace(",", ".") if isinstance(value, str) else value)
    except TypeError, ValueError:
        number = math.nan
    if not abs(number) < 1e9:
        raise LabelError(f"{description} must be a number, but is {'missing' if value is None else repr(value)[:60]}")
    return number


def parse_image_size(width: Any, height: Any) -> tuple[int, int] | None:
    """Return None if `width` or `height` is 0 or empty, which tools write when they cannot open the image."""
    if any(side is None or not str(side).strip() for side in (width, height)):
        return None
    size = round(parse_number(width, "the width")), round(parse_number(height, "the height"))
    return size if min(size) > 0 else None


def parse_points(values: ArrayLike) -> NDArray[np.float64]:
    points = np.asarray(values, np.float64).reshape(-1, 2)
    if not len(points) or not (np.abs(points) < 1e9).all():
        raise LabelError("a shape has no points, or points that are not numbers")
    return points


def build_box_annotation(class_name: str, points: ArrayLike) -> Annotation:
    vertices = parse_points(points)
    return Annotation(class_name, (*vertices.min(0).tolist(), *vertices.max(0).tolist()))


def build_polygon_annotation(class_name: str, polygons: Sequence[ArrayLike]) -> Annotation:
    vertex_arrays = [parse_points(polygon) for polygon in polygons]
    mask = [vertices.ravel().tolist() for vertices in vertex_arrays if len(vertices) >= 3]
    return build_box_annotation(class_name, np.concatenate(vertex_arrays))._replace(mask=mask or None)


def build_rotated_box_annotation(class_name: str, box: Box, degrees: float) -> Annotation:
    """Rotate `box` clockwise about its center, as CVAT does in each of its exports."""
    x1, y1, x2, y2 = box
    if not degrees:
        return Annotation(class_name, box)
    return build_polygon_annotation(
        class_name, [rotate_points(build_rectangle_points(x1, y1, x2, y2), degrees, ((x1 + x2) / 2, (y1 + y2) / 2))]
    )


def is_prediction_score(score: Any) -> bool:
    """Return whether `score` is set and is not 1, which some tools write for manual labels."""
    return score is not None and score != "" and parse_number(score, "a score") != 1


def build_polyline_annotation(class_name: str, points: ArrayLike) -> Annotation:
    """Build a box of at least 4 x 4 pixels around `points`, because a point or a line has no area."""
    vertices = parse_points(points)
    center, half_size = (vertices.min(0) + vertices.max(0)) / 2, np.maximum(np.ptp(vertices, axis=0) / 2, 2)
    return build_box_annotation(class_name, [center - half_size, center + half_size])


def build_rectangle_points(x1: float, y1: float, x2: float, y2: float) -> NDArray[np.float64]:
    return np.array([[x1, y1], [x2, y1], [x2, y2], [x1, y2]], np.float64)


def build_ellipse_points(x: float, y: float, radius_x: float, radius_y: float) -> NDArray[np.float64]:
    angles = np.linspace(0, 2 * np.pi, 64, endpoint=False)
    return np.stack([x + radius_x * np.cos(angles), y + radius_y * np.sin(angles)], axis=1).round(4)


def rotate_points(points: NDArray[np.float64], degrees: float, pivot: tuple[float, float]) -> NDArray[np.float64]:
    """Rotate `points` about `pivot`, clockwise in image coordinates."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return np.asarray((points - pivot) @ np.array([[cos, sin], [-sin, cos]]) + pivot).round(4)
