"""Inference runtimes for exported networks, one module per runtime."""

import os

from castscan.errors import CastscanError


class DeviceUnavailableError(CastscanError):
    """The model cannot run on the requested device."""


def disable_telemetry() -> None:
    """Call before importing OpenVINO, NNCF or ONNX Runtime: each sends telemetry by default."""
    os.environ.update(OPENVINO_TELEMETRY_OPTOUT="1", NNCF_CI="1", ORT_DISABLE_TELEMETRY="1")
