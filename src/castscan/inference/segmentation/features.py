"""Per-cell input features of the `learned` segmentation method."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from castscan.inference.segmentation.crop import Crop

type CellArray = NDArray[Any]  # float32

GRID_SIZE = 24
GRID_MARGIN = 3
FEATURE_COUNT = 22
_CELL_COUNT = GRID_SIZE**2
_NORM_EPSILONS = np.array([1.5, 0.3, 0.01, 0.01], np.float32)[:, None, None]  # gray levels; weaker maps stay small


def compute_features(crops: Sequence[Crop]) -> CellArray:
    """Return crops × features × cells: invariant to exposure, and equivariant to flips and 90-degree rotations."""
    grid, crop_count = _build_grid_constants(), len(crops)
    features = np.empty((FEATURE_COUNT, crop_count, _CELL_COUNT), np.float32)
    skew = _fill_filter_responses(crops, features[:4])
    contrast, ridge = features[:2]
    energy = contrast * contrast
    moment_x, moment_y, moment_xy = np.vecdot(energy, grid.moment_basis) / (np.vecdot(contrast, contrast) + 1e-6)

    polarity = np.tanh(np.vecdot(contrast, grid.center_weights))[:, None]  # 1 for a bright defect, -1 for a dark one
    signed_contrast = np.multiply(contrast, polarity, out=features[4])
    # A defect spans every row and column of its box, so the maximum of each is probably foreground.
    signed_map = signed_contrast.reshape(crop_count, GRID_SIZE, GRID_SIZE)
    line_maxima = np.minimum(signed_map.max(axis=1, keepdims=True), signed_map.max(axis=2, keepdims=True))
    np.subtract(signed_contrast, line_maxima.reshape(crop_count, _CELL_COUNT), out=features[5])
    np.abs(contrast - np.vecdot(contrast, grid.core_weights)[:, None], out=features[6])
    np.tanh(features[:7], out=features[:7])
    np.multiply(ridge, np.tanh(np.vecdot(ridge * ridge, ridge) * (20 / _CELL_COUNT))[:, None], out=features[7])

    crop_statistics = zip(crops, skew.tolist(), moment_x.tolist(), moment_y.tolist(), moment_xy.tolist(), strict=True)
    coefficients = np.array([_compute_coefficients(*statistics) for statistics in crop_statistics], np.float32)
    features = features.transpose(1, 0, 2)
    np.matmul(coefficients[:, None] * grid.term_membership, grid.positional_terms, out=features[:, 8:])
    return features


def _fill_filter_responses(crops: Sequence[Crop], output: CellArray) -> CellArray:
    """Fill `output` with normalized contrast, ridge, gradient and texture maps. Return each crop's gradient skew."""
    grid, crop_count = _build_grid_constants(), len(crops)
    contrast = np.array([crop.gray for crop in crops], np.float32)
    background = contrast.reshape(crop_count, -1).take(grid.margin_indices, axis=1)
    background.sort()
    contrast -= background[:, len(grid.margin_indices) // 2, None, None]
    # Unlike a convolution over the stacked crops, a matrix product doesn't mix adjacent crops.
    fine, coarse, gradient_x, gradient_y = (grid.vertical_filters @ contrast @ grid.horizontal_filters).reshape(
        4, crop_count, _CELL_COUNT
    )
    gradient_energy = gradient_x * gradient_x + gradient_y * gradient_y
    skew = 2 * np.vecdot(gradient_x, gradient_y) / (gradient_energy.sum(axis=1) + 0.1)
    residual = np.abs(
        contrast[:, GRID_MARGIN:-GRID_MARGIN, GRID_MARGIN:-GRID_MARGIN] - fine.reshape(crop_count, GRID_SIZE, GRID_SIZE)
    )
    output[0] = fine
    np.subtract(fine, coarse, out=output[1])
    np.sqrt(gradient_energy, out=output[2])
    np.matmul(
        grid.texture_blur @ residual, grid.texture_blur.T, out=output[3].reshape(crop_count, GRID_SIZE, GRID_SIZE)
    )
    output /= np.sqrt(np.vecdot(output, output))[..., None] * grid.norm_scales + _NORM_EPSILONS
    return np.asarray(skew)


def _compute_coefficients(crop: Crop, skew: float, moment_x: float, moment_y: float, moment_xy: float) -> list[float]:
    """Return the coefficient of each term of `_build_positional_terms`, in the same order."""
    (width, height), (edge_x, edge_y) = crop.cell_size, crop.image_edge
    log_aspect_ratio = math.log(width / height)
    return [
        *(1, 1, 1, 1),
        *(math.log(width * height) / 2, abs(log_aspect_ratio), abs(skew)),
        *(skew, moment_xy, moment_x, moment_y),
        *(edge_x, edge_y, edge_x, edge_y, abs(edge_x) - abs(edge_y)),
        math.tanh(log_aspect_ratio),
    ]


def _build_positional_terms(x: CellArray, y: CellArray) -> list[list[CellArray]]:
    """Return the terms of each positional feature, which is their weighted sum."""
    ones, diagonal, axial = np.ones_like(x), x * y, x * x - y * y
    return [
        *([ones], [x * x + y * y], [np.maximum(np.abs(x), np.abs(y)) ** 6], [2 * diagonal**2]),  # round to square
        *([ones], [ones], [ones]),  # size, aspect ratio and skew
        *([2 * diagonal], [6 * diagonal], [2 * x, 2 * y]),  # diagonal orientation and centroid offset
        *([x, y], [y * diagonal, x * diagonal], [axial]),  # truncation by the image's edge
        [axial],
    ]


class _GridConstants(NamedTuple):
    """Arrays that all crops share, in coordinates where the box spans -1 to 1."""

    positional_terms: CellArray
    term_membership: CellArray  # positional features × terms
    moment_basis: CellArray  # x, y and their product
    center_weights: CellArray  # broad
    core_weights: CellArray  # narrow, with a sum of 1
    margin_indices: NDArray[np.intp]  # into the flattened crop
    vertical_filters: CellArray  # separable filters from the crop to the box: fine blur, coarse blur, two gradients
    horizontal_filters: CellArray
    texture_blur: CellArray  # within the box
    norm_scales: CellArray  # from each response's L2 norm to its divisor


@cache
def _build_grid_constants() -> _GridConstants:
    axis = (np.arange(GRID_SIZE, dtype=np.float32) + 0.5) * (2 / GRID_SIZE) - 1
    x, y = np.tile(axis, GRID_SIZE), np.repeat(axis, GRID_SIZE)
    terms_by_feature, core_weights = _build_positional_terms(x, y), np.exp(-6 * (x * x + y * y))
    fine, coarse = (
        _build_blur_matrix(GRID_SIZE + 2 * GRID_MARGIN, 0.7),
        _build_blur_matrix(GRID_SIZE + 2 * GRID_MARGIN, 4),
    )
    fine, coarse, gradient = (matrix[GRID_MARGIN:-GRID_MARGIN] for matrix in (fine, coarse, np.gradient(fine, axis=0)))
    return _GridConstants(
        positional_terms=np.concatenate(terms_by_feature),
        term_membership=np.eye(len(terms_by_feature), dtype=np.float32).repeat(
            [len(terms) for terms in terms_by_feature], axis=1
        ),
        moment_basis=np.array([x, y, x * y])[:, None],
        center_weights=np.maximum(1.25 - x * x - y * y, 0.03) * (8 / _CELL_COUNT),
        core_weights=core_weights / core_weights.sum(),
        margin_indices=np.flatnonzero(np.pad(np.zeros((GRID_SIZE, GRID_SIZE)), GRID_MARGIN, constant_values=1)),
        vertical_filters=np.array([fine, coarse, fine, gradient])[:, None],
        horizontal_filters=np.array([fine.T, coarse.T, gradient.T, fine.T])[:, None],
        texture_blur=_build_blur_matrix(GRID_SIZE, 1.5),
        norm_scales=np.array([1, 2, 2, 2], np.float32)[:, None, None] / GRID_SIZE,
    )


def _build_blur_matrix(size: int, sigma: float) -> CellArray:
    """Build a 1D Gaussian filter as a matrix. Its tails are truncated, because subnormal floats are slow."""
    distance = np.abs(np.arange(size)[:, None] - np.arange(size)) / sigma
    weights = np.exp(-(distance**2) / 2) * (distance < 4)
    return np.asarray(weights / weights.sum(axis=1, keepdims=True), np.float32)
