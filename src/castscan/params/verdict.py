"""The criteria for a pass or reject verdict."""

from typing import Self

from pydantic import Field, model_validator

from castscan.params.section import Section

LENGTH_KEYS = ("ignore_below", "max_length")


class RuleParams(Section):
    ignore_below_px: float | None = Field(None, gt=0)
    """A defect shorter than this many pixels is acceptable."""
    ignore_below_mm: float | None = Field(None, gt=0)
    """The same limit in millimeters. It needs `measure.mm_per_pixel`."""
    max_count: int = Field(0, ge=0, le=99, alias="allow")
    """The number of defects of this class that a part may have, not counting ignored ones. It needs a maximum
    length."""
    max_length_px: float | None = Field(None, gt=0)
    """The maximum length, in pixels, of a defect that `allow` covers. A longer defect rejects the part."""
    max_length_mm: float | None = Field(None, gt=0)
    """The same limit in millimeters. It needs `measure.mm_per_pixel`."""

    @model_validator(mode="after")
    def _check_limits(self) -> Self:
        for key in LENGTH_KEYS:
            if getattr(self, f"{key}_px") and getattr(self, f"{key}_mm"):
                raise ValueError(f"give {key}_px or {key}_mm, not both")
        has_max_length = self.max_length_px or self.max_length_mm
        if self.max_count and not has_max_length:
            raise ValueError(
                f"`allow: {self.max_count}` would accept defects of any size. Add `max_length_mm` or "
                "`max_length_px` with the longest that your drawing allows, or remove `allow`"
            )
        if has_max_length and "max_count" not in self.model_fields_set:
            raise ValueError("a maximum length needs `allow`, the count. To accept any number, use `ignore_below_mm`")
        return self


class VerdictParams(Section):
    max_escape_rate: float = Field(0.05, gt=0, lt=1)
    """The maximum fraction of defective parts that may pass."""
    anomaly_backbone: str | None = Field(None, alias="referee")
    """A timm vision transformer's name, or its directory, for an anomaly model that scores each part in addition to
    the detector. This is more accurate, and far slower."""
    rules: dict[str, RuleParams] = {}
    """The acceptance rules by class, such as `hole: {allow: 2, max_length_mm: 1.5}`. If a class has no rule, any
    defect of that class rejects the part."""

    @property
    def active_anomaly_backbone(self) -> str | None:
        """None if there are `rules`, because the anomaly model would reject the defects that they accept."""
        return None if self.rules else self.anomaly_backbone
