"""The pass/reject threshold: an order statistic of the defective val parts' scores.

If k of n parts score below the threshold, the true escape rate follows Beta(k + 1, n - k) for any score
distribution, so the binomial bound holds for new parts although the threshold was selected on these.
"""

from bisect import bisect_right
from collections.abc import Sequence

from castscan.errors import CastscanError
from castscan.evaluation.confidence_intervals import (
    CONFIDENCE,
    compute_required_part_count,
    compute_upper_bound,
    format_percent,
)
from castscan.model_card.verdict import VerdictCard
from castscan.text import format_count

THRESHOLD_MARGIN = 0.85  # multiplies the minimum score when no val part may escape
NUMERICAL_MARGIN = 0.98  # otherwise: the part that set the threshold must stay rejected with another CPU's rounding


def calibrate_threshold(defective_scores: Sequence[float], max_escape_rate: float) -> VerdictCard:
    scores = sorted(defective_scores)
    part_count = len(scores)
    require_defective_parts(part_count)
    feasible_rank_count = bisect_right(
        range(part_count), max_escape_rate, key=lambda escape_count: compute_upper_bound(escape_count, part_count)
    )
    allowed_escape_count = max(feasible_rank_count - 1, 0)
    threshold = scores[allowed_escape_count] * (NUMERICAL_MARGIN if allowed_escape_count else THRESHOLD_MARGIN)
    escape_bound = max_escape_rate if feasible_rank_count else compute_upper_bound(0, part_count)
    missing_part_count = 0 if feasible_rank_count else compute_required_part_count(max_escape_rate) - part_count
    return VerdictCard(
        threshold=threshold,
        max_escape_rate=max_escape_rate,
        escape_bound=escape_bound,
        defective_part_count=part_count,
        missing_part_count=missing_part_count,
        statement=_format_statement(threshold, escape_bound, part_count, missing_part_count, max_escape_rate),
    )


def require_defective_parts(part_count: int) -> None:
    if not part_count:
        raise CastscanError(
            "The val split has no defective part, so no threshold can be set and nothing is released. "
            "Add defective parts to val, raise split.val, or loosen verdict.rules if they accept every defect."
        )


def _format_statement(
    threshold: float, escape_bound: float, part_count: int, missing_part_count: int, max_escape_rate: float
) -> str:
    statement = (
        f"At most {format_percent(escape_bound)} of defective parts pass ({CONFIDENCE:.0%} confidence, "
        f"from {format_count(part_count, 'defective val part')})."
    )
    if missing_part_count:
        statement += f" To support {format_percent(max_escape_rate)}, val needs {missing_part_count} more."
    if threshold == 0:
        statement += " Every part is rejected, because the model finds nothing at all on a defective val part."
    return statement
