"""Choose the device that runs a model."""

import os
import re
from dataclasses import dataclass

import pynvml

from .errors import DeviceError


@dataclass(frozen=True)
class Device:
    kind: str = "cpu"
    index: int = 0

    def __str__(self) -> str:
        return "cpu" if self.kind == "cpu" else f"cuda:{self.index}"


CPU = Device()


def gpu_count() -> int:
    """How many NVIDIA GPUs this process may use."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return 0
    count = pynvml.nvmlDeviceGetCount()
    pynvml.nvmlShutdown()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return count
    # CUDA ignores the list from its first invalid entry, which is how "-1" hides every GPU.
    return min(count, len(re.findall(r"[^,]+", re.split(r"(?:^|,)\s*-", visible)[0].strip())))


def choose_device(name: str) -> Device:
    match = re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", name)
    if not match:
        raise DeviceError(f"Unknown device {name!r}. Use auto, cpu, cuda or cuda:N.")
    if name == "cpu":
        return CPU
    count, index = gpu_count(), int(match[1] or 0)
    if name == "auto" and count == 0:
        return CPU
    if index >= count:
        raise DeviceError(
            f"Device {name} was asked for, but {count} NVIDIA GPUs are visible. Check nvidia-smi "
            "and CUDA_VISIBLE_DEVICES, or choose the device cpu."
        )
    return Device("cuda", index)
