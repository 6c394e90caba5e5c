"""Overrides for the plan that is derived from the training boxes."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat

from castscan.params.section import Section


class PlanParams(Section):
    scale: float | None = Field(None, ge=0.01, le=4)
    """The factor by which an image is resized for the network."""
    level_count: int | None = Field(None, ge=1, le=8, alias="levels")
    """The number of sizes at which each image is searched. Each size is half of the previous one."""
    crop_size: int | None = Field(None, ge=64, le=4096, multiple_of=32, alias="window")
    """The side length of a training crop, in pixels."""
    stride: Literal[4, 8] | None = None
    """The spacing of the finest grid of predictions, in pixels."""
    fine_stride_threshold: float | None = Field(None, gt=0, le=1000, alias="fine_below")
    """The stride is 4 instead of 8 if small defects span fewer pixels than this. With null, the limit is 8 for
    pinpoint and 16 for the other detectors."""
    depth: Literal[16, 32] | None = None
    """The stride of the last backbone stage that is used."""
    batch_size: int | None = Field(None, ge=1, le=1024, alias="batch")
    """The number of crops in a training step."""
    channels: Literal[1, 3] | None = None
    """The number of input channels: 1 for grayscale, or 3 for color."""
    anchors: list[tuple[PositiveFloat, PositiveFloat]] | None = Field(None, min_length=9, max_length=9)
    """The widths and heights of the nine anchor boxes, in pixels of the resized image."""
    class_weights: dict[str, NonNegativeFloat] = {}
    """How often each class is sampled in training, relative to the others."""
    use_rotation: bool | None = Field(None, alias="turns")
    """Whether a defect can occur at any angle. If not, training crops are only flipped and slightly rotated."""
    use_segmentation: bool | None = Field(None, alias="regions")
    """Whether pinpoint also reports the connected regions of its segmentation map as defects."""
    use_whole_images: bool = Field(False, alias="whole_photos")
    """Whether to train on whole images, resized to fit `window`, as the published methods do."""
