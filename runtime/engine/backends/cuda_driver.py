"""Ask NVIDIA's driver about the cards, in CUDA's own numbering.

NVML numbers them otherwise under MIG, UUIDs in CUDA_VISIBLE_DEVICES, or cards of mixed kinds.
"""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from typing import Any

_NO_DEVICE = 100
_CAPABILITY = 75, 76


class DriverError(OSError):
    def __init__(self, code: int) -> None:
        _library().cuGetErrorString(code, byref(text := c_char_p()))
        super().__init__((text.value or b"an unknown error").decode())
        self.code = code


def card_count() -> int:
    """The cards that this process may use. OSError where the driver is absent or broken."""
    if (code := _library().cuInit(0)) == _NO_DEVICE:
        return 0
    if code:
        raise DriverError(code)
    return _ask("cuDeviceGetCount")


def card_name(index: int) -> str:
    card = _ask("cuDeviceGet", index)
    _call("cuDeviceGetName", name := ctypes.create_string_buffer(256), len(name), card)
    major, minor = (_ask("cuDeviceGetAttribute", which, card) for which in _CAPABILITY)
    return f"{name.value.decode()} (compute capability {major}.{minor})"


def free_bytes(index: int) -> int:
    with _context(index):
        _call("cuMemGetInfo_v2", byref(free := c_size_t()), byref(c_size_t()))
    return free.value


def synchronise(index: int) -> None:
    """Fails for ever once an error has ended the card's context."""
    with _context(index):
        _call("cuCtxSynchronize")


@contextmanager
def _context(index: int) -> Iterator[None]:
    """The context that ONNX Runtime uses too. It ends afterwards, unless that holds it."""
    card = _ask("cuDeviceGet", index)
    _call("cuDevicePrimaryCtxRetain", byref(context := c_void_p()), card)
    try:
        _call("cuCtxPushCurrent_v2", context)
        try:
            yield
        finally:
            _library().cuCtxPopCurrent_v2(byref(context))
    finally:
        _library().cuDevicePrimaryCtxRelease_v2(card)


def _ask(function: str, *arguments: int) -> int:
    _call(function, byref(answer := c_int()), *arguments)
    return answer.value


def _call(function: str, *arguments: Any) -> None:
    if code := getattr(_library(), function)(*arguments):
        raise DriverError(code)


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
