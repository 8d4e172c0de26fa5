"""AMD, Intel, Apple and NVIDIA cards, through ONNX Runtime's WebGPU plug-in."""

import ctypes
import sys
import threading
from functools import cache
from importlib.util import find_spec
from typing import Any

from ....errors import DeviceError
from ..device import Device
from .backend import ERRORS, Backend, ort

# WebGPU does not say how much memory a card has. Any card, or a laptop's share, has this much.
ASSUMED_MEMORY = 2 << 30
# Vulkan's integrated, discrete and virtual GPUs. Its other kinds are software.
_HARDWARE = 1, 2, 3


class WebGpu(Backend):
    provider = "WebGpuExecutionProvider"
    # All sessions of a process record into one context, and two at once can crash it.
    lock = threading.RLock()

    def is_present(self) -> bool:
        if not find_spec("onnxruntime_ep_webgpu"):
            return False
        # ONNX Runtime also counts a card that has no driver, and then computes in software.
        if sys.platform == "linux" and set(_vulkan_kinds()).isdisjoint(_HARDWARE):
            return False
        return any(one.device.type == ort.OrtHardwareDeviceType.GPU for one in self._adapters())

    def find(self, index: int) -> Device:
        if not find_spec("onnxruntime_ep_webgpu"):
            raise DeviceError('The device webgpu needs its extra: pip install ".[webgpu]".')
        if not self._adapters():
            raise DeviceError(
                "WebGPU finds no graphics card. Install the card's driver (on Linux, its Vulkan "
                "driver and libvulkan), or choose the device cpu."
            )
        return Device("webgpu", rounds=True, memory=ASSUMED_MEMORY)

    def open(self, graph: bytes, options: Any, device: Device, *, captured: bool = False) -> Any:
        settings = {"enableInt64": "1", "enableGraphCapture": str(int(captured))}
        options.add_provider_for_devices(self._adapters()[:1], settings)
        return ort.InferenceSession(graph, options, enable_fallback=0)

    def is_lost(self, device: Device, failure: str) -> bool:
        return "device" in failure.lower() and "lost" in failure.lower()

    def _adapters(self) -> list[Any]:
        with self.lock:
            _register()
        return [one for one in ort.get_ep_devices() if one.ep_name == self.provider]


@cache
def _register() -> None:
    import onnxruntime_ep_webgpu

    ort.set_default_logger_severity(ERRORS)
    ort.register_execution_provider_library("webgpu", onnxruntime_ep_webgpu.get_library_path())


@cache
def _vulkan_kinds() -> list[int]:
    """The VkPhysicalDeviceType of each adapter."""
    try:
        vulkan = ctypes.CDLL("libvulkan.so.1")
    except OSError:
        return []
    # A VkInstanceCreateInfo that holds only its own structure type.
    request, instance = (ctypes.c_uint32 * 16)(1), ctypes.c_void_p()
    if vulkan.vkCreateInstance(request, None, ctypes.byref(instance)):
        return []
    count, adapters = ctypes.c_uint32(16), (ctypes.c_void_p * 16)()
    vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), adapters)
    kinds, properties = [], (ctypes.c_uint64 * 256)()
    for adapter in filter(None, adapters):
        vulkan.vkGetPhysicalDeviceProperties(ctypes.c_void_p(adapter), properties)
        kinds.append(ctypes.c_uint32.from_buffer(properties, 16).value)
    vulkan.vkDestroyInstance(instance, None)
    return kinds
