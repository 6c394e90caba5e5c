"""Import detectron2 0.6 without its compiled extension, on a torch that has no TorchScript."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from types import ModuleType

import torch


@contextmanager
def allow_detectron2_import() -> Iterator[None]:
    """Provide the two names that detectron2 and fvcore need at import time, and that Faster R-CNN never uses."""
    if "detectron2._C" not in sys.modules and find_spec("detectron2._C") is None:
        sys.modules["detectron2._C"] = ModuleType("detectron2._C")
    vars(torch.jit)["script"] = lambda function: function
    try:
        yield
    finally:
        del vars(torch.jit)["script"]
