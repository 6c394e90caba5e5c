"""Synthetic surface features: defects, and unlabeled distractors that resemble them."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from castscan.synthetic.surface import (
    FloatMap,
    Region,
    Surface,
    blur_map,
    compute_norm,
    generate_noise,
    rotate_coordinates,
    to_soft_mask,
)


@dataclass(frozen=True)
class Placement:
    """A feature's region on the surface. `x` and `y` are pixel offsets from its center, in a randomly rotated frame."""

    region: Region
    x: FloatMap
    y: FloatMap
    radius: float


@dataclass(frozen=True)
class FeatureType:
    """A defect class or a distractor. `draw` takes a strength in [0, 1] and returns the feature's mask."""

    draw: Callable[[Surface, Placement, float, Generator], NDArray[np.bool_]]
    radius_range: tuple[float, float]  # in pixels
    is_circular: bool = False
    clearance: float = 1.15  # the free distance required around its center, in radii


def allocate_placement(surface: Surface, radius: float, clearance: float, rng: Generator) -> Placement | None:
    """Sample a free location, and clear it in `surface.free_mask` so that later features avoid it."""
    # Half resolution is accurate enough, at a quarter of the cost.
    free_distance = cv2.distanceTransform(np.ascontiguousarray(surface.free_mask[::2, ::2]), cv2.DIST_L2, 3) * 2
    candidate_indices = np.flatnonzero(free_distance > radius * clearance)
    if not len(candidate_indices):
        return None
    row, column = divmod(int(rng.choice(candidate_indices)), free_distance.shape[1])
    x, y = 2 * column + rng.random(), 2 * row + rng.random()
    cv2.circle(surface.free_mask, (int(x), int(y)), int(radius * 1.3 + 4), (0,), cv2.FILLED)
    region, dx, dy = surface.get_region(x, y, radius * 1.7 + 4)
    return Placement(region, *rotate_coordinates(dx, dy, rng.uniform(0, 2 * math.pi)), radius)


def _generate_blob_sdf(placement: Placement, aspect_ratio: float, amplitude: float, rng: Generator) -> FloatMap:
    """Return the approximate signed distance to an ellipse with a perturbed radius. The shape stays connected."""
    angle = np.arctan2(placement.y / aspect_ratio, placement.x)
    perturbation = sum(np.cos(k * angle + rng.uniform(0, 7)) * rng.uniform(0.3, 1) / k**0.8 for k in range(2, 11))
    return compute_norm(placement.x, placement.y / aspect_ratio) - placement.radius * (1 + amplitude * perturbation)


def _draw_blowhole(surface: Surface, placement: Placement, strength: float, rng: Generator) -> NDArray[np.bool_]:
    sdf = _generate_blob_sdf(placement, rng.uniform(0.65, 0.9), 0.2, rng)
    cavity_mask = to_soft_mask(sdf, 1.6)
    depth = 2 + 3.5 * to_soft_mask(sdf + 3, 7) + 0.9 * generate_noise(rng, sdf.shape, 3.5)
    surface.height[placement.region] -= strength * cavity_mask * depth
    surface.albedo[placement.region] *= 1 - 0.68 * strength * cavity_mask
    return sdf < 0


def _draw_hole(surface: Surface, placement: Placement, strength: float, rng: Generator) -> NDArray[np.bool_]:
    sdf = compute_norm(placement.x, placement.y) - placement.radius
    pore_mask = to_soft_mask(sdf, 1.4)
    surface.height[placement.region] -= strength * 3 * to_soft_mask(sdf + 1.5, 3)
    surface.albedo[placement.region] *= 1 - 0.9 * strength * pore_mask
    surface.roughness[placement.region] *= 1 - 0.7 * strength * pore_mask
    return sdf < 0


def _draw_inclusion(surface: Surface, placement: Placement, strength: float, rng: Generator) -> NDArray[np.bool_]:
    sdf = _generate_blob_sdf(placement, rng.uniform(0.55, 0.85), 0.22, rng)
    dent_mask = to_soft_mask(sdf, 1.6)
    slag_mask = to_soft_mask(generate_noise(rng, sdf.shape, 3) - 0.45, 1.2) * to_soft_mask(sdf + 1.5, 1.5)
    surface.height[placement.region] -= (
        strength * dent_mask * (2.2 - 1.4 * slag_mask + 0.4 * generate_noise(rng, sdf.shape, 2))
    )
    surface.albedo[placement.region] *= 1 + strength * dent_mask * (1.15 * slag_mask - 0.55)
    surface.roughness[placement.region] *= 1 - 0.5 * strength * dent_mask
    return sdf < 0


def _draw_binder(surface: Surface, placement: Placement, strength: float, rng: Generator) -> NDArray[np.bool_]:
    distance = compute_norm(placement.x, placement.y)
    dent_mask = to_soft_mask(distance - placement.radius, 3)
    surface.height[placement.region] -= (
        strength * 0.16 * placement.radius * np.maximum(1 - (distance / placement.radius) ** 2, 0)
    )
    surface.albedo[placement.region] *= 1 - 0.33 * strength * dent_mask
    surface.roughness[placement.region] *= 1 - 0.85 * strength * dent_mask
    return distance < placement.radius


