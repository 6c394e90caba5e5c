"""Saving and loading of weights in model directories and checkpoints. Loading never executes code from a file."""

import logging
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file, save
from torch import Tensor, nn

from castscan.errors import CastscanError
from castscan.inference.detection.tiling import Network
from castscan.model_card import TORCH_WEIGHTS_FILENAME, ModelCard
from castscan.models import build_detector
from castscan.models.common.protocol import Detector

logger = logging.getLogger(__name__)


def save_weights(detector: nn.Module, model_directory: Path) -> None:
    state_dict = {key: value.detach().cpu().contiguous().clone() for key, value in detector.state_dict().items()}
    (model_directory / TORCH_WEIGHTS_FILENAME).write_bytes(save(state_dict))


def read_state_dict(path: Path) -> dict[str, Tensor]:
    try:
        return dict(load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True))
    except Exception as error:  # a corrupt pickle can raise almost any exception type
        reason = str(error).partition("\n")[0]
        raise CastscanError(f"{path} is not a readable file of weights: {reason}") from error


def load_matching_weights(module: nn.Module, state_dict: Mapping[str, Tensor], source: str) -> None:
    """Load each tensor of `state_dict` whose key and shape match `module`. `source` is used only in messages."""
    module_state = module.state_dict()
    matching_state = {
        key: state_dict[key]
        for key in module_state
        if getattr(state_dict.get(key), "shape", None) == module_state[key].shape
    }
    if not any(value.ndim > 1 for value in matching_state.values()):
        raise CastscanError(f"None of the weights in {source} match this network. Check its `start` and `backbone`.")
    module.load_state_dict(matching_state, strict=False)
    logger.info("Loaded %d of %d weights from %s", len(matching_state), len(module_state), source)


def load_detector(model_directory: Path, card: ModelCard) -> Detector:
    detector = build_detector(card.detector, len(card.classes), card.plan, card.settings)
    try:
        detector.load_state_dict(read_state_dict(model_directory / TORCH_WEIGHTS_FILENAME))
    except RuntimeError as error:
        raise CastscanError(f"The weights in {model_directory} are not those that its model.json describes.") from error
    return detector.eval().requires_grad_(False)


def to_network_input(pixels: Tensor, device: torch.device | str) -> Tensor:
    """Convert uint8 NHWC `pixels` to float32 NCHW on `device`."""
    return pixels.to(device, non_blocking=True).permute(0, 3, 1, 2).float()


def wrap_detector(detector: Detector, device: torch.device | str = "cpu") -> Network:
    """Give `detector` the interface of the exported runtimes: uint8 pixels in, boxes and scores out."""
    detector.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    @torch.no_grad()
    def run_detector(pixels: NDArray[np.uint8]) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        boxes, scores = detector(to_network_input(torch.tensor(pixels), device))
        return boxes.float().cpu().numpy(), scores.float().cpu().numpy()

    return run_detector
