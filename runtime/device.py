"""Choose the device that runs a model."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import pynvml

from ..errors import DeviceError

PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"


@dataclass(frozen=True)
class Device:
    kind: str = "cpu"
    index: int = 0
    # cuDNN plans each new shape afresh, so a GPU is given only a few sizes, warmed at the start.
    rounds: bool = False
    # Bytes that were free when it was chosen; unknown on the CPU.
    memory: int | None = None

    def __str__(self) -> str:
        return "cpu" if self.kind == "cpu" else f"cuda:{self.index}"


CPU = Device()


def gpu_count() -> int:
    """How many NVIDIA GPUs this process may use."""
    try:
        return len(_free_memory())
    except pynvml.NVMLError:
        return 0


def choose_device(name: str) -> Device:
    match = re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", name)
    if not match:
        raise DeviceError(f"Unknown device {name!r}. Use auto, cpu, cuda or cuda:N.")
    if name == "cpu":
        return CPU
    try:
        free = _free_memory()
    except pynvml.NVMLError as error:
        if name == "auto" and not _has_nvidia_card():
            return CPU
        raise DeviceError(
            f"No working NVIDIA GPU for the device {name}: {error}. Install the driver (in a "
            "container, pass the GPU in) until nvidia-smi runs, or choose the device cpu."
        ) from None
    index = int(match[1] or 0)
    if name == "auto" and not free:
        return CPU
    if index >= len(free):
        raise DeviceError(
            f"Device {name} was asked for, but {len(free)} NVIDIA GPUs are visible. Check "
            "nvidia-smi and CUDA_VISIBLE_DEVICES, or choose the device cpu."
        )
    # CUDA and the driver may number the cards differently, so assume the fullest.
    return Device("cuda", index, rounds=True, memory=min(filter(None, free), default=None))


def _free_memory() -> list[int | None]:
    """For each visible GPU. One that shares the host's memory does not say."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    # CUDA ignores the list from its first invalid entry, which is how "-1" hides every GPU.
    visible = re.findall(r"[^,\s]+", re.split(r"(?:^|,)\s*-", listed or "")[0])
    if listed is not None and not visible:
        return []
    pynvml.nvmlInit()
    try:
        cards = range(pynvml.nvmlDeviceGetCount())
        if listed is not None:
            named = [int(entry) if entry.isdigit() else 0 for entry in visible]
            return [_free_bytes(card) for card in named if card in cards]
        return [_free_bytes(card) for card in cards]
    finally:
        pynvml.nvmlShutdown()


def _free_bytes(card: int) -> int | None:
    try:
        return pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(card)).free
    except pynvml.NVMLError:
        return None


def _has_nvidia_card() -> bool:
    return any(
        vendor.read_text().startswith(_NVIDIA)
        and vendor.with_name("class").read_text().startswith(_DISPLAY_CLASS)
        for vendor in PCI_DEVICES.glob("*/vendor")
    )
