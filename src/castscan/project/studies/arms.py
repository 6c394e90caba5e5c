"""The arms of each study, as overrides of a project's parameters."""

from dataclasses import dataclass, field
from typing import Any, get_args

from castscan.errors import CastscanError
from castscan.evaluation.results import CONTROL_SUFFIX
from castscan.params import Params
from castscan.params.denoise import FilterName
from castscan.params.section import DETECTORS, DetectorName

PUBLISHED_CLAIMS = {
    "filters": "The bilateral filter is the best of five. It was chosen by PSNR and SSIM, not by mAP.",
    "augmentation": "Half, three quarters and all of the augmented set gave mAP50 0.899, 0.953 and 0.977.",
    "pan": "The bottom-up path raised mAP50 from 0.940 to 0.977, and separable downsampling made it cheaper.",
    "transfer": "Weights from another casting raised mAP50 by 0.06 for Faster R-CNN and 0.05 for YOLOv5.",
}


@dataclass(frozen=True)
class Arm:
    """One row of a study's table. Arms with equal `changes` share an experiment."""

    name: str
    model: str  # the model's name in the `evaluate` stage's results
    changes: dict[str, Any] = field(default_factory=dict)  # "section.key": value
    dataset: str = "source"


def arms_of(study: str, params: Params, detector: str | None = None) -> list[Arm]:
    """Return the arms of `study`, with the baseline first. Each enables only the detector under study."""
    if study not in PUBLISHED_CLAIMS:
        raise CastscanError(f"There is no study `{study}`. The studies are {', '.join(PUBLISHED_CLAIMS)}.")
    if detector not in (None, *DETECTORS):
        raise CastscanError(f"There is no detector `{detector}`. The detectors are {', '.join(DETECTORS)}.")
    if study == "pan" and detector not in (None, "yolov3pan"):
        raise CastscanError(f"The study `pan` is about yolov3pan, so it cannot run with {detector}.")
    detector = "yolov3pan" if study == "pan" else detector or _get_default_detector(params)
    base_changes: dict[str, Any] = {f"{name}.enabled": name == detector for name in DETECTORS}
    base_changes |= {"release.detector": detector, "transfer.detectors": [detector] if study == "transfer" else []}
    if study == "transfer":
        if not params.datasets.target:
            raise CastscanError("The study `transfer` needs a second part type: set datasets.target in params.yaml.")
        return [
            Arm("generic-start", detector + CONTROL_SUFFIX, base_changes, "target"),
            Arm("transfer", detector, base_changes, "target"),
        ]
    return [Arm(name, detector, base_changes | changes) for name, changes in _build_arm_changes(study, params).items()]


def _get_default_detector(params: Params) -> DetectorName:
    return "pinpoint" if params.release.detector == "best" else params.release.detector


def _build_arm_changes(study: str, params: Params) -> dict[str, dict[str, Any]]:
    if study == "filters":
        return {name: {"denoise.filter": name} for name in ("none", *get_args(FilterName))}
    if study == "pan":
        return {
            "yolov3": {"yolov3pan.bottom_up": False},
            "pan-separable": {"yolov3pan.bottom_up": True, "yolov3pan.downsampling": "separable"},
            "pan-ordinary": {"yolov3pan.bottom_up": True, "yolov3pan.downsampling": "ordinary"},
        }
    if (augmentation_count := params.augment.augmentation_count) < 3:
        raise CastscanError(
            f"The study `augmentation` needs augment.copies of 3 or more, and params.yaml has {augmentation_count}."
        )
    # The augmented set is each image and its augmented versions.
    fractions = {"half": 0.5, "three-quarters": 0.75, "all": 1}
    images_per_original = {"none": 1} | {
        name: round(fraction * (1 + augmentation_count)) for name, fraction in fractions.items()
    }
    return {name: {"augment.copies": count - 1} for name, count in images_per_original.items()}
