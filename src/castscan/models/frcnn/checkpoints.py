"""detectron2's two checkpoint formats, read without executing any code that they contain."""

import pickle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from castscan.errors import CastscanError

ALLOWED_GLOBALS = frozenset(
    {
        ("collections", "OrderedDict"),
        ("_codecs", "encode"),
        ("numpy", "dtype"),
        ("numpy", "ndarray"),
        ("numpy._core.multiarray", "_reconstruct"),
        ("numpy._core.numeric", "_frombuffer"),
    }
)


class ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core.", "numpy._core.")  # the model zoo's files predate NumPy 2
        if (module, name) not in ALLOWED_GLOBALS:
            raise pickle.UnpicklingError(f"the pickle references {module}.{name}, which is not a weight")
        return super().find_class(module, name)


def read_detectron2_checkpoint(path: Path) -> dict[str, Tensor]:
    """Read a `.pkl` from the model zoo, or a `.pth` that detectron2's trainer saved."""
    try:
        if path.suffix == ".pkl":
            with path.open("rb") as file:
                arrays = ArrayUnpickler(file, encoding="latin1").load()["model"]
            return {key: torch.tensor(array) for key, array in arrays.items()}
        return dict(torch.load(path, map_location="cpu", weights_only=True)["model"])
    except Exception as error:  # a corrupt pickle can raise almost any exception type
        raise CastscanError(
            f"{path} is not a detectron2 detector's checkpoint, such as model_final_280758.pkl from its model zoo "
            f"or a training run's model_final.pth: {error!r}"
        ) from error
