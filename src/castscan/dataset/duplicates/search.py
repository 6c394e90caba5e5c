"""Retrieve each image's near-duplicate candidates, with an initial affine transform for each.

An image is resampled on a polar grid around two origins: the image center, and the centroid of its edges, which
follows a part through crops and aspect ratio changes. A rotation or a flip changes only the phases of a ring's Fourier
harmonics. So one matrix product of the magnitudes gives the top-k candidates, and the phases then give the angle.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from castscan.dataset.duplicates.planes import (
    AffineTransform,
    Plane,
    blur_plane,
    compute_bandpass,
    get_pixel_centers,
    resize_plane,
)

_PLANE_SIZE = 64
_RING_COUNT, _SAMPLES_PER_RING, _HARMONIC_COUNT = 16, 64, 20
_ANGLE_COUNT = 128
_TOP_K = 40
_BATCH_SIZE = 256  # rows of the similarity matrix per matrix product


class Candidate(NamedTuple):
    image_index: int
    similarity: float
    rotation_index: int  # in steps of 2 pi / _ANGLE_COUNT; values >= _ANGLE_COUNT include a flip


class PolarIndex:
    """A search index over the polar spectra of all images, for one choice of origin."""

    def __init__(self, ellipses: NDArray[Any], spectra: NDArray[Any]) -> None:
        self._ellipses = ellipses  # center and semi-axes
        self._spectra = spectra
        descriptors = np.sqrt(np.abs(spectra)).reshape(len(spectra), -1)
        descriptors -= descriptors.mean(0)  # the component common to all parts is not discriminative
        self._descriptors = descriptors / (np.linalg.norm(descriptors, axis=1, keepdims=True) + 1e-9)

    def iter_candidates(self) -> Iterator[list[Candidate]]:
        """Yield each image's candidates, sorted by descending similarity."""
        top_k = min(_TOP_K, len(self._descriptors) - 1)
        for offset in range(0, len(self._descriptors), _BATCH_SIZE):
            similarities = self._descriptors[offset : offset + _BATCH_SIZE] @ self._descriptors.T
            for index, row in enumerate(similarities, offset):
                row[index] = -np.inf
                yield self._rank_candidates(index, np.sort(np.argpartition(row, -top_k)[-top_k:]))

    def estimate_transform(self, index: int, candidate: Candidate) -> AffineTransform:
        """Return the transform from the coordinates of image `index` to those of `candidate`."""
        is_flipped, step = divmod(candidate.rotation_index, _ANGLE_COUNT)
        cos, sin = np.cos(2 * np.pi * step / _ANGLE_COUNT), np.sin(2 * np.pi * step / _ANGLE_COUNT)
        rotation = np.array([[cos, sin], [sin, -cos]] if is_flipped else [[cos, -sin], [sin, cos]])
        source, target = self._ellipses[index], self._ellipses[candidate.image_index]
        linear = target[2:, None] * rotation / source[2:]
        return np.vstack([np.column_stack([linear, target[:2] - linear @ source[:2]]), [0, 0, 1]])

    def _rank_candidates(self, index: int, candidate_indices: NDArray[Any]) -> list[Candidate]:
        query = self._spectra[index]
        cross_spectra = self._spectra[candidate_indices].transpose(1, 0, 2) @ np.stack([query.conj(), query], axis=2)
        correlations = np.fft.irfft(cross_spectra.transpose(1, 2, 0), _ANGLE_COUNT).reshape(
            len(candidate_indices), -1
        ) * (_ANGLE_COUNT / 2)
        similarities = correlations.max(1)
        order = np.argsort(-similarities, kind="stable")
        return list(
            map(
                Candidate,
                candidate_indices[order].tolist(),
                similarities[order].tolist(),
                correlations.argmax(1)[order].tolist(),
                strict=True,
            )
        )


def build_polar_indexes(thumbnails: Sequence[Plane]) -> list[PolarIndex]:
    ellipses = np.empty((2, len(thumbnails), 4), np.float32)
    spectra = np.empty((2, len(thumbnails), _HARMONIC_COUNT, _RING_COUNT), np.complex64)
    complex_grid = (
        np.linspace(0.12, 1, _RING_COUNT)
        * np.exp(2j * np.pi * np.arange(_SAMPLES_PER_RING) / _SAMPLES_PER_RING)[:, None]
    )
    grid = np.stack([complex_grid.real, complex_grid.imag], axis=2).astype(np.float32)
    # Harmonic 0 is identical on all round parts of one design; the higher harmonics are discriminative.
    harmonic_weights = np.sqrt(np.arange(1, _HARMONIC_COUNT + 1, dtype=np.float32))[:, None]
    harmonic_weights[0] = 0.1
    for index, thumbnail in enumerate(thumbnails):
        plane = resize_plane(thumbnail, _PLANE_SIZE)
        bandpass = compute_bandpass(plane, 5, 1)
        for origin_index, ellipse in enumerate(((0.5, 0.5, 0.46, 0.46), _fit_edge_ellipse(plane))):
            ellipses[origin_index, index] = ellipse
            points = (ellipses[origin_index, index, :2] + ellipses[origin_index, index, 2:] * grid) * _PLANE_SIZE - 0.5
            polar = cv2.remap(
                bandpass, points[..., 0], points[..., 1], cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE
            )
            spectrum = np.fft.rfft(polar, axis=0)[:_HARMONIC_COUNT] * harmonic_weights
            spectrum /= (np.square(np.abs(spectrum)).sum(0) + 1e-3) ** 0.35  # so that no ring dominates
            spectra[origin_index, index] = spectrum / (np.linalg.norm(spectrum) + 1e-9)
    return [PolarIndex(*pair) for pair in zip(ellipses, spectra, strict=True)]


def _fit_edge_ellipse(plane: Plane) -> tuple[float, ...]:
    blurred = blur_plane(plane, 0.8)
    edges = cv2.magnitude(cv2.Sobel(blurred, -1, 1, 0), cv2.Sobel(blurred, -1, 0, 1))
    weights = np.maximum(edges - 0.7 * edges.mean(), 1e-6)
    marginals = np.stack([weights.sum(0), weights.sum(1)]) / weights.sum()
    centroid = marginals @ get_pixel_centers(_PLANE_SIZE)
    std = np.sqrt((marginals * (get_pixel_centers(_PLANE_SIZE) - centroid[:, None]) ** 2).sum(1))
    return *centroid.tolist(), *(2.1 * std + 1e-3).tolist()
