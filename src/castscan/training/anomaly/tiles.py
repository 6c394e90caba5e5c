"""Training tiles for the anomaly model. As at inference, a small image is one tile and a large image is several."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby, zip_longest
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from castscan.dataset.manifest import Dataset
from castscan.evaluation.part_metrics import get_group_id
from castscan.images import Pixels
from castscan.inference.anomaly import compute_tiles
from castscan.model_card import ModelCard
from castscan.training.polygons import PolygonAnnotations, build_polygon_annotations
from castscan.transforms.augmentation import Augmentation, Augmentations
from castscan.transforms.preprocessing import preprocess_image, read_image_for_plan
from castscan.transforms.warping import (
    Affine,
    apply_photometric_augmentation,
    build_linear_transform,
    compute_bounding_box,
    get_box_corners,
    warp_pixels,
)

PIXEL_BUDGET = 100_000_000  # over all tiles, regardless of the dataset's size
_AUGMENTATIONS_PER_IMAGE = 3  # in addition to the original


class TrainingTile(NamedTuple):
    pixels: Pixels
    mask: Pixels  # at half resolution
    group_id: str


class _TileSpec(NamedTuple):
    image_index: int
    augmentation: Augmentation
    affine: Affine  # from image coordinates to tile coordinates
    size: tuple[int, int]


def iter_training_tiles(
    train_dataset: Dataset, augmentations: Augmentations, card: ModelCard, pixel_budget: int = PIXEL_BUDGET
) -> Iterator[TrainingTile]:
    annotations = [build_polygon_annotations(sample, (sample.width, sample.height)) for sample in train_dataset.samples]
    selected_specs = _select_tile_specs(
        pixel_budget, _iter_tile_specs(train_dataset, augmentations, card.plan.scale), annotations
    )
    for image_index, specs in groupby(sorted(selected_specs, key=attrgetter("image_index")), attrgetter("image_index")):
        sample, image_annotations = train_dataset.samples[image_index], annotations[image_index]
        pixels = preprocess_image(
            read_image_for_plan(train_dataset.get_path(sample), card.plan), card.plan, card.filter
        )
        inverse_scale = (sample.width / pixels.shape[1], sample.height / pixels.shape[0], 1)
        for _, augmentation, affine, size in specs:
            mask = image_annotations.render_mask(image_annotations.find_overlapping_defects(affine, size), affine, size)
            tile_pixels = apply_photometric_augmentation(
                warp_pixels(pixels, affine * inverse_scale, size), augmentation
            )
            yield TrainingTile(tile_pixels, mask, get_group_id(sample))


def _select_tile_specs(
    pixel_budget: int, specs: Iterable[_TileSpec], annotations: Sequence[PolygonAnnotations]
) -> Iterator[_TileSpec]:
    """Alternate positive and negative tiles up to `pixel_budget`, because most tiles of a large image are negative."""
    positives: list[_TileSpec] = []
    negatives: list[_TileSpec] = []
    for spec in specs:
        defect_indices = annotations[spec.image_index].find_overlapping_defects(spec.affine, spec.size)
        (positives if len(defect_indices) else negatives).append(spec)
    for spec in filter(None, chain.from_iterable(zip_longest(positives, negatives))):
        yield spec
        if (pixel_budget := pixel_budget - math.prod(spec.size)) <= 0:
            return


def _iter_tile_specs(train_dataset: Dataset, augmentations: Augmentations, scale: float) -> Iterator[_TileSpec]:
    """Yield the originals first, then the augmentations, in rounds. Shuffle each, as the budget may truncate it."""
    rng = np.random.default_rng(0)
    for round_index in range(1 + _AUGMENTATIONS_PER_IMAGE):
        specs = []
        for index, sample in enumerate(train_dataset.samples):
            rows = augmentations.get(sample.digest, ())
            if round_index > len(rows):
                continue
            # The transformer has position embeddings, so keep the part's orientation on the line, apart from flips.
            augmentation = (
                Augmentation(*rows[round_index - 1]).remove_transposition() if round_index else Augmentation()
            )
            matrix = scale * build_linear_transform(augmentation, allow_free_rotation=False)
            bounds = compute_bounding_box(get_box_corners((0, 0, sample.width, sample.height)) @ matrix.T)
            width, height = (bounds[2:] - bounds[:2]).round().clip(2).astype(int).tolist()
            for tile in compute_tiles(width, height):
                affine = np.column_stack([matrix, -bounds[:2] - (tile.left, tile.top)])
                specs.append(_TileSpec(index, augmentation, affine, (tile.width, tile.height)))
        yield from (specs[index] for index in rng.permutation(len(specs)))
