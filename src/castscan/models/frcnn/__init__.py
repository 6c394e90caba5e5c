"""Faster R-CNN, from detectron2."""

from importlib.util import find_spec
from typing import Any

from castscan.errors import CastscanError
from castscan.model_card.plan import Plan
from castscan.models.common.protocol import Detector
from castscan.models.frcnn.compatibility import allow_detectron2_import
from castscan.params.frcnn import FrcnnParams


def build_detector(class_count: int, plan: Plan, settings: dict[str, Any]) -> Detector:
    if find_spec("detectron2") is None:
        raise CastscanError(
            "Faster R-CNN needs detectron2, which is not installed. Run `castscan install-detectron2`, or set "
            "`frcnn.enabled: false` in params.yaml."
        )
    with allow_detectron2_import():
        from castscan.models.frcnn.detector import FasterRcnn

    return FasterRcnn(class_count, plan, FrcnnParams.model_validate(settings, by_name=False))
