"""The one decision function, for the `evaluate` and `release` stages, the report and production."""

import math
from typing import Literal, NamedTuple

import numpy as np

from castscan.decision.rules import find_violations
from castscan.decision.scoring import (
    TOP_K,
    compute_part_score,
    get_discount_exponent,
    get_top_k,
    select_top_violations,
)
from castscan.model_card.verdict import VerdictCard
from castscan.structures.defects import MAX_DETECTIONS_PER_CLASS, MinScore, compute_box_intersections
from castscan.structures.prediction import SCORE_FLOOR, Detection, Prediction
from castscan.structures.record import AnomalyRegion

DEFAULT_MIN_SCORE = 0.3  # of the defects that a record lists
_CANDIDATES_PER_VIOLATION = 2  # in the first iteration of `_find_scoring_violations`


class Decision(NamedTuple):
    verdict: Literal["pass", "reject"]
    score: float
    failure_reason: str | None
    """Why the image failed input validation, which rejects it with score 1."""
    anomaly_region: AnomalyRegion | None
    """Set for a reject that no listed defect explains."""
    min_listed_score: float
    """`DEFAULT_MIN_SCORE`, or lower if a reject would otherwise list none of its causes."""


def decide_verdict(prediction: Prediction, card: VerdictCard) -> Decision:
    violations, anomaly = _find_scoring_violations(prediction, card), prediction.anomaly_region
    score = compute_part_score(violations, card, prediction.quality_factor, anomaly["score"] if anomaly else None)
    is_rejected = score >= card.threshold

    if anomaly and (not is_rejected or _is_explained(anomaly, violations[:TOP_K])):
        anomaly = None
    min_listed_score = DEFAULT_MIN_SCORE
    if is_rejected and not anomaly and violations and violations[0].score < DEFAULT_MIN_SCORE:
        min_listed_score = min(violation.score for violation in select_top_violations(violations, card))

    if prediction.failure_reason:
        return Decision("reject", 1.0, prediction.failure_reason, anomaly, min_listed_score)
    return Decision("reject" if is_rejected else "pass", score, None, anomaly, min_listed_score)


def _find_scoring_violations(prediction: Prediction, card: VerdictCard) -> list[Detection]:
    """Return the violations that can affect the score, by descending score.

    NMS on every faint candidate takes longer than the forward pass, so the cutoff is lowered only until no detection
    below it could be in the top k.
    """
    top_k = get_top_k(card)
    # A detection below the threshold cannot reject the part, so its size is irrelevant.
    min_measured_score = card.threshold * prediction.quality_factor if card.requires_sizes else math.inf
    candidate_count, cutoff = top_k * _CANDIDATES_PER_VIOLATION, DEFAULT_MIN_SCORE
    while True:
        cutoff = max(SCORE_FLOOR, min(cutoff, prediction.estimate_kth_score(candidate_count)))
        detections = prediction.list_detections(_get_class_cutoffs(cutoff, prediction, card), min_measured_score)
        violations = find_violations(detections, card.rules, MAX_DETECTIONS_PER_CLASS)
        if cutoff == SCORE_FLOOR or sum(violation.score >= cutoff for violation in violations) >= top_k:
            return violations
        candidate_count, cutoff = 4 * candidate_count, 0.75 * cutoff


def _get_class_cutoffs(cutoff: float, prediction: Prediction, card: VerdictCard) -> MinScore:
    """Return each class's score that, after discounting, equals `cutoff` in the class with the highest baseline."""
    if not card.baseline_scores:
        return cutoff
    exponents = [get_discount_exponent(name, card) for name in prediction.class_names]
    max_exponent = max(exponents)
    return np.array([max(cutoff ** (max_exponent / exponent), SCORE_FLOOR) for exponent in exponents], np.float32)


def _is_explained(anomaly: AnomalyRegion, violations: list[Detection]) -> bool:
    """Return whether a violation scores as high as `anomaly`, or a listed one overlaps it."""
    if violations and violations[0].score >= anomaly["score"]:
        return True
    listed_boxes = [violation.box for violation in violations if violation.score >= DEFAULT_MIN_SCORE]
    anomaly_boxes = np.array([anomaly["box"]], np.float32)
    return bool(compute_box_intersections(anomaly_boxes, np.array(listed_boxes, np.float32).reshape(-1, 4)).any())
