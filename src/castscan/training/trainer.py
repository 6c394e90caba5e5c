"""The training loop that all four detectors share."""

import copy
import logging
import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch
from lightning.fabric import Fabric
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn
from tqdm import tqdm

from castscan.errors import CastscanError
from castscan.models.common.protocol import Detector
from castscan.models.common.weights import wrap_detector
from castscan.params.recipe import Recipe
from castscan.training.batches import iter_batches
from castscan.training.checkpoint import Checkpoint
from castscan.training.crop_sampler import CropAnchor, CropSampler
from castscan.training.hardware import disable_depthwise_autocast
from castscan.training.mining import mine_hard_negatives
from castscan.training.optimizer_step import Batch, LossModule, OptimizerStep
from castscan.training.schedule import (
    ResolvedPhase,
    build_optimizer,
    compute_lr_factor,
    resolve_phases,
    set_trainable_groups,
)

logger = logging.getLogger(__name__)

CHECKPOINT_INTERVAL_SECONDS = 30
_CURVE_POINT_COUNT = 100
_EMA_INTERVAL_STEPS = 4
_EMA_HORIZON_FRACTION = 0.1


@dataclass
class TrainerState:
    """The state needed to resume training, apart from the weights and the optimizer."""

    phase_index: int = 0
    phase_step: int = 0
    global_step: int = 0
    best_val_loss: float = math.inf
    plateau_epoch_count: int = 0
    lr_decay_count: int = 0
    should_stop: bool = False
    hard_negatives: list[tuple[int, list[list[float]], int]] = field(default_factory=list)
    pending_losses: list[Tensor] = field(default_factory=list)  # since the last point of `loss_curve`
    loss_curve: list[dict[str, float]] = field(default_factory=list)
    elapsed_seconds: float = 0
    loading_seconds: float = 0


