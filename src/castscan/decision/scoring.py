"""Aggregate the rule violations and the anomaly score of one image into the part's score."""

import heapq
import math

from castscan.model_card.verdict import VerdictCard
from castscan.structures.prediction import Detection

TOP_K = 5  # detections aggregated into a part's score


def compute_part_score(
    violations: list[Detection], card: VerdictCard, quality_factor: float = 1, anomaly_score: float | None = None
) -> float:
    """`anomaly_score` has the same weight as the aggregated `violations`.

    The score is divided by `quality_factor`, so that blur or underexposure does not help a part pass.
    """
    score = aggregate_scores([discount_score(violation, card) for violation in select_top_violations(violations, card)])
    if not card.rules and len(violations) >= TOP_K:  # the k-th undiscounted score is a lower bound
        score = max(score, heapq.nlargest(TOP_K, (violation.score for violation in violations))[-1])
    if anomaly_score is not None:
        score = (score + anomaly_score) / 2
    return min(1.0, score / quality_factor)


def get_top_k(card: VerdictCard) -> int:
    """Rules apply to single defects, so with rules only the highest score counts."""
    return 1 if card.rules else TOP_K


def select_top_violations(violations: list[Detection], card: VerdictCard) -> list[Detection]:
    """Rank by the discounted score, so that an extra detection never displaces one that contributes more."""
    return heapq.nlargest(get_top_k(card), violations, lambda violation: discount_score(violation, card))


def discount_score(detection: Detection, card: VerdictCard) -> float:
    """Lower the score according to its class's baseline score. Low scores are discounted most."""
    return float(detection.score ** get_discount_exponent(detection.class_name, card))


def get_discount_exponent(class_name: str, card: VerdictCard) -> float:
    return 1 + card.baseline_scores.get(class_name, 0)


def aggregate_scores(scores: list[float]) -> float:
    """Combine `scores` by noisy-OR. Cubing keeps many low scores from accumulating."""
    noisy_or = (1 - math.prod(1 - score**3 for score in scores)) ** (1 / 3)
    return max([noisy_or, *scores])  # rounding error must not take it below the highest score
