"""Resample a box and its context to a small grayscale grid."""

import math
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from castscan.images import Image
from castscan.inference.segmentation.polygons import Box, Polygon

_EDGE_TOLERANCE = 3  # pixels


@dataclass(frozen=True)
class Crop:
    gray: NDArray[Any]  # uint8
    margin: int  # cells between the box and the grid's edge
    origin: tuple[float, float]  # of the grid, in image coordinates
    cell_size: tuple[float, float]  # width and height, in image pixels
    image_edge: tuple[int, int]  # per axis: -1 or 1 if the box touches only the low or only the high edge of the image

    @property
    def box_slices(self) -> tuple[slice, slice]:
        return np.s_[self.margin : -self.margin, self.margin : -self.margin]

    @property
    def box_size(self) -> tuple[float, float]:
        """Width and height, in image pixels."""
        row_count, column_count = self.gray.shape
        return self.cell_size[0] * (column_count - 2 * self.margin), self.cell_size[1] * (row_count - 2 * self.margin)

    def to_image_coordinates(self, polygon: Polygon) -> Polygon:
        (width, height), (x, y) = self.cell_size, self.origin
        return np.asarray(cv2.transform(polygon[None], np.array([[width, 0, x], [0, height, y]]))[0], np.float32)


def extract_crop(image: Image, box: Box, column_count: int, row_count: int, margin: int) -> Crop:
    """Resample `box`, which must lie within `image`, to a grid. Beyond the image, `margin` replicates its border."""
    cell_width, cell_height = (box[2] - box[0]) / column_count, (box[3] - box[1]) / row_count
    x, y = box[0] - margin * cell_width, box[1] - margin * cell_height
    column_count, row_count = column_count + 2 * margin, row_count + 2 * margin
    height, width = image.pixels.shape[:2]
    left, right, resized_width, step_x, offset_x = _compute_axis_sampling(
        x, cell_width, column_count, width, width / image.width
    )
    top, bottom, resized_height, step_y, offset_y = _compute_axis_sampling(
        y, cell_height, row_count, height, height / image.height
    )

    pixels: NDArray[Any] = image.pixels[top:bottom, left:right]
    if pixels.ndim == 3 and pixels.shape[2] == 3:
        pixels = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    if (resized_height, resized_width) != pixels.shape[:2]:
        pixels = cv2.resize(pixels, (resized_width, resized_height), interpolation=cv2.INTER_AREA)
    gray = cv2.warpAffine(
        pixels,
        np.array([[step_x, 0, offset_x], [0, step_y, offset_y]]),
        (column_count, row_count),
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REPLICATE,
    )
    edge_x = (box[2] > image.width - _EDGE_TOLERANCE) - (box[0] < _EDGE_TOLERANCE)
    edge_y = (box[3] > image.height - _EDGE_TOLERANCE) - (box[1] < _EDGE_TOLERANCE)
    return Crop(gray, margin, (x, y), (cell_width, cell_height), (edge_x, edge_y))


def _compute_axis_sampling(
    origin: float, cell_size: float, cell_count: int, pixel_count: int, decode_scale: float
) -> tuple[int, int, int, float, float]:
    """Return the source pixel range, its downsampled length, and the cells' step and offset after downsampling."""
    origin, cell_size = origin * decode_scale, cell_size * decode_scale
    start, end = max(math.floor(origin) - 1, 0), min(math.ceil(origin + cell_count * cell_size) + 1, pixel_count)
    resized_length = math.ceil((end - start) / cell_size) if cell_size > 1.5 else end - start
    scale = resized_length / (end - start)
    return start, end, resized_length, cell_size * scale, (origin + cell_size / 2 - start) * scale - 0.5
