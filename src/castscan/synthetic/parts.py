"""Two types of defect-free casting, with random proportions. An `sdf` is a signed distance field, negative inside."""

import math

import cv2
import numpy as np
from numpy.random import Generator

from castscan.synthetic.surface import (
    FloatMap,
    Surface,
    blend_in_place,
    compute_norm,
    compute_smooth_union,
    generate_noise,
    rotate_coordinates,
    to_soft_mask,
)


def generate_bearing_housing(rng: Generator, size: int) -> Surface:
    """Generate a sand casting: a dished flange with a rim, bolt lugs, ribs, an outlet and a bored hub."""
    radius = size * rng.uniform(0.35, 0.4)
    x, y = _generate_part_coordinates(rng, size, rng.uniform(0, 2 * math.pi))
    r = compute_norm(x, y)

    lug_count = int(rng.integers(3, 7))
    radial, tangential = _to_sector_coordinates(x, y, r, lug_count, 0)
    bolt_distance = compute_norm(radial - radius * 1.05, tangential)
    lug_radius = radius * rng.uniform(0.12, 0.15)
    outlet_x, outlet_y = rotate_coordinates(x, y, math.pi / lug_count)
    outlet_radius, outlet_offset = radius * rng.uniform(0.14, 0.22), radius * rng.uniform(-0.15, 0.15)
    outlet_sdf = _compute_rounded_box_sdf(
        outlet_x - radius * 0.96, outlet_y - outlet_offset, radius * 0.19, outlet_radius, 3
    )
    part_sdf = compute_smooth_union(
        compute_smooth_union(r - radius, bolt_distance - lug_radius, 12), outlet_sdf, 10
    ) + 0.25 * generate_noise(rng, r.shape, 7)

    hub_radius = radius * rng.uniform(0.24, 0.34)
    rim_radius = radius * rng.uniform(0.85, 0.9)
    radial, tangential = _to_sector_coordinates(x, y, r, int(rng.integers(2, 5)), rng.uniform(0, math.pi))
    rib_sdf = np.abs(tangential) - rng.uniform(2.5, 4.5)
    height = 8 + rng.uniform(6, 14) * (1 - np.minimum(r / radius, 1) ** 2)
    blend_in_place(height, 27 - 11 * r / radius, to_soft_mask(rib_sdf, 6) * to_soft_mask(r - rim_radius, 6))
    blend_in_place(height, 17, to_soft_mask(rim_radius - r, 8))
    pipe_profile = np.sqrt(np.maximum(1 - ((outlet_y - outlet_offset) / (outlet_radius + 2)) ** 2, 0))
    height = -compute_smooth_union(
        -height, -(13 + 0.75 * outlet_radius * pipe_profile) * to_soft_mask(outlet_sdf, 10), 3
    )
    blend_in_place(height, 32, to_soft_mask(r - hub_radius - 3, 10))

    bore_radius = hub_radius * rng.uniform(0.48, 0.68)
    surface = _build_surface(
        height,
        part_sdf,
        np.maximum(np.maximum(r - rim_radius + 4, hub_radius + 8 - r), 3 - np.minimum(rib_sdf, outlet_sdf)),
    )
    _add_machined_face(surface, r, to_soft_mask(r - hub_radius + 2, 1.5), rng)
    _add_machined_face(surface, bolt_distance, to_soft_mask(bolt_distance - lug_radius * 0.8, 1.5), rng)
    _add_through_hole(surface, r, bore_radius)
    _add_through_hole(surface, bolt_distance, lug_radius * 0.42)
    return surface


