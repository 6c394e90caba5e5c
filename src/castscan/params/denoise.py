"""The denoising filter that is applied to every image."""

from typing import Literal

from pydantic import Field

from castscan.params.section import Section

FilterName = Literal["none", "median", "gaussian", "mean", "bilateral", "dct"]


class DenoiseParams(Section):
    filter: Literal[FilterName, "best"] = "none"
    """The filter to apply. `best` selects the filter that scores highest in the comparison."""
    image_count: int = Field(20, ge=1, le=1000, alias="photos")
    """The number of images on which the filters are compared."""
    noise_sigma: float = Field(10, ge=1, le=100, alias="noise")
    """The standard deviation, in gray levels, of the noise that the comparison adds for the filters to remove."""
