"""Distinguish parts of the same design by their texture, after their images are aligned.

Parts of one design have the same edges, but different grain, scratches and stains. So the compared feature is the
gradient along the local edge direction, to which the edges themselves do not contribute.
"""

import cv2
import numpy as np

from castscan.dataset.duplicates.planes import AffineTransform, Plane, blur_plane, warp_plane

_GRAIN_SIGMA = 0.9  # thumbnail pixels
_NOISE_STD = 0.1  # gray levels per pixel
_RINGING_RATIO = 0.02  # resampling and JPEG artifacts near an edge, as a fraction of its gradient
_CELL_SIZE = 4
_SATURATION_LEVEL = 250
# Different parts under the same illumination correlate up to about 0.65, so below _HIGH_CORRELATION the strict limit
# on the blob difference applies.
_MIN_CORRELATION, _HIGH_CORRELATION = 0.5, 0.75
_STRICT_BLOB_LIMIT, _LENIENT_BLOB_LIMIT = 0.15, 0.6
_MAX_OUTLIER_FRACTION = 0.01


class TextureMatcher:
    def __init__(self, thumbnail: Plane) -> None:
        self._plane = thumbnail.astype(np.float32)
        dx, dy = _compute_gradients(self._plane)
        angle = cv2.phase(blur_plane(dx * dx - dy * dy, 2), blur_plane(2 * dx * dy, 2)) / 2
        self._cos, self._sin = np.cos(angle), np.sin(angle)
        self._texture = self._compute_tangential_gradient(dx, dy)
        self._noise_variance = _NOISE_STD**2 + _RINGING_RATIO**2 * _pool_cells(dx * dx + dy * dy)

    def is_match(self, thumbnail: Plane, transform: AffineTransform) -> bool:
        warped = warp_plane(thumbnail.astype(np.float32), transform, cv2.BORDER_REPLICATE)
        valid_mask = _erode_mask(warp_plane(np.ones_like(warped), transform) > 0.99, 7, 0) * _erode_mask(
            ~_compute_saturation_mask(self._plane, warped), 5, 1
        )
        first, second = (
            self._texture * valid_mask,
            self._compute_tangential_gradient(*_compute_gradients(warped)) * valid_mask,
        )
        covariance, first_variance, second_variance = (
            _pool_cells(first * second),
            _pool_cells(first * first),
            _pool_cells(second * second),
        )
        # Normalize each cell, so that weak and strong texture have equal weight down to the noise floor.
        first_scale, second_scale = first_variance + self._noise_variance, second_variance + self._noise_variance
        normalized_covariance = (covariance / np.sqrt(first_scale * second_scale)).sum()
        correlation = normalized_covariance / (
            np.sqrt((first_variance / first_scale).sum() * (second_variance / second_scale).sum()) + 1e-6
        )
        if (
            correlation < _MIN_CORRELATION
            or self._compute_outlier_fraction(covariance, np.sqrt(first_variance * second_variance), valid_mask)
            > _MAX_OUTLIER_FRACTION
        ):
            return False
        return _compute_max_blob_difference(self._plane, warped, valid_mask) < (
            _LENIENT_BLOB_LIMIT if correlation > _HIGH_CORRELATION else _STRICT_BLOB_LIMIT
        )

    def _compute_outlier_fraction(self, covariance: Plane, energy: Plane, valid_mask: Plane) -> float:
        """Return the fraction of cells with an outlying residual.

        Noise gives a small residual everywhere. A different part on the same fixture gives a large, localized one.
        """
        residual, valid_cells = energy - covariance, _pool_cells(valid_mask.astype(np.float32)) > 0.5
        if not valid_cells.any():
            return 1
        is_outlier = (residual > 5 * np.median(residual[valid_cells]) + self._noise_variance / 2) & (
            covariance < 0.4 * energy
        )
        return float(is_outlier.mean())

    def _compute_tangential_gradient(self, dx: Plane, dy: Plane) -> Plane:
        gradient = self._cos * dy - self._sin * dx
        return gradient - blur_plane(gradient, 2 * _GRAIN_SIGMA)


def _compute_gradients(plane: Plane) -> tuple[Plane, Plane]:
    blurred = blur_plane(plane, _GRAIN_SIGMA)
    return cv2.Scharr(blurred, -1, 1, 0, scale=1 / 32), cv2.Scharr(blurred, -1, 0, 1, scale=1 / 32)


def _compute_saturation_mask(first: Plane, second: Plane) -> Plane:
    """Mask the pixels that are overexposed in one image, unless dark in the other: exposure cannot explain that."""
    return ((first > _SATURATION_LEVEL) & (second > first.mean() / 2)) | (
        (second > _SATURATION_LEVEL) & (first > second.mean() / 2)
    )


def _compute_max_blob_difference(first: Plane, second: Plane, valid_mask: Plane) -> float:
    """Return about 1 if a high-contrast blob is in only one image, and 0 if all blobs coincide."""
    first, second = ((blur_plane(plane, 1) - blur_plane(plane, 3)) * valid_mask for plane in (first, second))
    second *= np.linalg.norm(first) / (np.linalg.norm(second) + 1e-6)
    noise_floor = 4 + 4 * float(np.median(_pool_cells(first * first, 0)))
    return float(
        (
            _pool_cells((first - second) ** 2, 0.6) / (_pool_cells(first * first + second * second, 0.6) + noise_floor)
        ).max()
    )


def _erode_mask(mask: Plane, kernel_size: int, border_value: int) -> Plane:
    return cv2.erode(mask.view(np.uint8), np.ones((kernel_size, kernel_size), np.uint8), borderValue=(border_value,))


def _pool_cells(plane: Plane, sigma: float = 1.0) -> Plane:
    cells = cv2.resize(plane, None, fx=1 / _CELL_SIZE, fy=1 / _CELL_SIZE, interpolation=cv2.INTER_AREA)
    return blur_plane(cells, sigma) if sigma else cells
