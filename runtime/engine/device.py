"""What a caller asks to run on, and the device that was found for it."""

import math
from dataclasses import dataclass
from numbers import Real

from ...errors import DeviceError

DEVICE_NAMES = "auto, cpu, cuda, cuda:N or webgpu"


@dataclass(frozen=True)
class DeviceChoice:
    name: str = "auto"
    # The GiB that this process may take of a GPU.
    gpu_memory: float | None = None
    # Whether small batches replay as captured graphs.
    capture_graphs: bool = False

    def __post_init__(self) -> None:
        if self.gpu_memory is None:
            return
        if not (isinstance(self.gpu_memory, Real) and 0 < self.gpu_memory < math.inf):
            raise DeviceError("The GPU's memory must be a number of GiB above zero.")
        if self.capture_graphs:
            raise DeviceError(
                "Captured graphs hold memory of their own, which --gpu-memory cannot cap. Leave "
                "one of the two out."
            )


def as_choice(device: str | DeviceChoice) -> DeviceChoice:
    return device if isinstance(device, DeviceChoice) else DeviceChoice(device)


@dataclass(frozen=True)
class Device:
    kind: str = "cpu"
    index: int = 0
    # A GPU plans or compiles for each new shape, so it is given a few sizes, warmed at the start.
    rounds: bool = False
    # The bytes that this process may use; unknown on the CPU.
    memory: int | None = None
    # Whether `memory` is the caller's cap, or only what was free.
    capped: bool = False
    captures: bool = False
    # Whether float32 may be rounded to fp16's ten bits, which lets every layer use tensor cores.
    coarse: bool = False
    # On the CPU, the bytes at which a run is stopped: for a graph whose sizes cannot be foreseen.
    run_cap: int | None = None

    def __str__(self) -> str:
        return f"cuda:{self.index}" if self.kind == "cuda" else self.kind


CPU = Device()
