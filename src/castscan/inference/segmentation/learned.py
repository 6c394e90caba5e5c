"""Segment a box with a small per-cell network, whose weights are fitted to a class's ground-truth masks.

Thresholding fails where a defect has low contrast or differs only in texture. This falls back on a shape prior.
"""

from collections.abc import Sequence

import numpy as np

from castscan.errors import CastscanError
from castscan.images import Image
from castscan.inference.segmentation.crop import Crop, extract_crop
from castscan.inference.segmentation.features import FEATURE_COUNT, GRID_MARGIN, GRID_SIZE, CellArray, compute_features
from castscan.inference.segmentation.polygons import Box, Polygon, find_contours

# The fixed output layer. The first hidden unit is linear and the others use abs(), which together are as expressive
# as ReLUs, in a sixth of the time.
OUTPUT_WEIGHTS = np.array([1, *[0.5, -0.5] * 4], np.float32)
WEIGHT_COUNT = len(OUTPUT_WEIGHTS) * FEATURE_COUNT
_BATCH_SIZE = 16  # a batch's features fit in the CPU cache


def extract_grid_crop(image: Image, box: Box) -> Crop:
    return extract_crop(image, box, GRID_SIZE, GRID_SIZE, GRID_MARGIN)


def predict_polygons(crops: Sequence[Crop], weights: Sequence[list[float]]) -> list[Polygon | None]:
    """`weights` holds each crop's class weights. Crops are batched, because call overhead dominates the time."""
    if any(len(crop_weights) != WEIGHT_COUNT for crop_weights in weights):
        raise CastscanError(
            f"outlines.weights in model.json must have {WEIGHT_COUNT} values per class; release the model again"
        )
    polygons: list[Polygon | None] = []
    for offset in range(0, len(crops), _BATCH_SIZE):
        batch = slice(offset, offset + _BATCH_SIZE)
        hidden_weights = np.array(weights[batch], np.float32).reshape(-1, len(OUTPUT_WEIGHTS), FEATURE_COUNT)
        preactivations = hidden_weights @ compute_features(crops[batch])
        for mask in (compute_logits(preactivations) > 0).reshape(-1, GRID_SIZE, GRID_SIZE):
            polygons.append(contours[0] + GRID_MARGIN if (contours := find_contours(mask, 1)) else None)
    return polygons


def compute_logits(preactivations: CellArray) -> CellArray:
    """Map `preactivations` (defects × hidden units × cells) to each cell's foreground logit."""
    activations = np.abs(preactivations)
    activations[:, 0] = preactivations[:, 0]
    return np.asarray(OUTPUT_WEIGHTS @ activations)
