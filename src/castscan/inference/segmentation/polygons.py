"""Convert masks to polygons, and measure polygons. A pixel's center is at (column + 0.5, row + 0.5)."""

import math
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

type Polygon = NDArray[np.float32]  # N x 2
type Box = tuple[float, float, float, float]

_UPSAMPLE_AFFINE = np.array([[2.0, 0, 1], [0, 2, 1]])
_CIRCLE_ANGLES = np.linspace(0, 2 * math.pi, 32, endpoint=False)
_UNIT_CIRCLE = np.stack([np.cos(_CIRCLE_ANGLES), np.sin(_CIRCLE_ANGLES)], axis=1)


def make_circle(x: float, y: float, radius: float) -> Polygon:
    return np.asarray(_UNIT_CIRCLE * radius + (x, y), np.float32)


def convert_box_to_polygon(box: Box) -> Polygon:
    x1, y1, x2, y2 = box
    return np.array([(x1, y1), (x2, y1), (x2, y2), (x1, y2)], np.float32)


def find_contours(mask: NDArray[Any], max_count: int | None = None) -> list[Polygon]:
    """Return each component's outer contour, largest first. It runs between foreground and background pixels."""
    # OpenCV traces the centers of the boundary pixels, which erodes the region by half a pixel. So the mask is
    # interpolated at half-pixel steps, and thresholded at 0.5.
    height, width = mask.shape
    upsampled = cv2.warpAffine(mask * np.uint8(4), _UPSAMPLE_AFFINE, (2 * width + 1, 2 * height + 1))
    contours, _ = cv2.findContours((upsampled > 1).view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    largest = sorted(contours, key=cv2.contourArea, reverse=True)[:max_count] if len(contours) > 1 else contours
    return [np.multiply(contour[:, 0], 0.5, dtype=np.float32) for contour in largest]


def simplify_polygon(polygon: Polygon) -> Polygon:
    """Remove the vertices that displace the contour by less than 0.1 pixel."""
    simplified = np.asarray(cv2.approxPolyDP(polygon, 0.1, closed=True)[:, 0], np.float32)
    return simplified if len(simplified) >= 3 else polygon


def measure_polygon(polygon: Polygon, area: float | None = None) -> dict[str, float]:
    """Return the sizes. Length and width are the maximum and minimum Feret (caliper) diameters."""
    hull = cv2.convexHull(polygon).view(np.complex64).ravel()
    closed_hull = np.concatenate([hull, hull[:1]])
    chords = closed_hull[:, None] - closed_hull
    lengths = np.abs(chords)
    # The minimum Feret diameter is perpendicular to an edge of the hull.
    heights = np.abs((chords[:, :-1] * chords.diagonal(1).conj()).imag).max(axis=0) / (lengths.diagonal(1) + 1e-9)
    return _build_sizes(cv2.contourArea(polygon) if area is None else area, lengths.max(), heights.min())


def measure_box(box: Box) -> dict[str, float]:
    width, height = max(box[2] - box[0], 0), max(box[3] - box[1], 0)
    return _build_sizes(width * height, max(width, height), min(width, height))


def _build_sizes(area: float, length: float, width: float) -> dict[str, float]:
    return {"area": area, "length": float(length), "width": float(width), "diameter": 2 * math.sqrt(area / math.pi)}
