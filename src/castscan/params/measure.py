"""Segmentation and measurement of defects."""

from typing import Literal, get_args

from pydantic import Field

from castscan.params.section import Section

SegmentationMethod = Literal["enclosing_circle", "hough_circle", "contour", "learned"]
SEGMENTATION_METHODS: tuple[SegmentationMethod, ...] = get_args(SegmentationMethod)


class MeasureParams(Section):
    mm_per_pixel: float | None = Field(None, gt=0)
    """The image scale. If it is set, sizes are also reported in millimeters."""
    segmentation_methods: dict[str, SegmentationMethod] = Field({}, alias="routines")
    """Sets the segmentation method that outlines a class's defects. Other classes use the method that scores best on
    the val split or, if the labels have no masks, the published method."""
