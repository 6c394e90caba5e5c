"""Identify the CPU or GPU that a benchmark ran on."""

import os
import platform
import re
import sys
from pathlib import Path
from typing import Any

from castscan.cpu import get_cpu_count


def describe_hardware(device: str) -> str:
    board_path, cpuinfo_path = Path("/proc/device-tree/model"), Path("/proc/cpuinfo")
    if board_path.is_file():
        name = board_path.read_text().strip("\0\n")
    else:
        match = cpuinfo_path.is_file() and re.search(r"^model name\s*: (.+)", cpuinfo_path.read_text(), re.MULTILINE)
        name = match[1] if match else platform.processor() or platform.machine()
    name = f"{name}, {get_cpu_count()} cores"
    if device == "cpu":
        return name
    try:
        nvml, handle = open_nvml_device(device)
        return f"{nvml.nvmlDeviceGetName(handle)} with {name}"
    except Exception:  # NVML is optional, so its exception classes may not be importable
        return f"{device} with {name}"


def open_nvml_device(device: str) -> tuple[Any, Any]:
    """Return the NVML module and its handle for `cuda` or `cuda:N`. CUDA and NVML can order the GPUs differently."""
    import pynvml

    pynvml.nvmlInit()
    index = int(device.partition(":")[2] or 0)
    if pynvml.nvmlDeviceGetCount() == 1:
        gpu_id = "0"
    elif torch := sys.modules.get("torch"):
        gpu_id = f"GPU-{torch.cuda.get_device_properties(index).uuid}"
    else:
        visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpu_id = visible_devices.split(",")[index].strip() if visible_devices else str(index)
    if gpu_id.isdigit():
        return pynvml, pynvml.nvmlDeviceGetHandleByIndex(int(gpu_id))
    return pynvml, pynvml.nvmlDeviceGetHandleByUUID(gpu_id)
