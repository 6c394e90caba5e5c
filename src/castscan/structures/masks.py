"""Convert between COCO segmentations (polygons or RLE) and binary masks."""

import cv2
import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_masks

from castscan.structures.defects import Mask


def decode_mask(mask: Mask, region: tuple[int, int, int, int]) -> NDArray[np.bool_]:
    """Rasterize `mask` within `region` (x1, y1, x2, y2), which must lie inside the image."""
    x1, y1, x2, y2 = region
    if isinstance(mask, dict):
        return np.asarray(coco_masks.decode(mask)[y1:y2, x1:x2] > 0)
    polygons = [(np.reshape(polygon, (-1, 2)) - (x1, y1)).ravel().tolist() for polygon in mask if len(polygon) >= 6]
    if not polygons or x2 <= x1 or y2 <= y1:
        return np.zeros((max(0, y2 - y1), max(0, x2 - x1)), bool)
    return np.ascontiguousarray(
        coco_masks.decode(coco_masks.merge(coco_masks.frPyObjects(polygons, y2 - y1, x2 - x1))) > 0
    )


def encode_mask(binary_mask: NDArray[np.bool_]) -> Mask:
    """Encode a full-image `binary_mask` as compressed RLE."""
    rle = coco_masks.encode(np.asfortranarray(binary_mask, np.uint8))
    return {"size": list(binary_mask.shape), "counts": rle["counts"].decode()}


def convert_to_polygons(mask: Mask | None) -> list[list[float]]:
    """Convert `mask` for label formats without RLE. Contours follow the outer edges of the pixels."""
    if not isinstance(mask, dict):
        return mask or []
    x, y, width, height = (int(value) for value in coco_masks.toBbox(mask))
    upsampled = decode_mask(mask, (x, y, x + width, y + height)).repeat(2, 0).repeat(2, 1)
    contours, _ = cv2.findContours(upsampled.astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    polygons = [(contour[:, 0] + 1) // 2 + np.array([x, y], float) for contour in contours]
    return [polygon[(polygon != np.roll(polygon, 1, 0)).any(1)].ravel().tolist() for polygon in polygons]
