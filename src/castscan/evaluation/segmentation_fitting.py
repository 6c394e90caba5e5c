"""Fit the learned segmentation method to each class's ground-truth masks."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from castscan.images import Image
from castscan.inference.segmentation import clip_box
from castscan.inference.segmentation.features import FEATURE_COUNT, GRID_SIZE, CellArray, compute_features
from castscan.inference.segmentation.learned import OUTPUT_WEIGHTS, compute_logits, extract_grid_crop
from castscan.inference.segmentation.polygons import Box

CELLS_PER_VIEW = 256  # a subsample, because neighboring cells are strongly correlated
VIEW_COUNT = 3  # per defect, each from its own jittered box; the last has inverted intensities
INVERSION_PROBABILITY = 0.05  # so that a class with only dark samples is also segmented when bright
BOX_JITTER = 0.03  # as a fraction of the box size, so that the weights tolerate imprecise boxes
DICE_LOSS_WEIGHT = 0.8  # the remainder is cross-entropy, which speeds up early convergence
SHARED_WEIGHT_DECAY = 3e-4
CLASS_WEIGHT_DECAY = 3e-3  # shrinks each class's weights towards the shared weights
STEP_COUNT, BATCH_SIZE, LEARNING_RATE = 2000, 32, 0.03


class TrainingSample(NamedTuple):
    features: CellArray  # views × features × cells
    targets: CellArray  # views × cells: the fraction of each cell that the mask covers


def build_training_sample(
    image: Image, box: Box, mask: NDArray[np.bool_], mask_origin: tuple[int, int], seed: int
) -> TrainingSample:
    """Extract one defect's features and targets. `mask` covers `box` and a margin, from `mask_origin` in `image`."""
    rng = np.random.default_rng(seed)
    box_size = np.tile(np.subtract(box[2:], box[:2]), 2)
    left, top = mask_origin
    mask_image = Image(mask * np.uint8(255), mask.shape[1], mask.shape[0])
    crops, targets = [], []
    for x1, y1, x2, y2 in (
        box + box_size * rng.normal(0, BOX_JITTER, (VIEW_COUNT, 4)).clip(-2 * BOX_JITTER, 2 * BOX_JITTER)
    ).tolist():
        x1, y1, x2, y2 = jittered_box = clip_box(image, (x1, y1, x2, y2)) or box
        crops.append(extract_grid_crop(image, jittered_box))
        mask_crop = extract_grid_crop(mask_image, (x1 - left, y1 - top, x2 - left, y2 - top))
        targets.append(mask_crop.gray[mask_crop.box_slices].ravel() / np.float32(255))
    crops[-1] = replace(crops[-1], gray=255 - crops[-1].gray)
    cell_indices = rng.permuted(np.tile(np.arange(GRID_SIZE**2), (VIEW_COUNT, 1)), axis=1)[:, :CELLS_PER_VIEW]
    return TrainingSample(
        np.take_along_axis(compute_features(crops), cell_indices[:, None], 2),
        np.take_along_axis(np.array(targets), cell_indices, 1),
    )


def fit_weights(samples_by_class: dict[str, list[TrainingSample]]) -> dict[str, list[float]]:
    """Fit each class's weights with Adam, as shared weights plus an offset: frequent classes regularize rare ones."""
    if not samples_by_class:
        return {}
    rng, samples = np.random.default_rng(0), [sample for subset in samples_by_class.values() for sample in subset]
    labels = np.arange(len(samples_by_class)).repeat([len(subset) for subset in samples_by_class.values()])
    # Each row selects the rows of `weights` that sum to one class's weights.
    design_matrix = np.hstack([np.ones((len(samples_by_class), 1)), np.eye(len(samples_by_class))]).astype(np.float32)
    weight_decay = np.array([SHARED_WEIGHT_DECAY, *[CLASS_WEIGHT_DECAY] * len(samples_by_class)], np.float32)[:, None]
    weights = np.zeros((1 + len(samples_by_class), len(OUTPUT_WEIGHTS) * FEATURE_COUNT), np.float32)
    weights[0, FEATURE_COUNT:] = rng.normal(0, 0.3, weights.shape[1] - FEATURE_COUNT)
    first_moment, second_moment = np.zeros_like(weights), np.zeros_like(weights)
    for step in range(1, STEP_COUNT + 1):
        indices = rng.integers(len(samples), size=BATCH_SIZE)
        views = np.where(
            rng.random(BATCH_SIZE) < INVERSION_PROBABILITY,
            VIEW_COUNT - 1,
            rng.integers(VIEW_COUNT - 1, size=BATCH_SIZE),
        )
        features = np.array([samples[index].features[view] for index, view in zip(indices, views, strict=True)])
        targets = np.array([samples[index].targets[view] for index, view in zip(indices, views, strict=True)])
        batch_design = design_matrix[labels[indices]]
        gradient = (
            batch_design.T @ _compute_gradients(batch_design @ weights, features, targets) / BATCH_SIZE
            + weight_decay * weights
        )
        first_moment += 0.1 * (gradient - first_moment)
        second_moment += 0.01 * (gradient**2 - second_moment)
        weights -= (
            LEARNING_RATE
            * min(1, 2 * (1 - step / STEP_COUNT))
            * first_moment
            / (np.sqrt(second_moment / (1 - 0.99**step)) + 1e-6)
        )
    return dict(zip(samples_by_class, (design_matrix @ weights).astype(float).round(3).tolist(), strict=True))


def _compute_gradients(weights: CellArray, features: CellArray, targets: CellArray) -> CellArray:
    """Return the gradient of each view's loss with respect to its `weights`."""
    preactivations = weights.reshape(len(features), len(OUTPUT_WEIGHTS), FEATURE_COUNT) @ features
    probabilities = (1 + np.tanh(compute_logits(preactivations) / 2)) / 2
    denominator = (probabilities + targets).mean(axis=1, keepdims=True) + 0.01
    dice = 2 * (probabilities * targets).mean(axis=1, keepdims=True) / denominator
    dice_gradient = 4 * (dice - 2 * targets) / denominator * probabilities * (1 - probabilities)
    # As in Dice, a misclassified cell has more weight on a thin defect.
    entropy_gradient = (probabilities - targets) * 0.7 / (targets.mean(axis=1, keepdims=True) + 0.1)
    unit_gradients = np.sign(preactivations)
    unit_gradients[:, 0] = 1
    unit_gradients *= (DICE_LOSS_WEIGHT * dice_gradient + (1 - DICE_LOSS_WEIGHT) * entropy_gradient)[:, None]
    return np.asarray(
        (unit_gradients @ features.transpose(0, 2, 1) * (OUTPUT_WEIGHTS[:, None] / CELLS_PER_VIEW)).reshape(
            weights.shape
        )
    )
