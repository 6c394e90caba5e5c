"""Dataset directories, and how their annotations are read."""

import re
from typing import Literal

from pydantic import Field, field_validator

from castscan.params.section import Section


class DatasetsParams(Section):
    source: str = "data/demo/source"
    """The directory of labeled images."""
    target: str | None = None
    """The directory of a second part type with few images, for transfer learning. Omit the key if there is none."""

    @property
    def release_dataset_name(self) -> str:
        """The dataset that the released model is trained for."""
        return "target" if self.target else "source"


class DataParams(Section):
    unlabeled_policy: Literal["stop", "healthy", "skip"] = Field("stop", alias="unlabelled")
    """What to do with an image that has no label and no indication that it is defect-free. `healthy` treats it as
    defect-free."""
    class_mapping: dict[str, str] = Field({}, alias="rename")
    """Maps old class names to new ones. Classes that map to the same name are merged."""
    ignored_classes: list[str] = Field([], alias="ignore")
    """The classes that are not defects."""
    normal_directory_keywords: list[str] = Field(
        ["ok", "okay", "good", "healthy", "free", "=normal", "=normal test", "=pass", "=passed", "良品", "合格"],
        alias="healthy_folders",
    )
    """Unlabeled images are defect-free if their directory's name contains one of these words. An entry such as
    `=word` must match the whole name."""
    defective_directory_keywords: list[str] = Field(
        [
            *["def", "defective", "ng", "nok", "bad", "reject", "rejects", "rejected", "scrap", "faulty"],
            *["abnormal", "anomalous", "=anomaly", "=anomalies", "=ko"],
            *["=defect", "=defects", "=fail", "=failed", "不良", "不良品", "不合格"],
        ],
        alias="defective_folders",
    )
    """Unlabeled images are defective if their directory's name contains one of these words. An entry such as
    `=word` must match the whole name."""
    group_pattern: str | None = r"([^/]+)\.rf\.[0-9a-f]{32}"
    """A regular expression. Images whose paths give the same match, or the same parts in parentheses, form one
    group. The default matches Roboflow's file names."""

    bit_depth: int | None = Field(None, ge=8, le=32)
    """The number of bits that 16-bit files use: 12 for Mono12 in the low bits, or 16 for data in the high bits.
    With null, it is measured from the images."""

    @field_validator("group_pattern")
    @classmethod
    def _check_group_pattern(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"not a regular expression: {error}") from error
        return pattern
