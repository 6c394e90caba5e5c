"""The pass/reject threshold, the acceptance rules, and the escape rate that they support."""

from pydantic import Field

from castscan.model_card.fields import Fraction, declare_format_2_field
from castscan.params.section import Section


class AcceptanceRule(Section):
    """The rule for one class. Lengths are in image pixels."""

    max_count: int = Field(0, ge=0, le=99, alias="allow")
    ignore_below: float | None = Field(None, gt=0)
    length_error: float | None = Field(None, ge=0)
    """How much a measured length underestimated the ground truth on val. If None, no defect is accepted."""
    max_length: float | None = declare_format_2_field(gt=0)
    """The longest defect that `max_count` applies to. Format 1 has none, so its `max_count` accepts nothing."""

    @property
    def has_size_limit(self) -> bool:
        return self.ignore_below is not None or self.max_length is not None


class VerdictCard(Section):
    threshold: Fraction = 0.3
    """A part is rejected if its score is at least this."""
    rules: dict[str, AcceptanceRule] = {}
    baseline_scores: dict[str, Fraction] = Field({}, alias="noise")
    """Each class's mean score on normal training parts. The higher it is, the more a low score is discounted."""
    max_escape_rate: Fraction | None = None
    """The requested limit."""
    escape_bound: Fraction | None = None
    """The 95% upper confidence bound, from val, on the fraction of defective parts that pass."""
    defective_part_count: int = Field(0, ge=0, alias="defective_parts")
    """The number of defective parts in val, counting each group once."""
    missing_part_count: int | None = Field(None, ge=0, alias="more_parts_needed")
    """The number of additional defective val parts needed to support `max_escape_rate`."""
    unvalidated_classes: list[str] = []
    """Classes that no test part has."""
    statement: str = "Not released: the threshold was not set on val, so the escape rate is not known."
    """A human-readable summary of the fields above."""

    @property
    def requires_sizes(self) -> bool:
        return any(rule.has_size_limit for rule in self.rules.values())
