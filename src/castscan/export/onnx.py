"""Export a detector as an ONNX graph with a dynamic-size uint8 input, and verify a runtime's outputs against torch."""

import logging
import warnings
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, nn

from castscan.errors import CastscanError
from castscan.inference.runtimes.onnx import OnnxNetwork
from castscan.inference.runtimes.openvino import OpenVinoNetwork
from castscan.loading import compute_weights_id
from castscan.model_card import ModelCard, Runtime
from castscan.models.common.protocol import Detector
from castscan.models.common.weights import load_detector, to_network_input, wrap_detector


class OnnxExport(NamedTuple):
    graph: bytes
    test_input: NDArray[np.uint8]  # differs in size from the export's example input
    boxes: NDArray[np.float32]  # torch's outputs for `test_input`
    scores: NDArray[np.float32]


class _Uint8InputWrapper(nn.Module):
    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        boxes, scores = self.detector(to_network_input(pixels, "cpu"))
        return boxes, scores


def export_detector(model_directory: Path, card: ModelCard) -> OnnxExport:
    """Cache the last export, because the `release` stage converts the same graph for several runtimes."""
    return _export_detector_cached(model_directory, card.model_dump_json(), compute_weights_id(model_directory))


@lru_cache(1)
def _export_detector_cached(model_directory: Path, card_json: str, _weights_id: str | None) -> OnnxExport:
    card = ModelCard.model_validate_json(card_json)
    detector = load_detector(model_directory, card)
    try:
        graph = export_onnx_graph(_Uint8InputWrapper(detector), card.plan.channels, ["boxes", "scores"])
    except RuntimeError as error:
        raise CastscanError(
            f"This {card.detector} network can't be exported to ONNX, so it runs in torch: {error}"
        ) from error
    test_input = generate_texture(224, 160, card.plan.channels)
    return OnnxExport(graph, test_input, *wrap_detector(detector)(test_input))


def export_onnx_graph(network: nn.Module, channel_count: int, output_names: list[str]) -> bytes:
    """Export `network` for inputs of any height and width. Callers must verify the result at another size."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    example_input = torch.tensor(generate_texture(128, 192, channel_count))
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            network.eval(),
            (example_input,),
            input_names=["pixels"],
            output_names=output_names,
            dynamic_shapes=({1: "height", 2: "width"},),
            verbose=False,
        )
    assert program is not None
    ClearMetadataAndDocStringPass()(program.model)  # the nodes' stack traces contain local paths
    return bytes(program.model_proto.SerializeToString())


def verify_export(model_directory: Path, runtime: Runtime, onnx_export: OnnxExport) -> None:
    """Compare with torch at a second input size, because an export can silently specialize a dynamic dimension."""
    network = OnnxNetwork(model_directory, "cpu") if runtime == "onnx" else OpenVinoNetwork(model_directory, "cpu")
    message = f"The {runtime} export does not match the trained model's outputs at every size, so it runs in torch."
    try:
        boxes, scores = network(onnx_export.test_input)
    except Exception as error:  # ONNX Runtime's exceptions have no narrower base class
        raise CastscanError(message) from error
    if not (
        (boxes.shape, scores.shape) == (onnx_export.boxes.shape, onnx_export.scores.shape)
        and np.allclose(boxes, onnx_export.boxes, rtol=0.01, atol=0.1)
        and np.allclose(scores, onnx_export.scores, rtol=0.01, atol=1e-4)
    ):
        raise CastscanError(message)


def generate_texture(height: int, width: int, channel_count: int) -> NDArray[np.uint8]:
    coarse_pixels = np.random.default_rng(0).integers(64, 192, (height // 4, width // 4, channel_count), np.uint8)
    return np.asarray(cv2.resize(coarse_pixels, (width, height)), np.uint8).reshape(1, height, width, channel_count)
