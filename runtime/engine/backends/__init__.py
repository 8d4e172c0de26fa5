"""The kinds of device that run a graph, and the choice among them. Each is one `Backend`."""

import re
from dataclasses import replace

from ....errors import DeviceError
from ..device import CPU, DEVICE_NAMES, Device, DeviceChoice, as_choice
from .backend import Backend
from .cuda import Cuda
from .webgpu import WebGpu

# In the order in which `auto` tries them.
BACKENDS: dict[str, Backend] = {"cuda": Cuda(), "webgpu": WebGpu(), "cpu": Backend()}


def choose_device(device: str | DeviceChoice) -> Device:
    choice = as_choice(device)
    if choice.name == "auto":
        kind, index = next(kind for kind, one in BACKENDS.items() if one.is_present()), 0
    elif match := re.fullmatch(r"cuda:(\d+)", str(choice.name)):
        kind, index = "cuda", int(match[1])
    elif choice.name in BACKENDS:
        kind, index = choice.name, 0
    else:
        raise DeviceError(f"Unknown device {choice.name!r}. Use {DEVICE_NAMES}.")
    found = BACKENDS[kind].find(index)
    if found == CPU:
        return CPU
    if choice.gpu_memory:
        found = replace(found, memory=int(choice.gpu_memory * 2**30), capped=True)
    return replace(found, captures=choice.capture_graphs)
