"""Training hyperparameters. Each detector's section extends these with its architecture's."""

from typing import Literal

from pydantic import Field

from castscan.params.section import Section

Schedule = Literal["cosine", "late", "step", "plateau", "constant"]


class Phase(Section):
    """A training phase with its own optimizer and schedule."""

    step_fraction: float = Field(1, gt=0, alias="share")
    """The phase's length relative to the other phases. They divide the steps that remain after the phases with
    `epochs`."""
    epochs: int | None = Field(None, ge=1)
    """A fixed length in epochs, which overrides `share`."""
    trainable_groups: list[str] | None = Field(None, alias="parts")
    """The parts of the network that are trained in this phase. With null, all are trained."""
    learning_rate: float | None = Field(None, gt=0, le=1, alias="rate")
    """Overrides the detector's `rate`."""
    batch_size: int | None = Field(None, ge=1, le=1024, alias="batch")
    """Overrides the detector's `batch`."""
    schedule: Schedule | None = None
    """Overrides the detector's `schedule`."""


class Recipe(Section):
    # A subclass that overrides a field's default must repeat its alias.
    enabled: bool = True
    """Whether to train this detector."""
    initial_weights: str | None = Field(None, alias="start")
    """The initial weights: a model directory, a checkpoint, or `random`. With null, training starts from the
    ImageNet backbone."""
    steps: int = Field(300, ge=1, le=10_000_000)
    """The number of training steps."""
    epochs: int | None = Field(None, ge=1, le=100_000)
    """The number of passes over the training images and their augmented versions. It overrides `steps`."""
    batch_size: int | None = Field(None, ge=1, le=1024, alias="batch")
    """Overrides the plan's batch size."""
    optimizer: Literal["adamw", "adam", "sgd"] = Field("adamw", alias="optimiser")
    """The optimization algorithm."""
    learning_rate: float = Field(2e-3, gt=0, le=1, alias="rate")
    """The peak learning rate."""
    backbone_lr_factor: float = Field(0.3, ge=0, le=10, alias="backbone_rate")
    """The backbone's learning rate, as a multiple of `rate`."""
    weight_decay: float = Field(0.01, ge=0, le=1, alias="decay")
    """The optimizer's weight decay."""
    momentum: float = Field(0.9, ge=0, lt=1)
    """SGD's momentum, or Adam's first beta."""
    warmup_steps: int = Field(20, ge=0, alias="warmup")
    """The number of steps over which the learning rate rises at the start of each phase."""
    schedule: Schedule = "cosine"
    """How the learning rate decays: `late` lowers it over the last 40% of a phase, `step` after two thirds of a
    phase, and `plateau` when the val loss stops improving."""
    lr_decay_factor: float = Field(0.1, gt=0, lt=1, alias="drop")
    """The factor by which the `step` and `plateau` schedules multiply the learning rate."""
    lr_decay_patience: int = Field(3, ge=1, alias="drop_patience")
    """The number of epochs without a better val loss after which `plateau` lowers the learning rate."""
    early_stopping_patience: int | None = Field(None, ge=1, alias="stop_patience")
    """The number of epochs without a better val loss after which a `plateau` phase stops."""
    use_ema: bool = Field(True, alias="average")
    """Whether to save an exponential moving average of the weights instead of the final weights."""
    mining_round_count: int = Field(0, ge=0, le=100, alias="mining")
    """The number of hard-negative mining rounds per phase. Each round finds false alarms in the training images,
    which are then sampled more often."""
    phases: list[Phase] = Field([Phase()], min_length=1)
    """The training phases, which run in order."""
