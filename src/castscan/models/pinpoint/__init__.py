"""pinpoint: a small anchor-free detector, designed to train in minutes on a CPU."""

from typing import Any

from castscan.model_card.plan import Plan
from castscan.models.pinpoint.network import Pinpoint
from castscan.params.pinpoint import PinpointParams


def build_detector(class_count: int, plan: Plan, settings: dict[str, Any]) -> Pinpoint:
    return Pinpoint(class_count, plan, PinpointParams.model_validate(settings, by_name=False))
