"""Resolve a recipe's phases to step counts, and provide each phase's optimizer and learning rate schedule."""

import math
from dataclasses import dataclass

import torch

from castscan.errors import CastscanError
from castscan.models.common.protocol import Detector
from castscan.params.recipe import Recipe

_FINAL_LR_FACTOR = 0.02  # at the end of the `cosine` and `late` schedules
_LATE_DECAY_FRACTION = 0.4  # of the phase's steps


@dataclass(frozen=True)
class ResolvedPhase:
    """A phase with the recipe's and the plan's defaults applied."""

    step_count: int
    steps_per_epoch: int
    batch_size: int
    learning_rate: float
    schedule: str
    trainable_groups: list[str] | None


def resolve_phases(recipe: Recipe, default_batch_size: int, epoch_size: int, process_count: int) -> list[ResolvedPhase]:
    """Resolve `recipe.phases`. `epoch_size` is the number of training images plus their augmentations."""
    total_fraction = sum(phase.step_fraction for phase in recipe.phases if not phase.epochs)
    batch_sizes = [phase.batch_size or recipe.batch_size or default_batch_size for phase in recipe.phases]
    epoch_step_counts = [math.ceil(epoch_size / (batch_size * process_count)) for batch_size in batch_sizes]
    resolved_phases = []
    remaining_length = float(recipe.epochs or recipe.steps)
    for phase, steps_per_epoch in zip(recipe.phases, epoch_step_counts, strict=True):
        if phase.epochs:
            remaining_length -= phase.epochs * (1 if recipe.epochs else steps_per_epoch)
    for phase, batch_size, steps_per_epoch in zip(recipe.phases, batch_sizes, epoch_step_counts, strict=True):
        if phase.epochs:
            step_count = phase.epochs * steps_per_epoch
        else:
            phase_length = remaining_length * phase.step_fraction / total_fraction
            step_count = max(1, round(phase_length * (steps_per_epoch if recipe.epochs else 1)))
        learning_rate, schedule = phase.learning_rate or recipe.learning_rate, phase.schedule or recipe.schedule
        resolved_phases.append(
            ResolvedPhase(step_count, steps_per_epoch, batch_size, learning_rate, schedule, phase.trainable_groups)
        )
    return resolved_phases


def compute_lr_factor(recipe: Recipe, phase: ResolvedPhase, step: int, lr_decay_count: int) -> float:
    """Return the fraction of the peak learning rate at `step` of `phase`, after `lr_decay_count` plateaus."""
    warmup_factor = min(1, (step + 1) / max(1, min(recipe.warmup_steps, phase.step_count // 4)))
    if phase.schedule == "cosine":
        return warmup_factor * (
            _FINAL_LR_FACTOR + (1 - _FINAL_LR_FACTOR) * (1 + math.cos(math.pi * step / phase.step_count)) / 2
        )
    if phase.schedule == "late":
        return warmup_factor * min(1, _FINAL_LR_FACTOR + (1 - step / phase.step_count) / _LATE_DECAY_FRACTION)
    if phase.schedule == "step":
        lr_decay_count = int(3 * step >= 2 * phase.step_count)
    return warmup_factor * recipe.lr_decay_factor**lr_decay_count


def set_trainable_groups(detector: Detector, trainable_groups: list[str] | None) -> None:
    """Freeze the weights and batch norm statistics of every parameter group that is not in `trainable_groups`."""
    parameter_groups = detector.get_parameter_groups()
    if unknown_groups := sorted(set(trainable_groups or ()) - set(parameter_groups)):
        raise CastscanError(
            f"A phase in params.yaml has {unknown_groups} in `parts`, "
            f"but this detector's parameter groups are {list(parameter_groups)}."
        )
    detector.train()
    for group_name, modules in parameter_groups.items():
        is_trainable = trainable_groups is None or group_name in trainable_groups
        for module in modules:
            module.train(is_trainable).requires_grad_(is_trainable)


def build_optimizer(detector: Detector, recipe: Recipe, phase: ResolvedPhase) -> torch.optim.Optimizer:
    param_groups = []
    for group_name, modules in detector.get_parameter_groups().items():
        peak_lr = phase.learning_rate * (recipe.backbone_lr_factor if group_name == "backbone" else 1)
        trainable_weights = [weight for module in modules for weight in module.parameters() if weight.requires_grad]
        for use_decay in (True, False):  # biases and normalization layers get no weight decay
            if weights := [weight for weight in trainable_weights if (weight.ndim > 1) == use_decay]:
                param_groups.append(
                    {"params": weights, "peak_lr": peak_lr, "weight_decay": recipe.weight_decay * use_decay}
                )
    if recipe.optimizer == "sgd":
        return torch.optim.SGD(param_groups, phase.learning_rate, momentum=recipe.momentum, foreach=True)
    optimizer_class = torch.optim.AdamW if recipe.optimizer == "adamw" else torch.optim.Adam
    return optimizer_class(param_groups, phase.learning_rate, betas=(recipe.momentum, 0.99), fused=True)