def generate_camera_case(rng: Generator, size: int) -> Surface:
    """Generate a die casting: a walled tray with screw bosses, a partition, cooling fins and a lens bore."""
    half_width, half_height = size * rng.uniform(0.39, 0.44), size * rng.uniform(0.31, 0.38)
    x, y = _generate_part_coordinates(rng, size, rng.uniform(-0.16, 0.16) + math.pi / 2 * int(rng.integers(4)))
    part_sdf = _compute_rounded_box_sdf(x, y, half_width, half_height, size * rng.uniform(0.04, 0.08))
    screw_distance = compute_norm(np.abs(x) - half_width * 0.87, np.abs(y) - half_height * 0.84)
    lens_distance = compute_norm(x - half_width * rng.uniform(0.25, 0.45), y - half_height * rng.uniform(-0.3, 0.3))
    mount_radius = size * rng.uniform(0.09, 0.13)
    partition_x = -half_width * rng.uniform(0.55, 0.7)
    wall_sdf = compute_smooth_union(
        compute_smooth_union(-part_sdf - size * 0.028, screw_distance - size * 0.037, 10),
        np.abs(x - partition_x) - 2.5,
        7,
    )
    fin_pitch = rng.uniform(13, 20)
    fin_sdf = np.maximum(np.abs(y % fin_pitch - fin_pitch / 2) - 2, x - partition_x)

    height = 8 + 6 * to_soft_mask(fin_sdf, 4)
    blend_in_place(height, 21, to_soft_mask(wall_sdf, 6))
    blend_in_place(height, 25, to_soft_mask(lens_distance - mount_radius, 8))
    surface = _build_surface(
        height, part_sdf, np.maximum(np.maximum(4 - wall_sdf, mount_radius + 5 - lens_distance), partition_x - x)
    )
    surface.roughness *= 0.7  # a steel die leaves a smoother surface than a sand mold
    _add_machined_face(surface, lens_distance, to_soft_mask(lens_distance - mount_radius + 4, 1.5), rng)
    _add_machined_face(surface, screw_distance, to_soft_mask(screw_distance - size * 0.028, 1.5), rng)
    _add_through_hole(surface, lens_distance, mount_radius * rng.uniform(0.55, 0.7))
    _add_through_hole(surface, screw_distance, size * 0.013)
    return surface


def _generate_part_coordinates(rng: Generator, size: int, angle: float) -> tuple[FloatMap, FloatMap]:
    """Return each pixel's coordinates in the frame of a part that is rotated by `angle` and slightly off center."""
    axis = np.arange(size, dtype=np.float32) - size / 2
    x_offset, y_offset = (rng.uniform(-0.025, 0.025) * size for _ in range(2))
    return rotate_coordinates(axis[None, :] - x_offset, axis[:, None] - y_offset, angle)


def _to_sector_coordinates(
    x: FloatMap, y: FloatMap, r: FloatMap, sector_count: int, start_angle: float
) -> tuple[FloatMap, FloatMap]:
    """Return radial and tangential coordinates relative to the nearest of `sector_count` evenly spaced rays."""
    sector_position = (np.arctan2(y, x) - start_angle) * (sector_count / (2 * math.pi))
    angle = (sector_position - np.rint(sector_position)) * (2 * math.pi / sector_count)
    return r * np.cos(angle), r * np.sin(angle)


def _compute_rounded_box_sdf(
    x: FloatMap, y: FloatMap, half_width: float, half_height: float, corner_radius: float
) -> FloatMap:
    dx, dy = np.abs(x) - (half_width - corner_radius), np.abs(y) - (half_height - corner_radius)
    return compute_norm(np.maximum(dx, 0), np.maximum(dy, 0)) + np.minimum(np.maximum(dx, dy), 0) - corner_radius


def _build_surface(height: FloatMap, part_sdf: FloatMap, free_area_sdf: FloatMap) -> Surface:
    """Clip `height` to `part_sdf` and round its edge. Features can be placed where `free_area_sdf` is negative."""
    alpha = to_soft_mask(part_sdf, 1.5)
    height = (height - 6 * np.clip(1 + part_sdf / 6, 0, 1) ** 2) * alpha
    free_mask = cv2.copyMakeBorder((free_area_sdf < 0)[1:-1, 1:-1].astype(np.uint8), 1, 1, 1, 1, cv2.BORDER_CONSTANT)
    return Surface(height, np.ones_like(height), np.ones_like(height), alpha, np.asarray(free_mask, np.uint8))


def _add_machined_face(surface: Surface, r: FloatMap, face_mask: FloatMap, rng: Generator) -> None:
    """Make `face_mask` bright and smooth, with concentric tool marks. `r` is the distance from the lathe axis."""
    is_on_face = face_mask > 0
    rings = np.sin(r[is_on_face] * rng.uniform(1.8, 2.4)) + 0.6 * np.sin(r[is_on_face] * rng.uniform(0.6, 1.1))
    surface.roughness[is_on_face] *= 1 - 0.88 * face_mask[is_on_face]
    surface.albedo[is_on_face] *= 1 + face_mask[is_on_face] * (0.22 + 0.04 * rings)
    surface.height[is_on_face] += 0.05 * face_mask[is_on_face] * rings


def _add_through_hole(surface: Surface, r: FloatMap, radius: float) -> None:
    is_near_hole = r < radius + 3
    hole_mask = to_soft_mask(r[is_near_hole] - radius, 1.5)
    surface.height[is_near_hole] = (surface.height[is_near_hole] - 0.8 * (radius + 3 - r[is_near_hole])) * (
        1 - hole_mask
    )
    surface.alpha[is_near_hole] *= 1 - hole_mask
