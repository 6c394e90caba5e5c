"""Per-class segmentation and measurement settings."""

from pydantic import Field

from castscan.params.measure import SegmentationMethod
from castscan.params.section import Section

PUBLISHED_CLASS_METHODS: dict[str, SegmentationMethod] = {"binder": "enclosing_circle", "hole": "hough_circle"}


class SegmentationCard(Section):
    mm_per_pixel: float | None = Field(None, gt=0)
    methods: dict[str, SegmentationMethod] = Field({}, alias="routines")
    """By class name. Other classes use their published method."""
    weights: dict[str, list[float]] = {}
    """The `learned` method's weights, for the classes that had ground-truth masks."""

    def get_method(self, class_name: str) -> SegmentationMethod:
        return self.methods.get(class_name) or PUBLISHED_CLASS_METHODS.get(class_name.lower(), "contour")