def _draw_cold_lap(surface: Surface, placement: Placement, strength: float, rng: Generator) -> NDArray[np.bool_]:
    relative_x = placement.x / placement.radius
    seam_y = placement.radius * (
        rng.uniform(0.25, 0.5) * (relative_x**2 - 0.4) + 0.07 * np.sin(relative_x * 4 + rng.uniform(0, 7))
    )
    offset = placement.y - seam_y
    sdf = np.maximum(
        np.abs(offset) - rng.uniform(2, 2.8) * (1 - 0.55 * relative_x**2), np.abs(placement.x) - placement.radius
    )
    # One metal front solidified over the other, so the seam has a ridge on one side.
    ridge_mask = to_soft_mask(np.abs(offset - 4) - 2, 5) * to_soft_mask(np.abs(placement.x) - placement.radius + 4, 8)
    surface.height[placement.region] += strength * (0.9 * ridge_mask - 1.2 * to_soft_mask(sdf, 3))
    surface.albedo[placement.region] *= 1 - 0.7 * strength * to_soft_mask(sdf, 1.8)
    return sdf < 0


def _draw_shrinkage(surface: Surface, placement: Placement, strength: float, rng: Generator) -> NDArray[np.bool_]:
    sdf = _generate_blob_sdf(placement, rng.uniform(0.6, 0.95), 0.16, rng)
    porosity = to_soft_mask(sdf, 2) * (0.35 + 0.65 * to_soft_mask(generate_noise(rng, sdf.shape, 2.6) - 0.1, 0.7))
    surface.height[placement.region] -= strength * 1.4 * porosity
    surface.albedo[placement.region] *= 1 - 0.8 * strength * porosity
    return sdf < 0


def _draw_stain(surface: Surface, placement: Placement, strength: float, rng: Generator) -> NDArray[np.bool_]:
    sdf = _generate_blob_sdf(placement, rng.uniform(0.4, 0.9), 0.25, rng)
    surface.albedo[placement.region] *= 1 - 0.15 * strength * to_soft_mask(sdf, placement.radius * 0.8)
    return sdf < 0


def _draw_scuff(surface: Surface, placement: Placement, strength: float, rng: Generator) -> NDArray[np.bool_]:
    sdf = np.abs(placement.y - rng.uniform(-0.008, 0.008) * placement.x**2) - 0.6
    line_mask = to_soft_mask(sdf, 1.5) * to_soft_mask(np.abs(placement.x) - placement.radius, placement.radius)
    surface.albedo[placement.region] *= 1 + 0.3 * strength * line_mask
    return line_mask > 0.5


def _draw_cavity_number(surface: Surface, placement: Placement, strength: float, rng: Generator) -> NDArray[np.bool_]:
    text = f"{rng.choice(list('ABCEHKR'))}{rng.integers(1, 10)}"
    text_bitmap = np.zeros((64, 64), np.uint8)
    cv2.putText(text_bitmap, text, (10, 42), cv2.FONT_HERSHEY_SIMPLEX, 1.0, (255,), 2, cv2.LINE_AA)
    scale = 22 / placement.radius
    text_mask = cv2.remap(
        text_bitmap.astype(np.float32) / 255, placement.x * scale + 32, placement.y * scale + 32, cv2.INTER_LINEAR
    )
    blurred_mask = blur_map(text_mask, 0.7)
    surface.height[placement.region] += 1.6 * strength * blurred_mask
    surface.roughness[placement.region] *= 1 - 0.6 * blurred_mask
    return text_mask > 0.5


def _draw_ejector_mark(surface: Surface, placement: Placement, strength: float, rng: Generator) -> NDArray[np.bool_]:
    sdf = compute_norm(placement.x, placement.y) - placement.radius
    surface.height[placement.region] -= 0.8 * strength * to_soft_mask(sdf, 2)
    surface.roughness[placement.region] *= 1 - 0.4 * to_soft_mask(sdf, 2)
    return sdf < 0


SAND_DEFECTS = {
    "blow": FeatureType(_draw_blowhole, (13, 20)),
    "hole": FeatureType(_draw_hole, (5, 8.5), is_circular=True, clearance=1.4),
    "inclusion": FeatureType(_draw_inclusion, (10, 16)),
    "binder": FeatureType(_draw_binder, (9, 14), is_circular=True, clearance=1.25),
}
DIE_DEFECTS = {
    "cold_lap": FeatureType(_draw_cold_lap, (16, 28), clearance=1),
    "shrinkage": FeatureType(_draw_shrinkage, (11, 19)),
}
_WEAR_DISTRACTORS = (
    FeatureType(_draw_stain, (12, 26), clearance=0.3),
    FeatureType(_draw_scuff, (10, 24), clearance=0.5),
)
SAND_DISTRACTORS = (FeatureType(_draw_cavity_number, (12, 15)), *_WEAR_DISTRACTORS, *_WEAR_DISTRACTORS)
DIE_DISTRACTORS = (
    *[FeatureType(_draw_ejector_mark, (7, 9))] * 3,
    FeatureType(_draw_cavity_number, (10, 13)),
    *_WEAR_DISTRACTORS,
)
