"""A training image's defects as polygons, which any affine transform of the image can be applied to."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from castscan.dataset.manifest import Sample
from castscan.images import Pixels
from castscan.structures.defects import Mask
from castscan.structures.masks import decode_mask
from castscan.transforms.warping import Affine, Points, get_box_corners, transform_points


@dataclass(frozen=True)
class PolygonAnnotations:
    image_size: tuple[int, int]
    polygons: list[list[Points]]
    vertices: list[Points]  # each defect's polygons, concatenated
    boxes: NDArray[np.float32]
    labels: NDArray[np.int64]
    has_masks: bool  # for every defect

    def find_overlapping_defects(self, affine: Affine, output_size: tuple[int, int]) -> NDArray[np.intp]:
        """Return the indices of the defects whose transformed boxes may overlap `output_size` (width, height)."""
        centers = transform_points((self.boxes[:, :2] + self.boxes[:, 2:]).astype(np.float64) / 2, affine)
        half_extents = (self.boxes[:, 2:] - self.boxes[:, :2]) / 2 @ np.abs(affine[:, :2]).T
        output_center = np.divide(output_size, 2)
        return np.flatnonzero((np.abs(centers - output_center) < half_extents + output_center).all(axis=1))

    def render_mask(self, defect_indices: NDArray[np.intp], affine: Affine, output_size: tuple[int, int]) -> Pixels:
        """Rasterize `defect_indices` at half of `output_size`: 0 for background, label + 1 for a defect."""
        mask = np.zeros((output_size[1] // 2, output_size[0] // 2), np.uint8)
        for index in defect_indices:
            fixed_point_polygons = [
                (transform_points(polygon, affine) * 4 - 4).astype(np.int32) for polygon in self.polygons[index]
            ]
            cv2.fillPoly(mask, fixed_point_polygons, (int(self.labels[index]) + 1,), shift=3)
        return mask


def build_polygon_annotations(sample: Sample, image_size: tuple[int, int]) -> PolygonAnnotations:
    """Build the annotations of `sample`, scaled to `image_size` (width, height)."""
    scale = np.divide(image_size, (sample.width, sample.height))
    defects = sample.defects
    polygons = [
        [polygon * scale for polygon in _extract_polygons(box, mask, sample)]
        for box, mask in zip(defects.boxes, defects.masks, strict=True)
    ]
    vertices = [np.concatenate(defect_polygons) for defect_polygons in polygons]
    boxes = (defects.boxes * np.tile(scale, 2)).astype(np.float32)
    return PolygonAnnotations(image_size, polygons, vertices, boxes, defects.labels, all(defects.masks))


def _extract_polygons(box: NDArray[np.float32], mask: Mask | None, sample: Sample) -> list[Points]:
    """Return the contours of `mask`, rescaled to `box`, so that their bounds give the target box at any rotation."""
    contours: Sequence[ArrayLike] = mask if isinstance(mask, list) else []
    if isinstance(mask, dict):
        region = (int(box[0]), int(box[1]), min(sample.width, math.ceil(box[2])), min(sample.height, math.ceil(box[3])))
        contours, _ = cv2.findContours(
            decode_mask(mask, region).astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE
        )
    polygons = [np.reshape(contour, (-1, 2)).astype(np.float64) for contour in contours]
    points = np.concatenate([*polygons, np.empty((0, 2))])
    if len(points) < 3 or not np.ptp(points, axis=0).all():
        return [get_box_corners(box)]
    scale = (box[2:] - box[:2]) / np.ptp(points, axis=0)
    return [box[:2] + (polygon - points.min(axis=0)) * scale for polygon in polygons]
