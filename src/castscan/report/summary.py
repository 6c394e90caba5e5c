"""The report's conclusions as sentences, and the status of each requirement."""

from typing import Literal, NamedTuple

from castscan.evaluation.bootstrap import Estimate
from castscan.evaluation.confidence_intervals import format_percent
from castscan.evaluation.part_metrics import PartRates
from castscan.evaluation.results import ReleaseResult
from castscan.evaluation.scorecard import DetectionMetrics, is_at_least
from castscan.model_card.verdict import AcceptanceRule, VerdictCard
from castscan.params.evaluate import EvaluateParams
from castscan.text import format_count

HIGH_FALSE_ALARM_RATE = 0.1

type RequirementStatus = Literal["met", "not met", "unproven"]


class Requirement(NamedTuple):
    name: str
    required: str
    measured: str
    status: RequirementStatus


def describe_test_result(rates: PartRates) -> str:
    detected, false_alarms = rates.detection_rate, rates.false_alarms
    if not detected.total:
        return "The test split has no defective part, so the model has not been tested on any."
    sentence = (
        f"On parts it had never seen, the model caught {detected.count} of "
        f"{format_count(detected.total, 'defective part')}"
    )
    if not false_alarms.total:
        return f"{sentence}. How many good parts it would reject is not known, as the test has none."
    return f"{sentence} and wrongly rejected {false_alarms.count} of {format_count(false_alarms.total, 'good part')}."


def describe_escape_bound(verdict: VerdictCard, rates: PartRates) -> str:
    """State the escape rate to expect in production, unless the test `rates` contradict it."""
    bound, requested = format_percent(verdict.escape_bound), format_percent(verdict.max_escape_rate)
    if verdict.threshold == 0:
        return (
            "Do not use it: it finds nothing at all on a defective validation part, so the only safe threshold "
            "rejects every part. Train it for longer, or check that part's label."
        )
    if rates.escapes.lower_bound > (verdict.escape_bound or 1):
        return (
            f"Do not rely on it yet: the validation parts suggested that at most {bound} of defective parts would get "
            "through, and the test contradicts that. Look for a kind of defect or image that validation lacks."
        )
    sentence = f"On the line, expect at most {bound} of defective parts to get through"
    if not verdict.missing_part_count:
        return f"{sentence}, which is within the {requested} asked for."
    return (
        f"{sentence}. That is all that {format_count(verdict.defective_part_count, 'defective validation part')} can "
        f"prove; proving the {requested} asked for takes {verdict.missing_part_count} more."
    )


def describe_false_alarm_risk(verdict: VerdictCard, rates: PartRates) -> str:
    """Warn of a model that reaches its escape rate by rejecting many good parts. Empty otherwise."""
    if verdict.threshold == 0 or rates.false_alarms.lower_bound <= HIGH_FALSE_ALARM_RATE:
        return ""
    return "It rejects too many good parts to scrap on its word: have a person look at each reject."


def describe_rule(rule: AcceptanceRule | None, mm_per_pixel: float | None) -> str:
    """State which defects the released model accepts, given the length error that was measured on val."""

    def format_length(pixels: float) -> str:
        return f"{round(pixels * mm_per_pixel, 2):g} mm" if mm_per_pixel else f"{round(pixels, 2):g} px"

    if rule is None or not rule.has_size_limit:
        return "none"
    if rule.length_error is None:
        return "none: validation did not show that these can be measured reliably"
    error = format_length(rule.length_error)
    clauses = []
    if (rule.ignore_below or 0) > rule.length_error:
        clauses.append(f"any under {format_length(rule.ignore_below or 0)}")
    if rule.max_count and (rule.max_length or 0) > rule.length_error:
        clauses.append(f"up to {rule.max_count} on a part of at most {format_length(rule.max_length or 0)} each")
    if not clauses:
        return f"none: measured lengths can be {error} too short"
    return f"{', and '.join(clauses)}, after adding {error} to each length for measurement error"


def evaluate_requirements(
    release: ReleaseResult, verdict: VerdictCard, params: EvaluateParams, latency_seconds: float | None
) -> list[Requirement]:
    escapes = release.test_rates.escapes
    escape_status: RequirementStatus = "unproven" if verdict.missing_part_count else "met"
    if escapes.lower_bound > (verdict.max_escape_rate or 1):
        escape_status = "not met"
    requirements = [
        Requirement(
            "Defective parts that get through",
            f"at most {format_percent(verdict.max_escape_rate)}",
            f"at most {format_percent(verdict.escape_bound)}; {escapes.count} of {escapes.total} in the test",
            escape_status,
        )
    ]
    for name, rate, minimum in (
        ("Defects found and named correctly (recall)", release.test.recall, params.min_recall),
        ("Detections that are right (precision)", release.test.precision, params.min_precision),
    ):
        measured = f"{format_percent(rate.value)}, {rate.count} of {rate.total}" if rate.total else "not known"
        status = _to_status(is_at_least(rate, minimum) if rate.total else None)
        requirements.append(Requirement(name, f"at least {format_percent(minimum)}", measured, status))
    latency_status = _to_status(_is_within_latency(latency_seconds, params))
    return [
        *requirements,
        Requirement(
            "Time per image",
            f"under {params.max_latency_seconds:g} s",
            format_duration(latency_seconds),
            latency_status,
        ),
    ]


def get_overall_status(requirements: list[Requirement]) -> RequirementStatus:
    statuses = {requirement.status for requirement in requirements}
    return "not met" if "not met" in statuses else "unproven" if "unproven" in statuses else "met"


def get_detector_status(
    metrics: DetectionMetrics, latency_seconds: float | None, params: EvaluateParams
) -> RequirementStatus:
    return _to_status(metrics.meets_specification and _is_within_latency(latency_seconds, params))


def describe_difference(difference: Estimate) -> str:
    return ("better" if difference.low > 0 else "worse") if difference.excludes_zero else "no clear difference"


def format_duration(seconds: float | None) -> str:
    if seconds is None:
        return "not measured"
    if seconds < 1:
        return f"{seconds * 1000:.{int(seconds < 0.01)}f} ms"
    return f"{seconds:.{int(seconds < 10)}f} s" if seconds < 300 else f"{seconds / 60:.0f} min"


def _is_within_latency(latency_seconds: float | None, params: EvaluateParams) -> bool | None:
    return None if latency_seconds is None else latency_seconds < params.max_latency_seconds


def _to_status(is_met: bool | None) -> RequirementStatus:
    return "unproven" if is_met is None else "met" if is_met else "not met"
