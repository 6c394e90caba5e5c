"""The result of inspecting one image. Python, `--jsonl`, HTTP and the database all use this definition.

The docstrings of the fields are published in the OpenAPI schema.
"""

from typing import Annotated, Literal, NotRequired, TypedDict

from pydantic import Field, with_config

# `class` is a keyword, so it needs the functional syntax.
_ClassField = TypedDict("_ClassField", {"class": Annotated[str, Field(description="One of the model's classes.")]})


@with_config(use_attribute_docstrings=True)
class Defect(_ClassField):
    """Sizes are in pixels. Those in millimeters are present if the model has `measure.mm_per_pixel`."""

    score: float
    """From 0 to 1."""
    box: list[float]
    """x1, y1, x2, y2 in pixels of the image, after its EXIF orientation is applied."""
    outline: list[list[float]]
    """The x, y vertices of the defect's polygon."""
    outlined_by: str
    """The segmentation method that produced `outline`."""
    box_stands_in: bool
    """Segmentation found no polygon, so the sizes are those of `box`."""
    area: float
    """The area inside `outline`."""
    length: float
    """The largest reading of a caliper on `outline`."""
    width: float
    """The smallest reading of a caliper on `outline`."""
    diameter: float
    """The diameter of a circle with the same area."""
    area_mm2: NotRequired[float]
    length_mm: NotRequired[float]
    width_mm: NotRequired[float]
    diameter_mm: NotRequired[float]


class AnomalyRegion(TypedDict):
    """The highest score of the anomaly map, and the box around it as x1, y1, x2, y2."""

    score: float
    box: list[float]


@with_config(use_attribute_docstrings=True)
class Record(TypedDict):
    """The result for one image."""

    file: str
    """The image's path, or the upload's name."""
    verdict: Literal["pass", "reject", "error"]
    """Only `pass` accepts a part."""
    score: float | None
    """From 0 to 1. The part is rejected at or above the model's threshold."""
    defects: list[Defect]
    """In descending order of score."""
    suspicion: NotRequired[AnomalyRegion]
    """The region for which the anomaly model rejected the part, if no reported defect covers it."""
    reason: NotRequired[str]
    """Why input validation rejected the image as unlike the training images."""
    error: NotRequired[str]
    """Why the image was not inspected."""
    width: NotRequired[int]
    """The image's width in pixels."""
    height: NotRequired[int]
    """The image's height in pixels."""
    sha256: str | None
    """The digest of the image's bytes."""
    model: str
    """The model ID."""
    part_id: NotRequired[str]
    """The ID that was sent with the image."""


def build_error_record(
    name: str, cause: str, model_id: str, digest: str | None = None, part_id: str | None = None
) -> Record:
    record = Record(file=name, verdict="error", error=cause, score=None, defects=[], sha256=digest, model=model_id)
    if part_id is not None:
        record["part_id"] = part_id
    return record
