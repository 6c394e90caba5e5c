"""Load a model directory, importing only the runtime that it needs."""

import hashlib
import logging
import os
import re
from pathlib import Path

import numpy as np

from castscan.errors import CastscanError
from castscan.files import compute_file_digest
from castscan.images import convert_array_to_image
from castscan.inference.anomaly import AnomalyModel
from castscan.inference.detection.tiling import Network
from castscan.inference.input_validation.image_statistics import compute_image_statistics
from castscan.inference.runtimes import DeviceUnavailableError
from castscan.inference.segmentation.learned import WEIGHT_COUNT
from castscan.inspector import Inspector
from castscan.model_card import CARD_FILENAME, TORCH_WEIGHTS_FILENAME, ModelCard, build_damage_error

logger = logging.getLogger(__name__)

_TEST_INPUT_SIZE = 64


def load(model_directory: str | os.PathLike[str], device: str = "auto") -> Inspector:
    """`device` is `cpu`, `cuda`, `cuda:N`, or `auto`, which selects CUDA if the model's runtime supports it."""
    model_directory = Path(model_directory)
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
        raise CastscanError(f"The device must be auto, cpu, cuda or cuda:N, not {device!r}.")
    card = ModelCard.read(model_directory)
    model_id = compute_model_id(model_directory, card)
    network, device = _load_network(model_directory, card, device)
    if card.format_version == 1:
        _check_format_1(model_directory, card, network)
    return Inspector(
        card, network, model_id, device, AnomalyModel(model_directory, device) if card.anomaly_backbone else None
    )


def compute_model_id(model_directory: Path, card: ModelCard) -> str:
    """Verify the model's files, and return an id that changes with them or the card."""
    digests = [card.verify_file(model_directory, filename) for filename in card.runtime_files]
    return (card.checksum or hashlib.sha256("".join([card.model_dump_json(), *digests]).encode()).hexdigest())[:12]


def _check_format_1(model_directory: Path, card: ModelCard, network: Network) -> None:
    """Format 1 has no checksums, so test the card's values against each other and against the network."""
    plan, validator = card.plan, card.input_validator
    test_input = np.zeros((1, _TEST_INPUT_SIZE, _TEST_INPUT_SIZE, plan.channels), np.uint8)
    try:
        _, cell_count, column_count = network(test_input)[1].shape
    except Exception as error:  # the runtimes' exceptions have no narrower base class
        raise build_damage_error(
            model_directory / CARD_FILENAME, f"the network does not run with plan.channels={plan.channels}"
        ) from error
    descriptor_length = len(compute_image_statistics(convert_array_to_image(test_input[0]), 1).descriptor)
    learned_classes = [name for name, method in card.segmentation.methods.items() if method == "learned"]
    # The messages name the keys as model.json spells them.
    checks = {
        "classes and plan.regions don't match the network": (
            column_count == len(card.classes) * (1 + plan.use_segmentation)
        ),
        "plan.stride doesn't match the network": (
            not plan.use_segmentation or cell_count == (_TEST_INPUT_SIZE // plan.stride) ** 2
        ),
        "plan.scale differs from guard.scale": not validator or validator.scale == plan.scale,
        "guard.looks has the wrong length": (
            not (validator and validator.ood_model) or len(validator.ood_model.center) == descriptor_length
        ),
        "outlines.weights has the wrong length": all(
            len(card.segmentation.weights.get(name, ())) == WEIGHT_COUNT for name in learned_classes
        ),
    }
    if failures := [failure for failure, is_valid in checks.items() if not is_valid]:
        raise build_damage_error(model_directory / CARD_FILENAME, "; ".join(failures))
    logger.warning(
        "%s has model format 1, without checksums. Release or export it again, so that corruption is detected.",
        model_directory,
    )
    if unbounded_classes := [name for name, rule in card.verdict.rules.items() if rule.max_count]:
        logger.warning(
            "`allow` accepts no %s: it needs a `max_length_mm`. Add one, and release again.",
            ", ".join(unbounded_classes),
        )


def compute_weights_id(model_directory: Path) -> str | None:
    """Return an id that all exports of one training run share, or None if the directory has no torch weights."""
    path = model_directory / TORCH_WEIGHTS_FILENAME
    return compute_file_digest(path)[:12] if path.is_file() else None


def _load_network(model_directory: Path, card: ModelCard, device: str) -> tuple[Network, str]:
    """Return the network and the resolved device."""
    if card.runtime == "torch":
        return _load_torch_network(model_directory, card, device)
    if card.runtime == "onnx":
        from castscan.inference.runtimes.onnx import OnnxNetwork

        network = OnnxNetwork(model_directory, device)
        return network, network.device
    from castscan.inference.runtimes.openvino import OpenVinoNetwork

    return OpenVinoNetwork(model_directory, device), "cpu"


def _load_torch_network(model_directory: Path, card: ModelCard, device: str) -> tuple[Network, str]:
    try:
        import torch

        from castscan.models.common.weights import load_detector, wrap_detector
    except ModuleNotFoundError as error:
        raise CastscanError(
            f"{model_directory} runs in torch, and {error.name} is not installed. Install castscan's `train` extra, "
            "or run `castscan export` where it is installed and copy the result."
        ) from error
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if device != "cpu" and int(device.partition(":")[2] or 0) >= torch.cuda.device_count():
        raise DeviceUnavailableError(f"torch finds no {device} device.")
    return wrap_detector(load_detector(model_directory, card), torch.device(device)), device
