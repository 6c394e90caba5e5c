"""Export the anomaly model to ONNX."""

from pathlib import Path

import numpy as np
import torch

from castscan.errors import CastscanError
from castscan.export.onnx import export_onnx_graph, generate_texture
from castscan.inference.anomaly import AnomalyModel, normalize_illumination
from castscan.model_card import ANOMALY_MODEL_FILENAME
from castscan.models.anomaly import AnomalyNetwork


def export_anomaly_model(network: AnomalyNetwork, channel_count: int, output_directory: Path) -> None:
    try:
        graph = export_onnx_graph(network, channel_count, ["scores"])
    except RuntimeError as error:
        raise CastscanError(f"The backbone in verdict.referee cannot be exported to ONNX: {error}") from error
    (output_directory / ANOMALY_MODEL_FILENAME).write_bytes(graph)

    # Tracing can silently make an input dimension static.
    test_input = generate_texture(230, 100, channel_count)[0]
    with torch.no_grad():
        expected_score = float(network(torch.tensor(normalize_illumination(test_input))[None]).max())
    if not np.isclose(
        AnomalyModel(output_directory, "cpu").find_anomaly(test_input)["score"], expected_score, rtol=0.01
    ):
        raise CastscanError("The anomaly scores differ after ONNX export. Choose another backbone in verdict.referee.")
