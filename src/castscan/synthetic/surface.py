"""A part's surface as top-down 2D maps, and the signed distance and noise primitives that build it."""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

type FloatMap = NDArray[Any]  # float32, one value per pixel
type Region = tuple[slice, slice]


@dataclass
class Surface:
    height: FloatMap  # in pixels above the background plane
    albedo: FloatMap
    roughness: FloatMap  # 1 where shot-blasted, near 0 where machined
    alpha: FloatMap  # 1 on the part, 0 on the background
    free_mask: NDArray[np.uint8]  # 1 where a defect or a distractor can still be placed

    def get_region(self, x: float, y: float, radius: float) -> tuple[Region, FloatMap, FloatMap]:
        """Return the square within `radius` of (`x`, `y`), and its pixel centers' offsets from that point."""
        size = len(self.height)
        left, right, top, bottom = (
            min(max(int(edge), 0), size) for edge in (x - radius, x + radius + 1, y - radius, y + radius + 1)
        )
        dx = np.arange(left, right, dtype=np.float32) + np.float32(0.5 - x)
        dy = np.arange(top, bottom, dtype=np.float32) + np.float32(0.5 - y)
        return np.s_[top:bottom, left:right], dx[None, :], dy[:, None]


def generate_noise(rng: Generator, shape: tuple[int, ...], cell_size: float) -> FloatMap:
    """Generate value noise with a standard deviation near 1 and features of about `cell_size` pixels."""
    height, width = shape
    lattice = rng.standard_normal((int(height / cell_size) + 2, int(width / cell_size) + 2), np.float32)
    return cv2.resize(lattice, (width, height), interpolation=cv2.INTER_CUBIC)


def to_soft_mask(sdf: FloatMap, edge_width: float = 1.0) -> FloatMap:
    """Map a signed distance field to 1 where negative and 0 where positive, by smoothstep over `edge_width` pixels."""
    ramp = np.clip(0.5 - sdf / np.float32(edge_width), 0, 1)
    return ramp * ramp * (3 - 2 * ramp)


def blur_map(values: FloatMap, sigma: float) -> FloatMap:
    return cv2.GaussianBlur(values, (0, 0), sigma)


def blend_in_place(values: FloatMap, target: FloatMap | float, weights: FloatMap) -> None:
    values += (target - values) * weights


def compute_norm(x: FloatMap, y: FloatMap) -> FloatMap:
    return np.sqrt(x * x + y * y)


def rotate_coordinates(x: FloatMap, y: FloatMap, angle: float) -> tuple[FloatMap, FloatMap]:
    cos, sin = np.float32(np.cos(angle)), np.float32(np.sin(angle))
    return x * cos + y * sin, y * cos - x * sin


def compute_smooth_union(first_sdf: FloatMap, second_sdf: FloatMap, fillet_size: float) -> FloatMap:
    """Return the union of two signed distance fields, with the fillet that a mold leaves."""
    overlap = np.maximum(fillet_size - np.abs(first_sdf - second_sdf), 0)
    return np.minimum(first_sdf, second_sdf) - overlap * overlap / (4 * fillet_size)
