"""Convert the acceptance rules of `params.yaml` for a model card, and apply them to predictions and ground truth."""

import difflib
import logging
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from castscan.dataset.manifest import Dataset, Sample
from castscan.dataset.names import resolve_class_keys
from castscan.decision.rules import find_violations
from castscan.decision.verdict import decide_verdict
from castscan.errors import CastscanError
from castscan.evaluation.part_metrics import IMAGE_LEVEL_CLASS, PartResult, select_representative_indices
from castscan.evaluation.segmentation import measure_ground_truth
from castscan.model_card.verdict import AcceptanceRule, VerdictCard
from castscan.params.verdict import LENGTH_KEYS, RuleParams
from castscan.structures.defects import compute_box_ious
from castscan.structures.prediction import SCORE_FLOOR, Detection, Prediction

logger = logging.getLogger(__name__)

MIN_MATCH_IOU = 0.25  # low, because a box that covers only part of its defect is the error being measured
MIN_MATCH_SCORE = 0.02
MIN_LENGTH_COUNT = 5


def convert_rules_to_pixels(
    rules: Mapping[str, RuleParams], classes: Collection[str], mm_per_pixel: float | None
) -> dict[str, AcceptanceRule]:
    pixel_rules = {}
    for class_name, rule in resolve_class_keys(rules, classes).items():
        if class_name not in classes:
            close_matches = difflib.get_close_matches(class_name, classes, n=1)
            raise CastscanError(
                f"params.yaml: verdict.rules names the class {class_name!r}, but the model to release has only "
                f"{', '.join(classes)}." + (f" Did you mean {close_matches[0]!r}?" if close_matches else "")
            )
        limits = {key: getattr(rule, f"{key}_px") for key in LENGTH_KEYS}
        for key in LENGTH_KEYS:
            if limit_mm := getattr(rule, f"{key}_mm"):
                if not mm_per_pixel:
                    raise CastscanError(
                        f"params.yaml: verdict.rules.{class_name}.{key}_mm needs measure.mm_per_pixel. "
                        f"Set it, or specify the size as {key}_px."
                    )
                limits[key] = limit_mm / mm_per_pixel
        pixel_rules[class_name] = AcceptanceRule(max_count=rule.max_count, **limits)
    return pixel_rules


def estimate_length_errors(
    rules: Mapping[str, AcceptanceRule], val: Dataset, predictions: Sequence[Prediction]
) -> dict[str, AcceptanceRule]:
    """Return `rules` with `length_error` set. `predictions` has one entry per sample of `val`."""
    updated_rules = dict(rules)
    for class_name, rule in rules.items():
        if not rule.has_size_limit:
            continue
        residuals = [
            residual
            for sample, prediction in zip(val.samples, predictions, strict=True)
            for residual in _compute_length_residuals(sample, prediction, class_name, val.classes.index(class_name))
        ]
        if len(residuals) < MIN_LENGTH_COUNT:
            logger.warning(
                "No %s is accepted by size: estimating the length error needs %d segmented val defects, not %d.",
                *(class_name, MIN_LENGTH_COUNT, len(residuals)),
            )
            continue
        length_error = max(float(np.quantile(residuals, 0.95, method="higher")), 0)
        if length_error >= max(rule.ignore_below or 0, rule.max_length or 0):
            logger.warning(
                "No %s is accepted by size: val lengths are underestimated by up to %.0f px.", class_name, length_error
            )
        updated_rules[class_name] = rule.model_copy(update={"length_error": round(length_error, 2)})
    return updated_rules


def get_nonconforming_classes(sample: Sample, classes: Sequence[str], rules: Mapping[str, AcceptanceRule]) -> list[str]:
    """Return the classes whose labels violate `rules`. Label sizes are exact, also for a box without a mask."""
    if sample.has_image_level_label:
        return [IMAGE_LEVEL_CLASS]
    labels = [Detection(classes[label], score=1) for label in sample.defects.labels]
    if any(rule.has_size_limit for rule in rules.values()):
        lengths = [sizes["length"] for sizes in measure_ground_truth(sample)]
        labels = [label._replace(length=length) for label, length in zip(labels, lengths, strict=True)]
    exact_rules = {class_name: rule.model_copy(update={"length_error": 0}) for class_name, rule in rules.items()}
    return sorted({label.class_name for label in find_violations(labels, exact_rules)})


def select_part_indices(dataset: Dataset, rules: Mapping[str, AcceptanceRule]) -> list[int]:
    """Return one image index per group. A part that violates `rules` is drawn from the images that show a violation."""
    return select_representative_indices(
        dataset, lambda sample: bool(get_nonconforming_classes(sample, dataset.classes, rules))
    )


def score_parts(dataset: Dataset, predictions: Sequence[Prediction], card: VerdictCard) -> list[PartResult]:
    """Decide each image as production does, beside its ground truth. The scores are valid for any threshold."""
    # Sizes and anomaly regions count only at or above the threshold, whose final value may not be known yet.
    card = card.model_copy(update={"threshold": SCORE_FLOOR})
    decisions = (decide_verdict(prediction, card) for prediction in predictions)
    return [
        PartResult(
            file=sample.file,
            score=decision.score,
            nonconforming_classes=get_nonconforming_classes(sample, dataset.classes, card.rules),
            reason=decision.failure_reason,
            anomaly_region=decision.anomaly_region,
        )
        for sample, decision in zip(dataset.samples, decisions, strict=True)
    ]


def _compute_length_residuals(sample: Sample, prediction: Prediction, class_name: str, label: int) -> list[float]:
    """Return each ground-truth defect's length minus that of its highest-scoring detection."""
    if label not in sample.defects.labels:
        return []
    detections = [
        detection
        for detection in prediction.list_detections(MIN_MATCH_SCORE, min_measured_score=0)
        if detection.class_name == class_name
    ]
    boxes = np.array([detection.box for detection in detections], np.float32).reshape(-1, 4)
    is_match = compute_box_ious(sample.defects.boxes, boxes) >= MIN_MATCH_IOU
    return [
        sizes["length"] - length
        for sizes, row, is_same_class in zip(
            measure_ground_truth(sample), is_match, sample.defects.labels == label, strict=True
        )
        if is_same_class and row.any() and (length := detections[row.argmax()].length) is not None
    ]
