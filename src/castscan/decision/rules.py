"""Apply acceptance rules to detections or to labels."""

import math
from collections import Counter
from collections.abc import Mapping

from castscan.model_card.verdict import AcceptanceRule
from castscan.structures.prediction import Detection


def find_violations(
    detections: list[Detection], rules: Mapping[str, AcceptanceRule], max_per_class: float = math.inf
) -> list[Detection]:
    """Return the detections that `rules` do not accept. A rule's `max_count` covers the highest scores first.

    A class with `max_per_class` detections may have been truncated, so its last one is never accepted.
    """
    if not rules:
        return detections
    detection_counts: Counter[str] = Counter()
    allowed_counts: Counter[str] = Counter()
    violations = []
    for detection in sorted(detections, key=lambda detection: -detection.score):
        class_name = detection.class_name
        detection_counts[class_name] += 1
        rule = rules.get(class_name)
        if rule is None or rule.length_error is None or detection.length is None:
            violations.append(detection)
            continue
        length = detection.length + rule.length_error
        is_accepted = length < (rule.ignore_below or 0)
        if not is_accepted and rule.max_length and length <= rule.max_length:
            allowed_counts[class_name] += 1
            is_accepted = allowed_counts[class_name] <= rule.max_count
        if not is_accepted or detection_counts[class_name] >= max_per_class:
            violations.append(detection)
    return violations
