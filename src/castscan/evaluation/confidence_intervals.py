"""Binomial proportions with exact (Clopper-Pearson) confidence bounds."""

import math

from scipy.special import betaincinv

from castscan.params.section import Section

CONFIDENCE = 0.95


class Rate(Section):
    """The proportion `count / total`. Each bound is one-sided, and `value` is None if `total` is 0."""

    count: int
    total: int

    def __str__(self) -> str:
        if not self.total:
            return "not known"
        return (
            f"{self.count} of {self.total} ({format_percent(self.value)}, at most {format_percent(self.upper_bound)})"
        )

    @property
    def value(self) -> float | None:
        return self.count / self.total if self.total else None

    @property
    def upper_bound(self) -> float:
        return compute_upper_bound(self.count, self.total)

    @property
    def lower_bound(self) -> float:
        return 1 - compute_upper_bound(self.total - self.count, self.total)


def compute_upper_bound(count: int, total: int) -> float:
    return 1.0 if count >= total else float(betaincinv(count + 1, total - count, CONFIDENCE))


def compute_required_part_count(escape_rate: float) -> int:
    """Return the number of defective parts that bound the escape rate at `escape_rate` if none of them escapes."""
    return math.ceil(math.log(1 - CONFIDENCE) / math.log(1 - escape_rate))


def format_percent(fraction: float | None) -> str:
    """Keep one decimal below 10% and above 90%, where specification limits lie: 94.6% must not read as 95%."""
    if fraction is None:
        return "not known"
    return f"{fraction:.0%}" if 0.1 <= fraction <= 0.9 else f"{round(fraction * 100, 1):g}%"
