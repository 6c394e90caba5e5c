"""Fine-tuning of source models on the target dataset."""

from pydantic import Field

from castscan.params.section import DetectorName, Section


class TransferParams(Section):
    detectors: list[DetectorName] = ["pinpoint"]
    """Each of these detectors is trained twice on the target dataset: from its source weights and, as a control,
    from its generic initial weights."""
    schedule_fraction: float = Field(0.3, gt=0, le=10, alias="length")
    """The length of each of those trainings, as a fraction of the detector's own training length."""
    scale: float | None = Field(None, ge=0.01, le=4)
    """Overrides `plan.scale` for the target dataset."""
