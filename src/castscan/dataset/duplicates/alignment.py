"""Affine image registration with the inverse compositional Lucas-Kanade algorithm."""

import math

import cv2
import numpy as np

from castscan.dataset.duplicates.planes import AffineTransform, Plane, get_pixel_centers, warp_plane

_CENTERING_TRANSFORM = ((1, 0, -0.5), (0, 1, -0.5), (0, 0, 1))
_CONVERGENCE_TOLERANCE = 0.15  # pixels


class AlignmentTemplate:
    """One image's band-pass plane, with the terms that are constant across iterations precomputed."""

    def __init__(self, bandpass: Plane) -> None:
        self._size = len(bandpass)
        x = get_pixel_centers(self._size) - 0.5
        y = x[:, None]
        taper = np.clip((0.47 - np.abs(x)) * 15, 0, 1)  # crops differ at the border
        self._weight = (taper * taper[:, None]).ravel()
        dx, dy = (cv2.Sobel(bandpass, -1, *axis, ksize=1, scale=self._size / 2) for axis in ((1, 0), (0, 1)))
        jacobian = np.stack([dx * x, dx * y, dx, dy * x, dy * y, dy]).reshape(6, -1)
        weighted_jacobian = jacobian * self._weight
        hessian = weighted_jacobian @ jacobian.T
        hessian += np.eye(6, dtype=np.float32) * (1e-4 * np.trace(hessian) + 1e-6)
        self._projection = np.vstack([np.linalg.inv(hessian) @ weighted_jacobian, bandpass.ravel() * self._weight])
        self._template_response = self._projection @ bandpass.ravel()

    def refine_transform(
        self, other: Plane, transform: AffineTransform, max_iterations: int, min_correlation: float
    ) -> AffineTransform | None:
        """Return the refined `transform`, or None if the correlation with `other` stays below `min_correlation`."""
        correlation = 0.0
        for remaining_iterations in reversed(range(max_iterations)):
            warped = warp_plane(other, transform).ravel()
            response, previous_correlation = self._projection @ warped, correlation
            correlation = float(response[6]) / math.sqrt(
                self._template_response[6] * (warped * self._weight @ warped) + 1e-9
            )
            if correlation + 2 * remaining_iterations * max(correlation - previous_correlation, 0) < min_correlation:
                return None  # converges too slowly to reach min_correlation
            step = (response[:6] - correlation * self._template_response[:6]).reshape(2, 3) / max(correlation, 0.4)
            transform = transform - transform[:, :2] @ step @ _CENTERING_TRANSFORM
            if np.abs(step).max() * self._size < _CONVERGENCE_TOLERANCE:
                break
        return transform if correlation >= min_correlation else None
