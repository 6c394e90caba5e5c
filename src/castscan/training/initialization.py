"""Resolve and load a detector's initial weights."""

from pathlib import Path

from castscan.errors import CastscanError
from castscan.files import compute_file_digest
from castscan.model_card import TORCH_WEIGHTS_FILENAME, ModelCard
from castscan.model_card.plan import Plan
from castscan.models.common.protocol import Detector
from castscan.models.common.weights import load_matching_weights, read_state_dict
from castscan.params.section import DetectorName

RANDOM_INITIALIZATION = "random"


def resolve_weights_path(initial_weights: str | None) -> Path | None:
    """Return the model directory or checkpoint that `initial_weights` names, downloading it if it is a URL."""
    if initial_weights is None or initial_weights == RANDOM_INITIALIZATION:
        return None
    if initial_weights.startswith(("https://", "http://")):
        from castscan.models.common.downloads import fetch_checkpoint

        return fetch_checkpoint(initial_weights)
    if not Path(initial_weights).exists():
        raise CastscanError(
            f"`start: {initial_weights}` in params.yaml is not an existing model directory or checkpoint."
        )
    return Path(initial_weights)


def hash_initial_weights(weights_path: Path | None, backbone: str | None) -> list[str]:
    """Hash the files that can supply initial weights. A timm backbone is identified by its name instead."""
    paths = [weights_path / TORCH_WEIGHTS_FILENAME if weights_path.is_dir() else weights_path] if weights_path else []
    if backbone and Path(backbone).is_dir():
        paths += sorted(path for path in Path(backbone).iterdir() if path.is_file())
    return [compute_file_digest(path) for path in paths]


def read_initial_plan(weights_path: Path | None, detector_name: DetectorName) -> Plan | None:
    """Read the plan of `weights_path` if it is a model directory, because the new architecture must match it."""
    if weights_path is None or not weights_path.is_dir():
        return None
    card = ModelCard.read(weights_path)
    if (card.detector, card.runtime) != (detector_name, "torch"):
        raise CastscanError(
            f"{detector_name}.start must be a trained {detector_name} model directory such as models/{detector_name}, "
            f"but {weights_path} contains {card.detector} for {card.runtime}."
        )
    card.verify_file(weights_path, TORCH_WEIGHTS_FILENAME)
    return card.plan


def load_initial_weights(detector: Detector, initial_weights: str | None, weights_path: Path | None) -> None:
    if weights_path is None:
        if initial_weights != RANDOM_INITIALIZATION:
            detector.load_imagenet_weights()
        return
    state_dict = (
        read_state_dict(weights_path / TORCH_WEIGHTS_FILENAME)
        if weights_path.is_dir()
        else detector.read_checkpoint(weights_path)
    )
    load_matching_weights(detector, state_dict, str(weights_path))
