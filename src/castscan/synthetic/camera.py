"""Renders a surface: shot-blast texture, lighting and sensor response."""

import math

import cv2
import numpy as np
from numpy.random import Generator

from castscan.images import Pixels
from castscan.synthetic.surface import FloatMap, Surface, blend_in_place, blur_map, compute_norm, generate_noise


def render_surface(surface: Surface, rng: Generator) -> Pixels:
    shape = surface.height.shape
    azimuth, elevation = rng.uniform(-2.9, -1.3), rng.uniform(0.8, 1.0)
    light_direction = (
        math.cos(azimuth) * math.cos(elevation),
        math.sin(azimuth) * math.cos(elevation),
        math.sin(elevation),
    )

    craters = np.abs(generate_noise(rng, shape, rng.uniform(2.2, 2.8)))
    bump_map = 0.2 * craters + 0.2 * generate_noise(rng, shape, 7)
    diffuse, specular = _compute_shading(surface.height + bump_map * surface.roughness * surface.alpha, light_direction)
    speckle = generate_noise(rng, shape, 1.2) * surface.roughness
    albedo_factor = 1 + 0.04 * generate_noise(rng, shape, 40) + 0.015 * generate_noise(rng, shape, 11) + 0.035 * speckle
    radiance = surface.albedo * albedo_factor
    ambient, direct = _compute_visibility(surface.height, light_direction)
    radiance *= 0.16 * ambient + direct * (0.36 * diffuse + 0.42 * specular * (1 + 0.3 * speckle))

    background = rng.uniform(0.1, 0.2) * (
        1 + 0.035 * generate_noise(rng, shape, 2) + 0.05 * generate_noise(rng, shape, 60)
    )
    blend_in_place(radiance, background * ambient * (0.45 + 0.55 * direct), 1 - surface.alpha)
    radiance = blur_map(radiance * _generate_light_falloff(len(radiance), azimuth, rng), 0.5)
    radiance += 0.006 * rng.standard_normal(shape, np.float32)
    # tanh models the sensor's highlight roll-off before clipping.
    return np.asarray(np.tanh(np.maximum(radiance, 0) * 1.1) * 255 + 0.5, np.uint8)


def _compute_shading(height: FloatMap, light_direction: tuple[float, float, float]) -> tuple[FloatMap, FloatMap]:
    """Return the diffuse and specular reflection of one directional light, for an overhead camera."""
    slope_x = cv2.Sobel(height, cv2.CV_32F, 1, 0, ksize=1, scale=0.5)
    slope_y = cv2.Sobel(height, cv2.CV_32F, 0, 1, ksize=1, scale=0.5)
    normal_z = 1 / np.sqrt(1 + slope_x * slope_x + slope_y * slope_y)
    xy_dot_product = -(slope_x * light_direction[0] + slope_y * light_direction[1])
    half_vector_cosine = (
        (xy_dot_product + light_direction[2] + 1)
        * normal_z
        / math.hypot(light_direction[0], light_direction[1], light_direction[2] + 1)
    )
    return np.maximum((xy_dot_product + light_direction[2]) * normal_z, 0), np.exp(14 * (half_vector_cosine - 1))


def _compute_visibility(height: FloatMap, light_direction: tuple[float, float, float]) -> tuple[FloatMap, FloatMap]:
    """Return the unoccluded fractions of ambient and direct light. Both are smooth, so half resolution suffices."""
    size = len(height)
    downsampled = cv2.resize(height, (size // 2, size // 2), interpolation=cv2.INTER_AREA)
    ambient = 1 / (1 + 0.22 * np.maximum(blur_map(downsampled, 3.5) - downsampled, 0))
    horizon = downsampled
    for step in (1, 2, 4, 6):
        translation = np.array([[1, 0, -light_direction[0] * step], [0, 1, -light_direction[1] * step]])
        horizon = np.maximum(
            horizon, cv2.warpAffine(horizon, translation, downsampled.shape) - 1.5 * step * light_direction[2]
        )
    direct = blur_map(1 - 0.8 * np.minimum((horizon - downsampled) / 5, 1), 0.9)
    return cv2.resize(ambient, (size, size)), cv2.resize(direct, (size, size))


def _generate_light_falloff(size: int, azimuth: float, rng: Generator) -> FloatMap:
    """Generate a radial intensity falloff whose peak is offset from the image center toward `azimuth`."""
    axis = np.linspace(-1, 1, size, dtype=np.float32)
    offset = rng.uniform(0.2, 0.7)
    distance = compute_norm(axis[None, :] - offset * math.cos(azimuth), axis[:, None] - offset * math.sin(azimuth))
    return rng.uniform(1.0, 1.3) / (1 + rng.uniform(0.2, 0.4) * distance * distance)
