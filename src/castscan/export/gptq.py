"""GPTQ (Frantar et al., 2023): quantize a layer's weights input by input, compensating each error in the remainder.

A layer's inputs are strongly correlated, so the output error is far lower than with round-to-nearest.
"""

import numpy as np
from numpy.typing import NDArray

MAX_QUANTIZED_VALUE = 63.5  # NNCF scales each filter's largest weight to this when its overflow fix is enabled
_DAMPING = 1e-3  # keeps the Hessian invertible with constant or collinear inputs


def quantize_weights(weights: NDArray[np.float32], hessian: NDArray[np.float64]) -> NDArray[np.float32]:
    """Return fake-quantized `weights`, of shape (filters, inputs). `hessian` is the Gram matrix of the inputs."""
    order = np.argsort(-hessian.diagonal(), kind="stable")  # largest inputs first, while most weights can compensate
    hessian = hessian[np.ix_(order, order)]
    hessian = hessian + np.diag(_DAMPING * (hessian.diagonal() + _DAMPING * hessian.diagonal().mean()) + 1e-12)
    cholesky_factor = np.linalg.cholesky(np.linalg.inv(hessian)).T
    scale = np.abs(weights).max(axis=1).clip(1e-20).astype(np.float64) / MAX_QUANTIZED_VALUE
    scaled_weights = weights.T[order] / scale
    # The largest weight is unchanged, so that NNCF derives the same scale. NNCF then rounds it half up.
    is_largest, updated_weights = np.abs(scaled_weights) > MAX_QUANTIZED_VALUE - 1e-3, scaled_weights.copy()
    for index, row in enumerate(updated_weights):
        quantized_row = np.where(is_largest[index], np.round(scaled_weights[index] + 0.25), row.round().clip(-63, 63))
        updated_weights[index:] -= np.outer(
            cholesky_factor[index, index:], (row - quantized_row) / cholesky_factor[index, index]
        )
    return np.asarray((np.where(is_largest, scaled_weights, updated_weights) * scale)[np.argsort(order)].T, np.float32)
