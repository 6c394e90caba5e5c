"""The synthetic demo datasets."""

from pydantic import Field

from castscan.params.section import Section


class DemoParams(Section):
    source_image_count: int = Field(300, ge=12, le=20_000, alias="source_photos")
    """The number of synthetic images of the source part type."""
    target_image_count: int = Field(80, ge=12, le=20_000, alias="target_photos")
    """The number of synthetic images of the target part type."""
    seed: int = Field(0, ge=0)
    """The random seed for generating the images."""
