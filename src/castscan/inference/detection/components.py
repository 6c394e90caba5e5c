"""Detections from a segmentation map's connected components, for long or diffuse defects that no single cell spans."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from castscan.structures.defects import Defects

_MASK_THRESHOLD = 0.45
_SCORE_SCALE = 0.55  # maps a component's mean probability to the scale of detection scores
_UPSAMPLED_STRIDE = 2  # pixels; the map is upsampled to this, so that a box need not end at a cell's edge


def find_components(segmentation_map: NDArray[np.float32], stride: int) -> Defects:
    """`segmentation_map` is classes x rows x columns, with a cell every `stride` pixels."""
    boxes, labels, scores = [], [], []
    upsample_factor = stride // _UPSAMPLED_STRIDE
    for label, class_map in enumerate(segmentation_map):
        for x, y, width, height in map(cv2.boundingRect, _find_outer_contours(_convert_to_mask(class_map))):
            left, top = max(0, x - 1), max(0, y - 1)
            upsampled = cv2.resize(
                class_map[top : y + height + 1, left : x + width + 1], None, fx=upsample_factor, fy=upsample_factor
            )
            mask = _convert_to_mask(upsampled)
            if not (contours := _find_outer_contours(mask)):
                continue
            if len(contours) > 1:
                mask = max((_extract_component(mask, contour) for contour in contours), key=cv2.countNonZero)
            x, y, width, height = cv2.boundingRect(mask)
            x1, y1 = left * stride + x * _UPSAMPLED_STRIDE, top * stride + y * _UPSAMPLED_STRIDE
            boxes.append((x1, y1, x1 + width * _UPSAMPLED_STRIDE, y1 + height * _UPSAMPLED_STRIDE))
            labels.append(label)
            scores.append(_SCORE_SCALE * cv2.mean(upsampled, mask)[0])
    return Defects.from_arrays(boxes, labels, scores)


def _convert_to_mask(probabilities: NDArray[Any]) -> NDArray[np.uint8]:
    return (probabilities > _MASK_THRESHOLD).view(np.uint8)


def _find_outer_contours(mask: NDArray[np.uint8]) -> list[NDArray[Any]]:
    """Return one contour per component. Component labeling is ten times slower, and wakes OpenCV's thread pool."""
    contours, _ = cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    # A hole's contour has the opposite orientation.
    return [contour for contour in contours if cv2.contourArea(contour, oriented=True) <= 0]


def _extract_component(mask: NDArray[np.uint8], contour: NDArray[Any]) -> NDArray[np.uint8]:
    _, filled, _, _ = cv2.floodFill(mask.copy(), None, contour[0, 0].tolist(), (2,), flags=8)
    return np.asarray(filled == 2).view(np.uint8)
