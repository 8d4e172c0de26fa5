"""All that differs between devices. This base class is the CPU."""

import os
import threading
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ..device import CPU, Device

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime as ort

# ONNX Runtime's levels of logging.
ERRORS, FATAL = 3, 4
_SAME_AS_REQUESTED = 1
_REGISTERING = threading.Lock()


def capped_growth(cap: int | None) -> Any:
    """An arena that doubles when it needs a little more would waste much of its cap."""
    return ort.OrtArenaCfg({"max_mem": cap or 0, "arena_extend_strategy": _SAME_AS_REQUESTED})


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

    def open_capped(self, graph: bytes, options: Any, device: Device, cap: int) -> Any:
        """A session whose own arena, which holds its weights too, ends at `cap` bytes."""
        arena, default = ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, ort.OrtMemType.DEFAULT
        options.add_session_config_entry("session.use_env_allocators", "1")
        # A plan would reserve, for every later input of a shape, what one input's values took.
        options.enable_mem_pattern = False
        # A size that overflows reaches us as an error, and needs no second telling.
        ort.set_default_logger_severity(FATAL)
        # Only the environment's arena takes a cap. A session keeps the one that it was opened with.
        with _REGISTERING:
            place = ort.OrtMemoryInfo("Cpu", arena, 0, default)
            ort.create_and_register_allocator(place, capped_growth(cap))
            return self.open(graph, options, device)

    def arenas(self, device: Device) -> str:
        """The pools that can give memory back, as ONNX Runtime names them."""
        return "cpu:0"

    def is_lost(self, device: Device, failure: str) -> bool:
        """After a failure: whether the device can run nothing more in this process."""
        return False
