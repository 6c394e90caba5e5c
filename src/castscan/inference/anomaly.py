"""Compute an image-level anomaly score with a large backbone that was not trained on the project's images."""

import math
from itertools import product
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from castscan.images import Pixels
from castscan.inference.detection.tiling import require_finite
from castscan.model_card import ANOMALY_MODEL_FILENAME
from castscan.structures.record import AnomalyRegion

MAX_TILE_SIZE = 644  # attention cost is quadratic in the tile's area
_TILE_OVERLAP = 42  # so that a small defect on a seam is fully contained in one tile
_ILLUMINATION_SIGMA = 40  # pixels; slower brightness changes are attributed to the lighting
_DOWNSAMPLE_FACTOR = 4  # a blur this wide is slow at full resolution
_TARGET_GRAY, _ILLUMINATION_OFFSET = 120, 8  # the offset avoids amplifying sensor noise in a black background


class Tile(NamedTuple):
    left: int
    top: int
    width: int
    height: int


def compute_tiles(width: int, height: int) -> list[Tile]:
    """Cover an image with the minimum number of equally sized tiles."""
    return [
        Tile(x, y, tile_width, tile_height)
        for (y, tile_height), (x, tile_width) in product(_compute_tile_ranges(height), _compute_tile_ranges(width))
    ]


def normalize_illumination(tile: Pixels) -> Pixels:
    """Divide `tile` by its local brightness, so that a defect's appearance is invariant to shadow and glare."""
    gray = tile.mean(axis=2, dtype=np.float32)
    downsampled = cv2.resize(
        gray, [math.ceil(length / _DOWNSAMPLE_FACTOR) for length in gray.shape[::-1]], interpolation=cv2.INTER_AREA
    )
    illumination = cv2.resize(
        cv2.GaussianBlur(downsampled, (0, 0), _ILLUMINATION_SIGMA / _DOWNSAMPLE_FACTOR), gray.shape[::-1]
    )
    return np.asarray(
        (tile * (_TARGET_GRAY / (illumination[..., None] + _ILLUMINATION_OFFSET))).round().clip(0, 255),
        np.uint8,
        order="C",
    )


class AnomalyModel:
    def __init__(self, model_directory: Path, device: str) -> None:
        from castscan.inference.runtimes.onnx import open_session

        self._session = open_session(model_directory / ANOMALY_MODEL_FILENAME, device)

    def find_anomaly(self, pixels: Pixels) -> AnomalyRegion:
        """Return the highest-scoring region, regardless of class. `pixels` is the detector's preprocessed input."""
        regions = (self._score_tile(pixels, tile) for tile in compute_tiles(pixels.shape[1], pixels.shape[0]))
        return max(regions, key=lambda region: (region["score"], region["box"]))

    def _score_tile(self, pixels: Pixels, tile: Tile) -> AnomalyRegion:
        inputs = normalize_illumination(pixels[tile.top : tile.top + tile.height, tile.left : tile.left + tile.width])
        ((anomaly_map,),) = self._session.run(None, {"pixels": inputs[None]})
        require_finite(anomaly_map)
        row, column = np.unravel_index(anomaly_map.argmax(), anomaly_map.shape)
        # The box covers the highest-scoring cell and its neighbors.
        fractions = (np.array([[column - 1, row - 1], [column + 2, row + 2]]) / anomaly_map.shape[::-1]).clip(0, 1)
        corners = fractions * (tile.width, tile.height) + (tile.left, tile.top)
        return AnomalyRegion(score=float(anomaly_map[row, column]), box=corners.ravel().tolist())


def _compute_tile_ranges(length: int) -> list[tuple[int, int]]:
    tile_count = max(1, math.ceil((length - _TILE_OVERLAP) / (MAX_TILE_SIZE - _TILE_OVERLAP)))
    size = math.ceil((length - _TILE_OVERLAP) / tile_count) + _TILE_OVERLAP
    return [(offset, size) for offset in np.linspace(0, length - size, tile_count).round().astype(int).tolist()]
