"""NVIDIA cards, through ONNX Runtime's CUDA provider."""

import os
import re
import threading
from pathlib import Path
from typing import Any

import numpy as np
import onnx.parser

from ....errors import DeviceError
from ..device import Device
from ..failures import cause_of
from . import cuda_driver
from .backend import ERRORS, FATAL, Backend, capped_growth, ort

PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"
_ONE_KERNEL = (
    '<ir_version: 10, opset_import: ["": 20]> g (float[1] x) => (float[1] y) { y = Neg(x) }'
)


def gpu_count() -> int:
    """How many NVIDIA GPUs this process may use."""
    try:
        return cuda_driver.card_count()
    except OSError:
        return 0


class Cuda(Backend):
    provider = "CUDAExecutionProvider"

    def __init__(self) -> None:
        self._free: dict[int, int] = {}
        # For each card that has started: the cap on its arena, which all our sessions share.
        self._caps: dict[int, int | None] = {}
        self._starting = threading.Lock()

    def is_present(self) -> bool:
        """A card whose driver is broken counts, so that it is an error and no silent fallback."""
        try:
            return cuda_driver.card_count() > 0
        except OSError:
            hidden = re.match(r"\s*(-|$)", os.environ.get("CUDA_VISIBLE_DEVICES", "0"))
            return not hidden and _has_nvidia_card()

    def find(self, index: int) -> Device:
        try:
            if index >= (count := cuda_driver.card_count()):
                raise DeviceError(
                    f"Device cuda:{index} was asked for, but {count} NVIDIA GPUs are visible. "
                    "Check nvidia-smi and CUDA_VISIBLE_DEVICES, or choose the device cpu."
                )
            # Asked once, since what our own arena holds is no less ours to use.
            if index not in self._free:
                self._free[index] = cuda_driver.free_bytes(index)
        except OSError as error:
            raise DeviceError(
                f"No working NVIDIA GPU: {error}. Install the driver (in a container, pass the "
                "GPU in) until nvidia-smi runs, or choose the device cpu."
            ) from None
        return Device("cuda", index, rounds=True, memory=self._free[index])

    def open(self, graph: bytes, options: Any, device: Device, *, captured: bool = False) -> Any:
        self._start(device)
        # A replay writes to the blocks that it was recorded with, which no other run may be given.
        options.add_session_config_entry("session.use_env_allocators", "0" if captured else "1")
        return self._session(graph, options, device, captured=captured)

    def arenas(self, device: Device) -> str:
        return f"cpu:0;gpu:{device.index}"

    def is_lost(self, device: Device, failure: str) -> bool:
        try:
            cuda_driver.synchronise(device.index)
        except OSError:
            return True
        return False

    def _session(self, graph: bytes, options: Any, device: Device, *, captured: bool) -> Any:
        settings = {
            "device_id": device.index,
            "cudnn_conv_algo_search": "HEURISTIC",
            # Turning TF32 off also keeps fp16 convolutions from the tensor cores.
            "use_tf32": int(device.coarse),
            "arena_extend_strategy": "kSameAsRequested",
            "enable_cuda_graph": int(captured),
        }
        return ort.InferenceSession(graph, options, [(self.provider, settings)], enable_fallback=0)

    def _start(self, device: Device) -> None:
        cap = device.memory if device.capped else None
        with self._starting:
            if device.index not in self._caps:
                ort.set_default_logger_severity(ERRORS)
                ort.preload_dlls()
                self._require_kernels(device)
                # From here on each failure reaches us as an error, and needs no second telling.
                ort.set_default_logger_severity(FATAL)
                self._share_arena(device, cap)
                self._caps[device.index] = cap
        if cap not in (None, self._caps[device.index]):
            raise DeviceError(
                f"The cap on the memory of {device} holds for the whole process, and was settled "
                "when its first model was loaded. Give the same gpu_memory to that one."
            )

    def _require_kernels(self, device: Device) -> None:
        """Which cards a build has code for is written nowhere, so one kernel is tried."""
        options, card = ort.SessionOptions(), cuda_driver.card_name(device.index)
        options.log_severity_level = FATAL
        graph = onnx.parser.parse_model(_ONE_KERNEL).SerializeToString()
        try:
            session = self._session(graph, options, device, captured=False)
            session.run(None, {"x": np.zeros(1, np.float32)})
        except Exception as error:
            if re.search("no kernel image|ARCH_MISMATCH", str(error)):
                raise DeviceError(
                    f"onnxruntime-gpu {ort.__version__} has no code for the card {card}. Install "
                    "a build that has, or choose the device webgpu or cpu."
                ) from None
            raise DeviceError(f"CUDA did not start on {card}: {cause_of(error)}") from error
        if session.get_providers()[0] != self.provider:
            raise DeviceError(
                f"ONNX Runtime could not load CUDA for {card}. Install onnxruntime-gpu[cuda,cudnn] "
                "and a CUDA 13 driver, or choose the device cpu."
            )

    def _share_arena(self, device: Device, cap: int | None) -> None:
        arena, default = ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, ort.OrtMemType.DEFAULT
        place = ort.OrtMemoryInfo("Cuda", arena, device.index, default)
        settings = {"device_id": str(device.index)}
        ort.create_and_register_allocator_v2(self.provider, place, settings, capped_growth(cap))


def _has_nvidia_card() -> bool:
    return any(
        vendor.read_text().startswith(_NVIDIA)
        and vendor.with_name("class").read_text().startswith(_DISPLAY_CLASS)
        for vendor in PCI_DEVICES.glob("*/vendor")
    )