class Trainer:
    def __init__(
        self,
        fabric: Fabric,
        detector: Detector,
        recipe: Recipe,
        train_sampler: CropSampler,
        val_sampler: CropSampler | None,
        seed: int,
        checkpoint: Checkpoint,
        log_metrics: Callable[[int, dict[str, float]], None],
    ) -> None:
        self.fabric, self.recipe, self.seed = fabric, recipe, seed
        self.checkpoint, self.log_metrics = checkpoint, log_metrics
        self.train_sampler, self.val_sampler = train_sampler, val_sampler
        self.detector = detector.to(fabric.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.ema_detector = copy.deepcopy(self.detector).eval().requires_grad_(False)
        if fabric.device.type == "cpu":
            disable_depthwise_autocast(self.detector)
        self.phases = resolve_phases(recipe, train_sampler.plan.batch_size, train_sampler.epoch_size, fabric.world_size)
        self.total_steps = sum(phase.step_count for phase in self.phases)
        self.state = TrainerState()

    def fit(self, checkpoint_state: dict[str, Any] | None = None) -> Detector:
        """Run all phases, resuming from `checkpoint_state` if it is given, and return the detector to save."""
        if checkpoint_state:
            self.detector.load_state_dict(checkpoint_state["detector"])
            self.ema_detector.load_state_dict(checkpoint_state["ema_detector"])
            self.state = TrainerState(**checkpoint_state["trainer_state"])
            self.state.pending_losses = [loss.to(self.fabric.device) for loss in self.state.pending_losses]
            logger.info("Resuming at step %d of %d", self.state.global_step, self.total_steps)
        self._last_update_time = self._last_checkpoint_time = time.perf_counter()
        is_quiet = not self.fabric.is_global_zero
        with tqdm(
            total=self.total_steps, initial=self.state.global_step, unit="step", disable=is_quiet, mininterval=2
        ) as progress_bar:
            for phase in self.phases[self.state.phase_index :]:
                self._run_phase(phase, checkpoint_state and checkpoint_state["optimizer"], progress_bar)
                checkpoint_state, state = None, self.state
                state.phase_index, state.phase_step, state.best_val_loss = state.phase_index + 1, 0, math.inf
                state.plateau_epoch_count, state.lr_decay_count, state.should_stop = 0, 0, False
        self._add_curve_point(0)
        return self.ema_detector if self.recipe.use_ema else self.detector.eval()

    def _run_phase(self, phase: ResolvedPhase, optimizer_state: dict[str, Any] | None, progress_bar: tqdm) -> None:
        state, device = self.state, self.fabric.device
        set_trainable_groups(self.detector, phase.trainable_groups)
        optimizer_step = OptimizerStep(
            self.fabric, self.detector, build_optimizer(self.detector, self.recipe, phase), optimizer_state
        )
        ema_tensor_lists = self._collect_ema_tensors()
        seed = [self.seed, self.fabric.global_rank, state.phase_index]
        mining_steps = {
            round(phase.step_count * (index + 1) / (self.recipe.mining_round_count + 2))
            for index in range(self.recipe.mining_round_count)
        }
        for end_step in sorted((mining_steps | {phase.step_count}) - {0}):
            if state.phase_step >= end_step or state.should_stop:
                continue
            self.train_sampler.set_hard_negatives(
                [
                    CropAnchor(image_index, np.array(vertices), weight)
                    for image_index, vertices, weight in state.hard_negatives
                ]
            )
            for pixels, targets in iter_batches(
                self.train_sampler, seed, phase.batch_size, range(state.phase_step, end_step), device
            ):
                state.loading_seconds += self._update_timer()
                lr_factor = compute_lr_factor(self.recipe, phase, state.phase_step, state.lr_decay_count)
                # Seed per step, so that a resumed run draws the same random numbers as an uninterrupted one.
                torch.manual_seed(int(np.random.SeedSequence([*seed, state.phase_step]).generate_state(1)[0]))
                state.pending_losses.append(optimizer_step.update_weights(pixels, targets, lr_factor))
                state.phase_step += 1
                state.global_step += 1
                if state.global_step % _EMA_INTERVAL_STEPS == 0 or state.phase_step == phase.step_count:
                    self._update_ema(*ema_tensor_lists)
                if state.global_step % max(1, min(50, self.total_steps // _CURVE_POINT_COUNT)) == 0:
                    self._add_curve_point(phase.learning_rate * lr_factor)
                    progress_bar.set_postfix(loss=f"{state.loss_curve[-1]['loss']:.3f}", refresh=False)
                if phase.schedule == "plateau" and state.phase_step % phase.steps_per_epoch == 0:
                    self._update_plateau_schedule(phase)
                if state.phase_step == end_step < phase.step_count:
                    self._run_mining_round(seed)
                progress_bar.update()
                self._update_timer()
                if self._last_update_time - self._last_checkpoint_time >= CHECKPOINT_INTERVAL_SECONDS:
                    self._save_checkpoint(optimizer_step.get_state())
                if state.should_stop:
                    break

    def _build_divergence_error(self) -> CastscanError:
        return CastscanError(
            f"Training diverged: the loss was NaN or infinite by step {self.state.global_step}. In params.yaml, "
            f"lower this detector's `rate` (now {self.recipe.learning_rate:g}) to a third, "
            "or set train.precision: fp32."
        )

    def _update_timer(self) -> float:
        delta_seconds = time.perf_counter() - self._last_update_time
        self._last_update_time += delta_seconds
        self.state.elapsed_seconds += delta_seconds
        return delta_seconds

    def _collect_ema_tensors(self) -> tuple[list[Tensor], list[Tensor]]:
        ema_tensors, model_tensors = (
            [tensor for tensor in network.state_dict().values() if tensor.is_floating_point()]
            for network in (self.ema_detector, self.detector)
        )
        return ema_tensors, model_tensors

    def _update_ema(self, ema_tensors: list[Tensor], model_tensors: list[Tensor]) -> None:
        # The EMA's horizon is a fixed fraction of `global_step`, so that it suits any training length.
        decay = max(0.0, 1 - _EMA_INTERVAL_STEPS / (_EMA_HORIZON_FRACTION * self.state.global_step))
        get_ema_multi_avg_fn(decay)(ema_tensors, model_tensors, None)

    def _add_curve_point(self, learning_rate: float) -> None:
        state = self.state
        if not state.pending_losses:
            return
        # Losses are read only here, because reading one synchronizes with the GPU.
        loss = float(self.fabric.all_reduce(torch.stack(state.pending_losses).mean()))  # type: ignore[arg-type]
        if not math.isfinite(loss):
            raise self._build_divergence_error()
        state.pending_losses.clear()
        state.loss_curve.append(
            {"step": state.global_step, "loss": round(loss, 5), "rate": float(f"{learning_rate:.4g}")}
        )
        self.log_metrics(state.global_step, {"loss": loss, "rate": learning_rate})

    @torch.no_grad()
    def _update_plateau_schedule(self, phase: ResolvedPhase) -> None:
        assert self.val_sampler is not None
        state, val_sampler = self.state, self.val_sampler
        steps = range(math.ceil(val_sampler.epoch_size / phase.batch_size))
        loss_module = LossModule(self.detector).eval()
        torch.manual_seed(self.seed)
        with self.fabric.autocast():
            losses = [
                loss_module(Batch(*batch))
                for batch in iter_batches(val_sampler, [self.seed], phase.batch_size, steps, self.fabric.device)
            ]
        set_trainable_groups(self.detector, phase.trainable_groups)
        val_loss = float(self.fabric.all_reduce(torch.stack(losses).mean()))  # type: ignore[arg-type]
        self.log_metrics(state.global_step, {"val_loss": val_loss})
        state.plateau_epoch_count = 0 if val_loss < state.best_val_loss else state.plateau_epoch_count + 1
        state.best_val_loss = min(val_loss, state.best_val_loss)
        if state.plateau_epoch_count and state.plateau_epoch_count % self.recipe.lr_decay_patience == 0:
            state.lr_decay_count += 1
        if state.plateau_epoch_count == self.recipe.early_stopping_patience:
            logger.info("Stopping early: the val loss has not improved for %d epochs", state.plateau_epoch_count)
            state.should_stop = True

    def _run_mining_round(self, seed: list[int]) -> None:
        anchors = []
        if self.fabric.is_global_zero:
            with self.fabric.autocast():
                network = wrap_detector(self.ema_detector, self.fabric.device)
                anchors = mine_hard_negatives(network, self.train_sampler, [*seed, self.state.phase_step])
        self.state.hard_negatives += [
            (anchor.image_index, anchor.vertices.tolist(), anchor.weight) for anchor in self.fabric.broadcast(anchors)
        ]

    def _save_checkpoint(self, optimizer_state: dict[str, Any]) -> None:
        self._last_checkpoint_time = self._last_update_time
        if self.fabric.is_global_zero:
            weights = {"detector": self.detector.state_dict(), "ema_detector": self.ema_detector.state_dict()}
            self.checkpoint.save_state({**weights, "optimizer": optimizer_state, "trainer_state": asdict(self.state)})
