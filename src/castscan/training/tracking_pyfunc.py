"""The MLflow `pyfunc` loader for a released model directory. Users' model registries store this module's path."""

from pathlib import Path
from typing import Any

import numpy as np

from castscan.loading import load
from castscan.structures.record import Record


class ReleasedModel:
    def __init__(self, model_directory: str) -> None:
        self.inspector = load(Path(model_directory))

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> list[Record]:
        """Return one record per image.

        `model_input` is a path or an array, a list of those, or a data frame whose first column contains paths.
        """
        if hasattr(model_input, "iloc"):
            images = list(model_input.iloc[:, 0] if model_input.ndim == 2 else model_input)
        elif isinstance(model_input, str | Path) or (
            isinstance(model_input, np.ndarray) and model_input.ndim in (2, 3)
        ):
            images = [model_input]
        else:
            images = list(model_input)
        return [self.inspector.inspect(Path(image) if isinstance(image, str) else image) for image in images]


def _load_pyfunc(model_directory: str) -> ReleasedModel:
    """MLflow calls this function by name."""
    return ReleasedModel(model_directory)
