"""One optimizer step, at any precision and on any number of devices."""

from typing import Any

import torch
from lightning.fabric import Fabric
from torch import Tensor, nn

from castscan.models.common.protocol import Detector, Target

_MAX_GRADIENT_NORM = 10.0


class Batch:
    """Not a tuple or a dataclass, because Fabric would recurse into those and cast the boxes to half precision."""

    def __init__(self, pixels: Tensor, targets: list[Target]) -> None:
        self.pixels, self.targets = pixels, targets


class LossModule(nn.Module):
    """DDP and mixed precision wrap `forward`, but the `forward` of a detector is for inference."""

    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, batch: Batch) -> Tensor:
        losses = self.detector.compute_losses(batch.pixels, batch.targets)
        return torch.stack([loss.float() for loss in losses.values()]).sum()


class OptimizerStep:
    def __init__(
        self, fabric: Fabric, detector: Detector, optimizer: torch.optim.Optimizer, saved_state: dict[str, Any] | None
    ) -> None:
        self._fabric, self._optimizer = fabric, optimizer
        self._loss_module, self._fabric_optimizer = fabric.setup(LossModule(detector), optimizer)
        self._scaler = getattr(fabric.strategy.precision, "scaler", None)
        self._parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if saved_state:
            optimizer.load_state_dict(saved_state["optimizer"])
            if self._scaler:
                self._scaler.load_state_dict(saved_state["scaler"])

    def update_weights(self, pixels: Tensor, targets: list[Target], lr_factor: float) -> Tensor:
        """Take one step at `lr_factor` times the peak learning rate, and return the loss before the update."""
        for group in self._optimizer.param_groups:
            group["lr"] = group["peak_lr"] * lr_factor
        loss: Tensor = self._loss_module(Batch(pixels, targets))
        self._fabric.backward(loss)
        if self._scaler:
            self._scaler.unscale_(self._optimizer)
        nn.utils.clip_grad_norm_(self._parameters, _MAX_GRADIENT_NORM, foreach=True)
        self._fabric_optimizer.step()
        self._optimizer.zero_grad()
        return loss.detach()

    def get_state(self) -> dict[str, Any]:
        return {"optimizer": self._optimizer.state_dict(), "scaler": self._scaler and self._scaler.state_dict()}
