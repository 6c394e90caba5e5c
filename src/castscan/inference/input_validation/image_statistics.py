"""Image quality metrics and a global descriptor, both invariant to flips and 90-degree rotations."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from castscan.images import Image, Pixels

GRID_SIZE = 8  # patches along each side of the image
PATCH_SIZE = 32  # in network input pixels; also the thumbnail's size
OCTAVES = np.array([2, 4, 8, 16])  # the first frequency of each band of a patch's DCT
RING_COUNT = 6
QUANTILE_INDICES = (np.array([0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 0.98]) * PATCH_SIZE**2).astype(int)


@dataclass(frozen=True)
class ImageStatistics:
    quality_metrics: dict[str, float]
    """Log-scaled, so that dimming or blurring shifts every image by the same amount. model.json stores the keys."""
    descriptor: NDArray[np.float32]
    """Texture, intensity distribution and layout, independent of brightness."""


def compute_image_statistics(image: Image, scale: float) -> ImageStatistics:
    """The cost is independent of the image size. For so few values, Python floats are faster than arrays."""
    downsampled = cv2.resize(image.pixels, (4 * PATCH_SIZE, 4 * PATCH_SIZE), interpolation=cv2.INTER_LINEAR)
    gray = _to_gray(downsampled)
    mean, std = (moment.item() for moment in cv2.meanStdDev(gray))
    patches = _extract_patches(image, scale)
    bands_by_axis, uniformity = _compute_band_amplitudes(patches)
    quality_metrics = {
        "brightness": math.log(mean + 1),
        "headroom": math.log(np.count_nonzero(gray < 250) / gray.size + 0.01),
        "contrast": math.log(std + 0.1),
        "sharpness": min(bands[2] - bands[0] for bands in bands_by_axis),
        "detail": min(bands[3] - bands[1] for bands in bands_by_axis),
        "focus": sum(map(_compute_focus, bands_by_axis)) / 2,
        "colour": math.log(
            cv2.absdiff(downsampled, cv2.merge([gray] * 3)).mean() + 0.1 if downsampled.ndim == 3 else 0.1
        ),
    }
    thumbnail = cv2.resize(gray, (PATCH_SIZE, PATCH_SIZE), interpolation=cv2.INTER_AREA).astype(np.float32)
    standardized = (thumbnail.ravel() - mean) / (std + 1)
    sector_powers = _build_sector_matrix() @ cv2.dct(standardized.reshape(PATCH_SIZE, PATCH_SIZE)).ravel() ** 2
    ring_means, ring_mean_squares = (
        (_build_ring_matrix() @ standardized).tolist(),
        (_build_ring_matrix() @ standardized**2).tolist(),
    )
    standardized.sort()
    descriptor = [
        *((horizontal + vertical) / 2 - math.log(std + 1) for horizontal, vertical in zip(*bands_by_axis, strict=True)),
        *(abs(horizontal - vertical) for horizontal, vertical in zip(*bands_by_axis, strict=True)),
        *uniformity,
        *_compute_directionality(patches),
        *(math.log(math.sqrt(power) + 0.01) for power in sector_powers.tolist()),
        math.log((std + 1) / (mean + 1)),
        *standardized[QUANTILE_INDICES].tolist(),
        *ring_means,
        *(
            math.sqrt(max(mean_square - ring_mean**2, 0))
            for ring_mean, mean_square in zip(ring_means, ring_mean_squares, strict=True)
        ),
    ]
    return ImageStatistics(quality_metrics, np.array(descriptor, np.float32))


def _compute_focus(bands: list[float]) -> float:
    # Defocus attenuates the signal but not the sensor noise, which has equal power in the two finest octaves.
    signal_fraction = max(1 - 0.9 * math.exp(2 * (bands[3] - bands[2])), 0.05)
    return bands[2] - bands[0] + math.log(signal_fraction) / 2


def _extract_patches(image: Image, scale: float) -> NDArray[np.float32]:
    """Sample a grid of square grayscale patches at the network's input resolution."""
    height, width = image.pixels.shape[:2]
    size = min(round(PATCH_SIZE * width / image.width / min(scale, 1)), height, width)
    rows, columns = (
        [index * (length - size) // (GRID_SIZE - 1) for index in range(GRID_SIZE)] for length in (height, width)
    )
    row_strips = np.concatenate([image.pixels[row : row + size] for row in rows])
    patches = _to_gray(np.concatenate([row_strips[:, column : column + size] for column in columns]))
    if size != PATCH_SIZE:
        patches = np.asarray(cv2.resize(patches, (PATCH_SIZE, GRID_SIZE**2 * PATCH_SIZE), interpolation=cv2.INTER_AREA))
    return patches.reshape(-1, PATCH_SIZE, PATCH_SIZE).astype(np.float32)


def _compute_band_amplitudes(patches: NDArray[np.float32]) -> tuple[list[list[float]], list[float]]:
    """Return each octave's log amplitude per axis, and its uniformity over patches: high for texture, low for edges."""
    patch_count = len(patches)
    lines = np.array([patches[:, ::2].transpose(1, 0, 2), patches[:, :, ::2].transpose(2, 0, 1)])
    spectra = lines @ _build_cosine_basis()
    power = np.einsum("dlpf,dlpf->dpf", spectra, spectra) @ _build_octave_matrix()
    horizontal, vertical = power.sum(axis=1) / patch_count
    powers = np.concatenate([[horizontal, vertical, (horizontal + vertical) / 2], (power[0] + power[1]) / 2])
    amplitudes = np.log(np.sqrt(powers) + 0.02)
    return amplitudes[:2].tolist(), (amplitudes[3:].sum(axis=0) / patch_count - amplitudes[2]).tolist()


def _compute_directionality(patches: NDArray[np.float32]) -> list[float]:
    """Return the log fraction of the texture that spans a patch's full length, for the weaker and the stronger axis."""
    mean_kernel = np.full(PATCH_SIZE, 1 / PATCH_SIZE, np.float32)
    lines = np.array(
        [mean_kernel @ patches, patches @ mean_kernel, patches[:, PATCH_SIZE // 2], patches[:, :, PATCH_SIZE // 2]]
    )
    gradients = np.abs(lines[..., 1:] - lines[..., :-1]).reshape(4, -1)
    averaged_x, averaged_y, single_x, single_y = (gradients.sum(axis=1) / gradients.shape[1] + 0.02).tolist()
    return sorted([math.log(averaged_x / single_x), math.log(averaged_y / single_y)])


def _to_gray(pixels: NDArray[Any]) -> Pixels:
    return np.asarray(pixels if pixels.ndim == 2 else cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), np.uint8)


@cache
def _build_cosine_basis() -> NDArray[np.float32]:
    """Build zero-mean, Hann-windowed cosines, which are insensitive to a line's mean and its ends."""
    positions = (np.arange(PATCH_SIZE) + 0.5) / PATCH_SIZE
    window = np.sin(np.pi * positions)[:, None] ** 2
    basis = window * np.cos(np.pi * np.outer(positions, np.arange(PATCH_SIZE)))
    return np.asarray((basis - window * basis.sum(axis=0) / window.sum()) / 2, np.float32)


@cache
def _build_octave_matrix() -> NDArray[np.float32]:
    """Each column averages one octave of a patch's spectrum, which is a sum over every second line."""
    is_member = np.digitize(np.arange(PATCH_SIZE), OCTAVES)[:, None] - 1 == np.arange(len(OCTAVES))
    return np.asarray(is_member / OCTAVES / (PATCH_SIZE // 2), np.float32)


@cache
def _build_ring_matrix() -> NDArray[np.float32]:
    """Each row averages the thumbnail over one ring around its center."""
    offsets = np.linspace(-1, 1, PATCH_SIZE)
    ring_indices = np.minimum(np.hypot(offsets[:, None], offsets).ravel() * (RING_COUNT - 1), RING_COUNT - 1).astype(
        int
    )
    is_member = ring_indices == np.arange(RING_COUNT)[:, None]
    return np.asarray(is_member / is_member.sum(axis=1, keepdims=True), np.float32)


@cache
def _build_sector_matrix() -> NDArray[np.float32]:
    """Each row averages the thumbnail's DCT over one octave, either along the axes or between them."""
    vertical, horizontal = np.indices((PATCH_SIZE, PATCH_SIZE)).reshape(2, -1)
    max_frequency, min_frequency = np.maximum(vertical, horizontal), np.minimum(vertical, horizontal)
    sector_indices = 2 * (np.digitize(max_frequency, OCTAVES) - 1) + (min_frequency > max_frequency // 8)
    is_member = sector_indices == np.arange(2 * len(OCTAVES))[:, None]
    return np.asarray(is_member / is_member.sum(axis=1, keepdims=True), np.float32)
