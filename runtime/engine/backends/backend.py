"""All that differs between devices. This base class is the CPU."""

import os
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ..device import CPU, Device

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime as ort

# ONNX Runtime's levels of logging.
ERRORS, FATAL = 3, 4


class Backend:
    provider = "CPUExecutionProvider"
    # Held around every call into the provider.
    lock: AbstractContextManager[Any] = nullcontext()

    def is_present(self) -> bool:
        """Whether `auto` takes it."""
        return True

    def find(self, index: int) -> Device:
        """The device, or a `DeviceError` that says what is missing."""
        return CPU

    def open(self, graph: bytes, options: Any, device: Device, *, captured: bool = False) -> Any:
        """ONNX Runtime's session. A `captured` one records its first run, and replays that."""
        return ort.InferenceSession(graph, options, [self.provider], enable_fallback=0)

    def arenas(self, device: Device) -> str:
        """The pools that can give memory back, as ONNX Runtime names them."""
        return "cpu:0"

    def is_lost(self, device: Device, failure: str) -> bool:
        """After a failure: whether the device can run nothing more in this process."""
        return False
