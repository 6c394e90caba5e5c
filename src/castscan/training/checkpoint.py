"""Resume checkpoints. They are stored outside the stage's outputs, which DVC deletes before each run."""

import hashlib
import io
import json
from importlib import import_module
from typing import Any

import torch

from castscan.files import write_atomically
from castscan.params.section import DetectorName
from castscan.training.image_cache import SCRATCH_DIRECTORY
from castscan.version import compute_stage_source_digest

_COMMON_LIBRARIES = ("torch", "torchvision", "timm", "lightning", "numpy", "cv2", "PIL")
_DETECTOR_LIBRARIES = {"frcnn": ("detectron2",), "yolov5": ("ultralytics",)}


def compute_training_fingerprint(detector_name: DetectorName, *inputs: object) -> str:
    """Hash `inputs` with the source files and library versions that train `detector_name`.

    Call it after building the detector, which imports ultralytics without its side effects.
    """
    # Read `__version__`, because OpenCV and ultralytics each have several distribution names.
    versions = [
        import_module(name).__version__ for name in (*_COMMON_LIBRARIES, *_DETECTOR_LIBRARIES.get(detector_name, ()))
    ]
    source_digest = compute_stage_source_digest(f"train_{detector_name}")
    return hashlib.sha256(json.dumps([inputs, versions, source_digest], sort_keys=True).encode()).hexdigest()[:16]


class Checkpoint:
    """One file per `run_name`. Only a run with the same `fingerprint` resumes from it."""

    def __init__(self, run_name: str, fingerprint: str) -> None:
        self.path = SCRATCH_DIRECTORY / "checkpoints" / run_name / f"{fingerprint}.pt"

    def load_state(self) -> dict[str, Any] | None:
        try:
            return dict(torch.load(self.path, "cpu", weights_only=True))
        except Exception:  # missing, or corrupted by a power failure, which can raise almost any exception type
            return None

    def save_state(self, state: dict[str, Any]) -> None:
        buffer = io.BytesIO()  # torch would report a full disk as an error in its zip writer
        torch.save(state, buffer)
        with write_atomically(self.path) as temporary_path:
            temporary_path.write_bytes(buffer.getbuffer())
        for sibling_path in self.path.parent.iterdir():
            if sibling_path != self.path:
                sibling_path.unlink(missing_ok=True)
