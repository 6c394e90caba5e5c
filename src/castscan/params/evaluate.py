"""The score threshold for precision and recall, and the foundry's specification."""

from pydantic import Field

from castscan.params.section import Section


class EvaluateParams(Section):
    score_threshold: float = Field(0.3, ge=0, le=1, alias="score")
    """Detections with at least this score count toward precision and recall. It is also the threshold for the part
    rates by which the detectors are compared."""
    min_recall: float = Field(0.95, ge=0, le=1)
    """The minimum recall that the specification requires."""
    min_precision: float = Field(0.95, ge=0, le=1)
    """The minimum precision that the specification requires."""
    max_latency_seconds: float = Field(1, gt=0, alias="max_seconds")
    """The maximum time per image, in seconds, that the specification allows."""
