"""Augmentation parameters, sampled deterministically from an image's digest and the seed."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from castscan.files import write_atomically
from castscan.params.augment import AugmentParams

AUGMENTATIONS_FILE = "variants.npz"


class Augmentation(NamedTuple):
    """The defaults are the identity transform."""

    horizontal_flip: float = 0  # 0 or 1; combined with a 180° rotation it is a vertical flip
    rot90_count: float = 0
    rotation_degrees: float = 0  # added to `rot90_count`, only where masks determine the rotated boxes
    scale: float = 1
    aspect_ratio: float = 1  # multiplies width / height
    crop_fraction: float = 1  # for whole images: from the smallest square around the defects (0) to the image (1)
    crop_x: float = 0.5
    crop_y: float = 0.5
    contrast: float = 1
    brightness: float = 0
    gamma: float = 1
    hue_shift: float = 0  # degrees
    saturation: float = 1
    value: float = 1
    blur_sigma: float = 0  # pixels
    noise_sigma: float = 0  # gray levels

    def remove_transposition(self) -> Augmentation:
        """Round `rot90_count` down to an even number, so that horizontal features stay horizontal."""
        return self._replace(rot90_count=self.rot90_count // 2 * 2)


# Maps an image's digest to an array with one row per augmentation.
type Augmentations = dict[str, NDArray[np.float32]]


def sample_augmentations(digest: str, params: AugmentParams, seed: int) -> list[Augmentation]:
    return [Augmentation(*row) for row in _sample_rows(digest, params, seed).tolist()]


def build_augmentations(digests: Iterable[str], params: AugmentParams, seed: int) -> Augmentations:
    return {digest: _sample_rows(digest, params, seed) for digest in sorted(set(digests))}


def save_augmentations(augmentations: Augmentations, directory: Path) -> None:
    with write_atomically(directory / AUGMENTATIONS_FILE) as temporary_path:
        np.savez(
            temporary_path,
            digests=np.array(list(augmentations), "S"),
            rows=np.array(list(augmentations.values()), np.float32),
        )


def read_augmentations(directory: Path) -> Augmentations:
    with np.load(directory / AUGMENTATIONS_FILE) as archive:
        return dict(zip(archive["digests"].astype(str).tolist(), archive["rows"], strict=True))


def copy_augmentations(source_directory: Path, destination_directory: Path, digests: Iterable[str]) -> None:
    augmentations = read_augmentations(source_directory)
    save_augmentations({digest: augmentations[digest] for digest in sorted(set(digests))}, destination_directory)


def _sample_rows(digest: str, params: AugmentParams, seed: int) -> NDArray[np.float32]:
    # Draw one row per augmentation, so that a smaller `augmentation_count` gives a prefix of a larger one.
    draws = np.random.default_rng([seed, *digest.encode()[:16]]).random((params.augmentation_count, 21)).T
    signed_draws = 2 * draws - 1
    is_rotated, has_intensity_jitter, has_color_jitter = (
        draws[14] < params.rotation_probability,
        draws[15] < 0.9,
        draws[16] < 0.5,
    )
    columns = (
        draws[0] < 0.5,
        np.where(is_rotated, np.floor(draws[1] * 4), np.floor(draws[1] * 2) * 2),
        45 * signed_draws[2] * is_rotated,
        (1 + params.scale_jitter) ** signed_draws[3],
        (1 + params.aspect_ratio_jitter) ** signed_draws[4],
        draws[5],
        draws[6],
        draws[7],
        (1 + params.intensity_jitter) ** (signed_draws[8] * has_intensity_jitter),
        64 * params.intensity_jitter * signed_draws[9] * has_intensity_jitter,
        (1 + params.intensity_jitter) ** (signed_draws[10] * has_intensity_jitter),
        params.max_hue_shift * signed_draws[11] * has_color_jitter,
        1.2 ** (signed_draws[12] * has_color_jitter),
        1.1 ** (signed_draws[13] * has_color_jitter),
        (0.3 + draws[17]) * (draws[18] < params.blur_probability),
        4 * draws[19] * (draws[20] < params.noise_probability),
    )
    return np.stack(columns, axis=1).astype(np.float32)
