"""A model's data-dependent input and architecture settings. `training/plan.py` derives them."""

from typing import Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from castscan.images import PixelRange
from castscan.model_card.fields import declare_format_2_field
from castscan.params.section import Section


class Plan(Section):
    scale: float = Field(ge=0.001, le=16)
    """The resize factor from an image to the finest pyramid level."""
    level_count: int = Field(1, ge=1, le=16, alias="levels")
    """The number of pyramid levels, each half the size of the previous one."""
    max_object_size: float = Field(96, ge=1, le=100_000, alias="reach")
    """The longest side of a defect that is assigned to a level, in that level's pixels. The last level has no limit."""
    crop_size: int = Field(ge=32, alias="window")
    stride: Literal[4, 8]
    depth: Literal[16, 32]
    batch_size: int = Field(ge=1, alias="batch")
    channels: Literal[1, 3]
    anchors: list[tuple[PositiveFloat, PositiveFloat]]
    """Nine widths and heights in network input pixels, smallest first."""
    class_weights: list[float]
    use_whole_images: bool = Field(False, alias="whole_photos")
    use_rotation: bool = Field(True, alias="turns")
    """Whether a defect may have any orientation, so that training rotates the crops."""
    use_segmentation: bool = Field(False, alias="regions")
    """Whether the network's score columns are followed by one segmentation map column per class."""
    pixel_range: PixelRange | None = declare_format_2_field()
    """The values that map to black and white in an image of more than 8 bits."""

    @model_validator(mode="after")
    def _check_pixel_range(self) -> Self:
        if self.pixel_range and not self.pixel_range.low < self.pixel_range.high:
            raise ValueError(f"pixel_range must be ascending, and is {list(self.pixel_range)}")
        return self
