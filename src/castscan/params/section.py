"""The base class of the sections of `params.yaml`."""

from typing import Literal, get_args

from pydantic import BaseModel, ConfigDict

DetectorName = Literal["yolov3pan", "frcnn", "yolov5", "pinpoint"]
DETECTORS: tuple[DetectorName, ...] = get_args(DetectorName)


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        # Code uses a field's name. Files use its alias, and their readers pass `by_name=False`.
        validate_by_name=True,
        serialize_by_alias=True,
    )
