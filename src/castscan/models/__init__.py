"""Four detectors behind one protocol. Each is imported lazily, when it is built."""

from typing import TYPE_CHECKING, Any

from castscan.model_card.plan import Plan
from castscan.params.section import DetectorName

if TYPE_CHECKING:
    from castscan.models.common.protocol import Detector


def build_detector(name: DetectorName, class_count: int, plan: Plan, settings: dict[str, Any]) -> Detector:
    """`settings` is the detector's section of params.yaml, with that file's keys."""
    from importlib import import_module

    detector: Detector = import_module(f"castscan.models.{name}").build_detector(class_count, plan, settings)
    return detector
