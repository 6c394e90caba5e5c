"""The turbocharger study's three segmentation methods. Each returns a polygon in crop coordinates, or None."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from castscan.images import Image
from castscan.inference.segmentation.crop import Crop, extract_crop
from castscan.inference.segmentation.polygons import Box, Polygon, find_contours, make_circle

CROP_SIZE_RANGE = (32, 128)  # the box's longer side is resized into this range, so that one kernel suits every size
_MORPHOLOGY_KERNEL = np.ones((3, 3), np.uint8)
_SHARPEN_KERNEL = np.array([[0, -1, 0], [-1, 5, -1], [0, -1, 0]], np.float32)  # the image minus its Laplacian


def extract_isotropic_crop(image: Image, box: Box) -> Crop:
    """Use square cells, so that circles stay circular."""
    width, height = box[2] - box[0], box[3] - box[1]
    crop_size = min(max(width, height, CROP_SIZE_RANGE[0]), CROP_SIZE_RANGE[1])
    scale = crop_size / max(width, height)
    return extract_crop(image, box, max(round(width * scale), 2), max(round(height * scale), 2), round(crop_size / 8))


def find_otsu_contour(crop: Crop) -> Polygon | None:
    bright_mask = cv2.threshold(_normalize_contrast(crop), 0, 1, cv2.THRESH_BINARY | cv2.THRESH_OTSU)[1]
    # The foreground is the side of the threshold that is more frequent in the box than around it.
    mask = bright_mask if bright_mask[crop.box_slices].mean() > bright_mask.mean() else 1 - bright_mask
    mask = cv2.morphologyEx(
        cv2.morphologyEx(mask, cv2.MORPH_CLOSE, _MORPHOLOGY_KERNEL), cv2.MORPH_OPEN, _MORPHOLOGY_KERNEL
    )
    # Include half of the margin, because a detector's box may be slightly too small.
    inset = crop.margin // 2
    contours = find_contours(mask[inset:-inset, inset:-inset], 1)
    return contours[0] + inset if contours else None


def fit_enclosing_circle(crop: Crop) -> Polygon | None:
    if (polygon := find_otsu_contour(crop)) is None:
        return None
    (x, y), radius = cv2.minEnclosingCircle(polygon)
    return make_circle(x, y, radius)


def fit_hough_circle(crop: Crop) -> Polygon | None:
    gray = cv2.GaussianBlur(cv2.filter2D(_normalize_contrast(crop), -1, _SHARPEN_KERNEL), (5, 5), 0)
    height, width = crop.gray[crop.box_slices].shape
    # OpenCV's transform runs Canny itself, with param1 as the upper threshold.
    circles = cv2.HoughCircles(
        gray,
        cv2.HOUGH_GRADIENT,
        dp=1,
        minDist=max(height, width),
        param1=160,
        param2=6,
        minRadius=round(0.33 * min(height, width)),
        maxRadius=round(0.62 * max(height, width)),
    )
    if circles is None:
        return None
    x, y, radius = circles[0, 0].tolist()
    return make_circle(x + 0.5, y + 0.5, radius)  # OpenCV's pixel centers have integer coordinates


def _normalize_contrast(crop: Crop) -> NDArray[Any]:
    blurred = cv2.GaussianBlur(crop.gray, (3, 3), 0)
    return cv2.normalize(blurred, blurred, 0, 255, cv2.NORM_MINMAX)
