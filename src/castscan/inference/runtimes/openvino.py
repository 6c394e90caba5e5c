"""Run a network in OpenVINO, on the CPU."""

import threading
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from castscan.errors import CastscanError
from castscan.inference.runtimes import DeviceUnavailableError, disable_telemetry
from castscan.model_card import OPENVINO_FILENAME

# By default, OpenVINO uses bf16 or fp16 where the CPU supports them, and scores would differ between machines.
COMPILE_CONFIG = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY", "ENABLE_CPU_PINNING": "NO"}
MAX_CACHED_SHAPES = 8
CALLS_BEFORE_COMPILING = 3
_MAX_COUNTED_SHAPES = 1000

type Shape = tuple[int, ...]


class OpenVinoNetwork:
    """Starts with a dynamic-shape model, and compiles a static-shape model for each input shape that recurs.

    A static shape cuts the latency by a third, but compiling it takes as long as inference on dozens of images.
    """

    def __init__(self, model_directory: Path, device: str) -> None:
        if device.startswith("cuda"):
            raise DeviceUnavailableError(
                f"The device is {device!r}, but an OpenVINO model runs on the CPU only. For CUDA, use torch or ONNX."
            )
        disable_telemetry()
        import openvino

        self._core = openvino.Core()
        try:
            # Not memory-mapped: copying the next model over the file would change a running server's weights.
            weights = (model_directory / OPENVINO_FILENAME).with_suffix(".bin").read_bytes()
            self._graph = self._core.read_model((model_directory / OPENVINO_FILENAME).read_bytes(), weights)
            self._dynamic_request = self._compile_graph(self._graph)
        except RuntimeError as error:
            raise CastscanError(
                f"{model_directory / OPENVINO_FILENAME} is damaged; fetch or export the model again. {error}"
            ) from error
        self._static_requests: dict[Shape, Any] = {}  # an LRU cache, least recently used first
        self._call_counts: Counter[Shape] = Counter()
        self._compilation_count = 0
        self._lock = threading.Lock()

    def __call__(self, pixels: NDArray[np.uint8]) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        with self._lock:
            boxes, scores = self._get_request(pixels.shape).infer(pixels).to_tuple()
        return boxes, scores

    def _get_request(self, shape: Shape) -> Any:
        request = self._static_requests.pop(shape, None)
        if request is None:
            if len(self._call_counts) > _MAX_COUNTED_SHAPES:
                self._call_counts.clear()
            self._call_counts[shape] += 1
            # Exponential backoff, so that compilation doesn't dominate when the image size varies.
            if self._call_counts[shape] < CALLS_BEFORE_COMPILING * 4 ** min(self._compilation_count // 4, 4):
                return self._dynamic_request
            del self._call_counts[shape]
            self._compilation_count += 1
            if len(self._static_requests) == MAX_CACHED_SHAPES:
                del self._static_requests[next(iter(self._static_requests))]
            graph = self._graph.clone()
            graph.reshape(list(shape))
            request = self._compile_graph(graph)
        self._static_requests[shape] = request
        return request

    def _compile_graph(self, graph: Any) -> Any:
        return self._core.compile_model(graph, "CPU", COMPILE_CONFIG).create_infer_request()
