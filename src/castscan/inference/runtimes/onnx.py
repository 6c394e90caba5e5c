"""Run a network in ONNX Runtime, on the CPU or with CUDA."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from castscan.cpu import get_cpu_count
from castscan.errors import CastscanError
from castscan.inference.runtimes import DeviceUnavailableError, disable_telemetry
from castscan.model_card import ONNX_FILENAME

CUDA_PROVIDER = "CUDAExecutionProvider"


class OnnxNetwork:
    def __init__(self, model_directory: Path, device: str) -> None:
        self._session = open_session(model_directory / ONNX_FILENAME, device)
        self.device = device.replace("auto", "cuda") if CUDA_PROVIDER in self._session.get_providers() else "cpu"
        if device not in ("auto", self.device):
            raise DeviceUnavailableError(
                f"ONNX Runtime finds no {device} device; CUDA needs the onnxruntime-gpu package."
            )

    def __call__(self, pixels: NDArray[np.uint8]) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        boxes, scores = self._session.run(None, {"pixels": pixels})
        return boxes, scores


def open_session(path: Path, device: str) -> Any:
    """Create a session on CUDA if `device` allows it and the provider is available, otherwise on the CPU."""
    disable_telemetry()
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    providers: list[str | tuple[str, dict[str, int]]] = ["CPUExecutionProvider"]
    if device != "cpu" and CUDA_PROVIDER in onnxruntime.get_available_providers():
        providers.insert(0, (CUDA_PROVIDER, {"device_id": int(device.partition(":")[2] or 0), "use_tf32": 0}))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = get_cpu_count()
    # Spin-waiting threads would compete with image decoding for the CPU.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    try:
        return onnxruntime.InferenceSession(path, options, providers)
    except Exception as error:  # ONNX Runtime's exceptions have no narrower base class
        raise CastscanError(f"{path} is damaged; fetch or export the model again. {error}") from error
