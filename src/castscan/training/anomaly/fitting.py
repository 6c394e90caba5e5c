"""Fit the anomaly model's patch classifier."""

import logging
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from castscan.dataset.manifest import Dataset
from castscan.errors import CastscanError
from castscan.inference.anomaly import normalize_illumination
from castscan.model_card import ModelCard
from castscan.models.anomaly import AnomalyNetwork
from castscan.training.anomaly.tiles import TrainingTile, iter_training_tiles
from castscan.training.hardware import has_cpu_bf16
from castscan.transforms.augmentation import Augmentations

logger = logging.getLogger(__name__)

_MAX_POSITIVES_PER_TILE, _NEGATIVE_SAMPLING_RATE = 16, 0.2
# The mask coverage that makes a patch positive. It is relative to the 3×3 maximum, so that a pore has a positive patch.
_MIN_RELATIVE_COVERAGE = 0.3
STEP_COUNT = 2500
_POSITIVES_PER_BATCH, _NEGATIVES_PER_BATCH = 32, 480
_LEARNING_RATE, _WEIGHT_DECAY, _DROPOUT_PROBABILITY = 1e-3, 0.1, 0.5


class _PatchFeatures(NamedTuple):
    positives: Tensor
    positive_weights: Tensor  # sum to 1 per part, regardless of its defect size and image count
    negatives: Tensor


def fit_anomaly_model(
    backbone_name: str, train_dataset: Dataset, augmentations: Augmentations, card: ModelCard
) -> AnomalyNetwork:
    logger.info("Fitting the anomaly model, which takes a few minutes.")
    torch.manual_seed(0)
    network = AnomalyNetwork(backbone_name, card.plan.channels)
    with torch.autocast("cpu", enabled=has_cpu_bf16()):
        patch_features = _collect_patch_features(network, iter_training_tiles(train_dataset, augmentations, card))
    _fit_patch_classifier(network, patch_features)
    return network


@torch.no_grad()
def _collect_patch_features(network: AnomalyNetwork, tiles: Iterable[TrainingTile]) -> _PatchFeatures:
    positives, weights, group_ids, negatives = [], [], [], []
    for tile in tiles:
        features = network.extract_features(torch.tensor(normalize_illumination(tile.pixels))[None])[0].bfloat16()
        coverage = F.adaptive_avg_pool2d(torch.tensor(tile.mask > 0).float()[None], (len(features), features.shape[1]))
        local_max = F.max_pool2d(coverage, 3, 1, 1)
        features, coverage, local_max = features.flatten(0, 1), coverage.flatten(), local_max.flatten()
        # Ignore patches adjacent to a defect: it is in their receptive field, and labels are inexact.
        negatives.append(features[(local_max == 0) & (torch.rand(len(coverage)) < _NEGATIVE_SAMPLING_RATE)])
        coverage *= coverage > _MIN_RELATIVE_COVERAGE * local_max
        if positive_count := min(_MAX_POSITIVES_PER_TILE, int(coverage.count_nonzero())):
            positive_indices = torch.multinomial(coverage, positive_count)
            positives.append(features[positive_indices])
            weights.append(coverage[positive_indices] / coverage[positive_indices].sum())
            group_ids.append(tile.group_id)
    if not positives or sum(map(len, negatives)) < 2:
        raise CastscanError(
            "The anomaly model needs both defective and normal surface, but the training labels give only one of "
            "them. Add images of normal parts, or set verdict.referee: null in params.yaml."
        )
    tile_counts = Counter(group_ids)
    weights = [weight / tile_counts[group_id] for weight, group_id in zip(weights, group_ids, strict=True)]
    return _PatchFeatures(*map(torch.cat, (positives, weights, negatives)))


def _fit_patch_classifier(network: AnomalyNetwork, patch_features: _PatchFeatures) -> None:
    negative_subset = patch_features.negatives[:: 1 + len(patch_features.negatives) // 10_000].float()
    network.mean, network.std = negative_subset.mean(0), negative_subset.std(0) + 1e-3
    optimizer = torch.optim.AdamW(
        network.patch_classifier.parameters(), _LEARNING_RATE, weight_decay=_WEIGHT_DECAY, fused=True
    )
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEP_COUNT)
    batch_size = _POSITIVES_PER_BATCH + _NEGATIVES_PER_BATCH
    targets = (torch.arange(batch_size) < _POSITIVES_PER_BATCH).float()[:, None]
    # Precomputed, because sampling a dropout mask takes longer than the rest of a step.
    dropout_masks = F.dropout(torch.ones(4 * batch_size, len(network.mean)), _DROPOUT_PROBABILITY)
    positive_draws = torch.multinomial(patch_features.positive_weights, STEP_COUNT * _POSITIVES_PER_BATCH, True)
    for positive_indices in positive_draws.view(STEP_COUNT, -1):
        negative_indices = torch.randint(len(patch_features.negatives), (_NEGATIVES_PER_BATCH,))
        mask_offset = int(torch.randint(3 * batch_size, ()))
        features = network.standardize_features(
            torch.cat([patch_features.positives[positive_indices], patch_features.negatives[negative_indices]])
        )
        logits = network.patch_classifier(features * dropout_masks[mask_offset : mask_offset + batch_size])
        F.binary_cross_entropy_with_logits(logits, targets).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
