"""The detector interface that the trainer and the runtimes depend on."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import NamedTuple

from torch import Tensor, nn


class Target(NamedTuple):
    """The ground truth of one training crop, in crop coordinates."""

    boxes: Tensor  # N x 4, xyxy
    labels: Tensor  # N
    ignored_boxes: Tensor  # M x 4: defects that are heavily truncated or belong to another level; not background
    mask: Tensor | None = None  # at half the crop size: 0 for background, or label + 1


class Detector(nn.Module, ABC):
    """Constructed as `Detector(class_count, plan, params)`, with random weights and no download.

    `pixels` is float32 in [0, 255], batch x `plan.channels` x height x width, and RGB if it has three channels.
    Height and width are multiples of 32.
    """

    @abstractmethod
    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Return predictions before NMS: xyxy boxes (batch x N x 4) and scores (batch x N x class_count).

        With `plan.use_segmentation`, the scores are followed by the fraction of the cell that each class occupies.
        """

    @abstractmethod
    def compute_losses(self, pixels: Tensor, targets: list[Target]) -> dict[str, Tensor]:
        """Return weighted loss terms by name, which the trainer sums. Also called in eval mode, for the val loss."""

    @abstractmethod
    def get_parameter_groups(self) -> dict[str, list[nn.Module]]:
        """Return all layers, in the groups that a phase can train or freeze. One group must be named `backbone`.

        The group names are the values of a phase's `parts` in params.yaml.
        """

    @abstractmethod
    def load_imagenet_weights(self) -> None:
        """Initialize the backbone from ImageNet pretraining."""

    def read_checkpoint(self, path: Path) -> dict[str, Tensor]:
        """Read a user-supplied checkpoint, and return its weights under this network's state_dict keys."""
        from castscan.models.common.weights import read_state_dict

        return read_state_dict(path)
