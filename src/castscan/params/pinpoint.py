"""pinpoint, castscan's own detector."""

from pydantic import Field

from castscan.params.recipe import Recipe, Schedule


class PinpointParams(Recipe):
    backbone: str = "mobilenetv4_conv_small.e2400_r224_in1k"
    """A timm model's name, or a directory with its config.json and model.safetensors."""
    neck_channels: int = Field(96, ge=8, le=512, multiple_of=8, alias="width")
    """The number of channels in the top-down path. Stride 4 has half as many."""
    use_tta: bool = Field(False, alias="flips")
    """Whether inspection averages the predictions for four flips of each image (test-time augmentation). This is
    more accurate, and four times slower."""
    learning_rate: float = Field(4e-3, gt=0, le=1, alias="rate")
    """The peak learning rate."""
    backbone_lr_factor: float = Field(0.07, ge=0, le=10, alias="backbone_rate")
    """The backbone's learning rate, as a multiple of `rate`."""
    weight_decay: float = Field(0.1, ge=0, le=1, alias="decay")
    """The optimizer's weight decay."""
    schedule: Schedule = "late"
    """How the learning rate decays: `late` lowers it over the last 40% of a phase, `step` after two thirds of a
    phase, and `plateau` when the val loss stops improving."""
    mining_round_count: int = Field(2, ge=0, le=100, alias="mining")
    """The number of hard-negative mining rounds per phase. Each round finds false alarms in the training images,
    which are then sampled more often."""
