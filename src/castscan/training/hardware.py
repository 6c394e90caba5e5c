"""Select the device and the precision, and launch one process per device."""

import ctypes
import logging
import platform
from functools import cache
from typing import Any

import torch
from lightning.fabric import Fabric
from lightning.fabric.strategies import DDPStrategy
from torch import Tensor, nn

from castscan.errors import CastscanError
from castscan.params.train import TrainParams

logger = logging.getLogger(__name__)

_FABRIC_PRECISIONS: dict[str, Any] = {"fp32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # as in malloc.h


def uses_cuda(params: TrainParams) -> bool:
    return params.accelerator == "cuda" or (params.accelerator == "auto" and torch.cuda.is_available())


def has_cpu_bf16() -> bool:
    """Check for native bf16. Emulated bf16 raises no error, but is 13 times slower."""
    return torch.cpu._is_avx512_bf16_supported()


def select_precision(params: TrainParams) -> str:
    is_cuda = uses_cuda(params)
    has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False) if is_cuda else has_cpu_bf16()
    fastest_precision = "bf16" if has_bf16 else "fp16" if is_cuda else "fp32"
    if params.precision == "auto":
        return fastest_precision
    if params.precision not in ("fp32", fastest_precision) and not (is_cuda and params.precision == "fp16"):
        logger.warning(
            "This device has no native support for train.precision: %s, so training uses %s.",
            params.precision,
            fastest_precision,
        )
        return fastest_precision
    return params.precision


@cache  # launch the processes once, regardless of how many models they train
def launch_fabric(params: TrainParams) -> Fabric:
    for logger_name in ("lightning.fabric", "lightning.pytorch"):
        logging.getLogger(logger_name).setLevel(logging.WARNING)
    is_cuda = uses_cuda(params)
    if is_cuda and torch.cuda.device_count() < params.device_count:
        raise CastscanError(
            f"train.devices is {params.device_count} in params.yaml, but this machine has "
            f"{torch.cuda.device_count()} CUDA device(s). Lower train.devices, or set train.accelerator: cpu."
        )
    fabric = Fabric(
        accelerator="cuda" if is_cuda else "cpu",
        devices=params.device_count,
        num_nodes=params.node_count,
        precision=_FABRIC_PRECISIONS[select_precision(params)],
        # A batch with no defects leaves some detectors' box layers without a gradient.
        strategy=DDPStrategy(find_unused_parameters=True) if params.device_count * params.node_count > 1 else "auto",
    )
    fabric.launch()
    _configure_malloc()
    if is_cuda:
        torch.use_deterministic_algorithms(True, warn_only=True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    return fabric


def _configure_malloc() -> None:
    """Stop glibc from returning each step's feature maps to the OS: reallocating them costs 10% of the next step."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 256 << 20)
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 32 << 20)


def disable_depthwise_autocast(network: nn.Module) -> None:
    """Train depthwise convolutions in fp32. On a CPU their bf16 backward pass is slow enough to cancel the speedup."""

    def disable_autocast(layer: nn.Module, inputs: tuple[Tensor]) -> Tensor | None:
        if not (torch.is_autocast_enabled("cpu") and layer.get_parameter("weight").requires_grad):
            return None
        active_fp32_layers.add(layer)
        torch.set_autocast_enabled("cpu", False)
        return inputs[0].float()

    def restore_autocast(layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        if layer not in active_fp32_layers:
            return output
        active_fp32_layers.remove(layer)
        torch.set_autocast_enabled("cpu", True)
        return output.bfloat16()

    active_fp32_layers: set[nn.Module] = set()
    for layer in network.modules():
        if getattr(layer, "groups", 1) > 1 and isinstance(layer.weight, nn.Parameter):
            layer.register_forward_pre_hook(disable_autocast)
            layer.register_forward_hook(restore_autocast)
