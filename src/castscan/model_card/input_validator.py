"""Statistics of the training images, for input validation."""

from typing import Self

from pydantic import Field, PositiveInt, model_validator

from castscan.params.section import Section


class OodModel(Section):
    """An out-of-distribution (OOD) detector: a Mahalanobis distance limit on an image's global descriptor."""

    center: list[float] = Field(alias="centre")
    whitening: list[list[float]]
    max_distance: float = Field(gt=0, alias="limit")

    @model_validator(mode="after")
    def _check_shapes(self) -> Self:
        if {len(self.whitening), *map(len, self.whitening)} != {len(self.center)}:
            raise ValueError(f"whitening must be a square matrix of centre's length, {len(self.center)}")
        return self


class InputValidatorCard(Section):
    image_size: tuple[PositiveInt, PositiveInt] | None = Field(None, alias="size")
    """Width and height, if all training images had the same size."""
    scale: float = Field(1.0, ge=0.001, le=16)
    """The scale at which sharpness is measured: that of the network's input."""
    ranges: dict[str, tuple[float | None, float | None]] = {}
    """The minimum and maximum accepted value of each quality metric."""
    medians: dict[str, float] = Field({}, alias="usual")
    """The median of each quality metric whose decrease attenuates detection scores."""
    ood_model: OodModel | None = Field(None, alias="looks")
