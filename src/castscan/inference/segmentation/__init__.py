"""Segment detected defects, and measure their sizes."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from castscan.images import Image
from castscan.inference.segmentation.crop import Crop
from castscan.inference.segmentation.learned import extract_grid_crop, predict_polygons
from castscan.inference.segmentation.polygons import (
    Box,
    Polygon,
    convert_box_to_polygon,
    measure_box,
    measure_polygon,
    simplify_polygon,
)
from castscan.inference.segmentation.published import (
    extract_isotropic_crop,
    find_otsu_contour,
    fit_enclosing_circle,
    fit_hough_circle,
)
from castscan.model_card.segmentation import SegmentationCard
from castscan.params.measure import SegmentationMethod
from castscan.structures.defects import Defects
from castscan.structures.record import Defect

PUBLISHED_METHODS = {
    "contour": find_otsu_contour,
    "enclosing_circle": fit_enclosing_circle,
    "hough_circle": fit_hough_circle,
}
MIN_GRAY_RANGE = 4  # a crop with a smaller intensity range is treated as uniform
MIN_EXTENT_RATIO = 0.5  # of the box; a smaller polygon is a fragment, and would underestimate the defect's size


class SegmentationRequest(NamedTuple):
    box: Box
    method: SegmentationMethod
    weights: list[float]


def measure_defects(image: Image, defects: Defects, classes: Sequence[str], card: SegmentationCard) -> list[Defect]:
    """Segment and measure `defects`, in pixels of the full-size upright image, whatever its decoding scale."""
    class_names = [classes[label] for label in defects.labels.tolist()]
    requests = [
        SegmentationRequest((x1, y1, x2, y2), card.get_method(class_name), card.weights.get(class_name, []))
        for (x1, y1, x2, y2), class_name in zip(defects.boxes.tolist(), class_names, strict=True)
    ]
    records = []
    for class_name, score, rounded_box, (box, method, _), polygon in zip(
        class_names,
        defects.scores.tolist(),
        defects.round_boxes(),
        requests,
        segment_boxes(image, requests),
        strict=True,
    ):
        sizes = measure_box(box) if polygon is None else measure_polygon(polygon)
        points = convert_box_to_polygon(box) if polygon is None else simplify_polygon(polygon)
        record: Defect = {
            "class": class_name,
            "score": score,
            "box": rounded_box,
            "outline": points.astype(np.float64).round(2).tolist(),
            "outlined_by": "box" if polygon is None else method,
            "box_stands_in": polygon is None,
            "area": round(sizes["area"], 2),
            "length": round(sizes["length"], 2),
            "width": round(sizes["width"], 2),
            "diameter": round(sizes["diameter"], 2),
        }
        if mm_per_pixel := card.mm_per_pixel:
            record["area_mm2"] = _round_significant(sizes["area"] * mm_per_pixel * mm_per_pixel)
            record["length_mm"] = _round_significant(sizes["length"] * mm_per_pixel)
            record["width_mm"] = _round_significant(sizes["width"] * mm_per_pixel)
            record["diameter_mm"] = _round_significant(sizes["diameter"] * mm_per_pixel)
        records.append(record)
    return records


def segment_boxes(image: Image, requests: Sequence[SegmentationRequest]) -> list[Polygon | None]:
    """Return one polygon per request, or None where its method finds no region."""
    crops = {index: crop for index, request in enumerate(requests) if (crop := _extract_request_crop(image, request))}
    learned_indices = [index for index in crops if requests[index].method == "learned"]
    predictions = predict_polygons(
        [crops[index] for index in learned_indices], [requests[index].weights for index in learned_indices]
    )
    learned_polygons = dict(zip(learned_indices, predictions, strict=True))
    polygons: list[Polygon | None] = [None] * len(requests)
    for index, crop in crops.items():
        polygon = (
            learned_polygons[index] if index in learned_polygons else PUBLISHED_METHODS[requests[index].method](crop)
        )
        polygons[index] = None if polygon is None else _postprocess_polygon(polygon, crop, image)
    return polygons


def _extract_request_crop(image: Image, request: SegmentationRequest) -> Crop | None:
    if (box := clip_box(image, request.box)) is None:
        return None
    crop = extract_grid_crop(image, box) if request.method == "learned" else extract_isotropic_crop(image, box)
    min_gray, max_gray, _, _ = cv2.minMaxLoc(crop.gray)
    return crop if max_gray - min_gray >= MIN_GRAY_RANGE else None


def _postprocess_polygon(polygon: Polygon, crop: Crop, image: Image) -> Polygon | None:
    """Convert `polygon` from crop to image coordinates and clip it. Return None if it is a fragment of the box."""
    polygon = crop.to_image_coordinates(polygon)
    xs, ys = polygon.T.tolist()
    left, top, right, bottom = min(xs), min(ys), max(xs), max(ys)
    if left < 0 or top < 0 or right > image.width or bottom > image.height:
        polygon = polygon.clip(0, np.array([image.width, image.height], np.float32))
        (left, top), (right, bottom) = polygon.min(axis=0), polygon.max(axis=0)
    width, height = crop.box_size
    return polygon if right - left >= MIN_EXTENT_RATIO * width and bottom - top >= MIN_EXTENT_RATIO * height else None


def clip_box(image: Image, box: Box) -> Box | None:
    """Clip `box` to `image`. Return None if the result is less than one pixel wide or high."""
    x1, y1, x2, y2 = max(box[0], 0), max(box[1], 0), min(box[2], image.width), min(box[3], image.height)
    return (x1, y1, x2, y2) if x2 - x1 >= 1 and y2 - y1 >= 1 else None


def _round_significant(value: float) -> float:
    return float(f"{value:.5g}")
