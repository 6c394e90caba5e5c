"""Hardware and numeric precision for training all detectors."""

from typing import Literal

from pydantic import Field

from castscan.params.section import Section


class TrainParams(Section):
    accelerator: Literal["auto", "cpu", "cuda"] = "auto"
    """The hardware to train on. `auto` uses a CUDA device if there is one."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The floating-point precision. `auto` uses mixed precision only on hardware that supports it."""
    device_count: int = Field(1, ge=1, le=64, alias="devices")
    """The number of GPUs, or CPU processes, on each machine."""
    node_count: int = Field(1, ge=1, le=1024, alias="nodes")
    """The number of machines."""
