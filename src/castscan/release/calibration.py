"""Calibrate the verdict on val: the rules' length errors, the baseline scores and the threshold."""

import logging
from collections.abc import Mapping
from dataclasses import replace

from castscan.dataset.manifest import Dataset
from castscan.evaluation.acceptance import estimate_length_errors, score_parts, select_part_indices
from castscan.evaluation.part_metrics import PartResult
from castscan.model_card.verdict import AcceptanceRule, VerdictCard
from castscan.release.baseline import compute_baseline_scores, select_normal_parts
from castscan.release.prediction_table import PredictionTable
from castscan.release.thresholds import calibrate_threshold

logger = logging.getLogger(__name__)

_MIN_THRESHOLD_RATIO = 0.5  # of the threshold that the same parts give when no defect is accepted


def calibrate_verdict(
    table: PredictionTable, dataset: Dataset, rules: Mapping[str, AcceptanceRule], max_escape_rate: float
) -> tuple[VerdictCard, list[PartResult]]:
    """Return the verdict card, and the val parts that set its threshold."""
    val = dataset.select_split("val")
    rules = estimate_length_errors(rules, val, table.select_predictions(val))
    # Baseline scores come from train, because the escape bound requires a score function that is independent of val.
    normal_parts = select_normal_parts(dataset.select_split("train"))
    baseline_scores = {} if rules else compute_baseline_scores(table.select_detections(normal_parts), dataset.classes)
    val_parts = replace(val, samples=tuple(val.samples[index] for index in select_part_indices(val, rules)))

    def fit_threshold(strict_classes: set[str]) -> tuple[VerdictCard, list[PartResult]]:
        """Accept no defect of `strict_classes`."""
        strict_rules = {name: rules[name].model_copy(update={"length_error": None}) for name in strict_classes}
        scoring_card = VerdictCard(rules={**rules, **strict_rules}, baseline_scores=baseline_scores)
        parts = score_parts(val_parts, table.select_predictions(val_parts), scoring_card)
        verdict = calibrate_threshold([part.score for part in parts if part.nonconforming_classes], max_escape_rate)
        return verdict.model_copy(update={"rules": scoring_card.rules, "baseline_scores": baseline_scores}), parts

    result, strict_classes = fit_threshold(set()), set[str]()
    lenient_classes = {name for name, rule in rules.items() if rule.length_error is not None}
    min_threshold = _MIN_THRESHOLD_RATIO * fit_threshold(lenient_classes)[0].threshold if lenient_classes else 0
    # A rule that wrongly accepts a defective val part's defects reduces its score, and thus the threshold, to near 0.
    while result[0].threshold < min_threshold:
        trials = {name: fit_threshold(strict_classes | {name}) for name in sorted(lenient_classes - strict_classes)}
        name, result = max(trials.items(), key=lambda trial: trial[1][0].threshold)
        strict_classes.add(name)
        logger.warning("No %s is accepted: with its rule, a defective val part would score like a normal part.", name)
    return result
