"""Say whose fault a failure of ONNX Runtime is. It is the caller's only where that is clear."""

import re

from ...errors import DeviceError, InputError
from .device import Device

# Some providers narrow an index to 32 bits.
BEYOND_ANY_TABLE = 2**31 - 1

_MEMORY = re.compile(r"allocate memory|bad_alloc|out of memory|Available memory of|ALLOC_FAILED")
_OVERFLOW = re.compile(r"(?i)overflow|too large|exceeds")
_DEVICE = re.compile(r"(?i)cuda|cudnn|cublas|webgpu.*(error|fail)|wgsl|shader")
# What an operator says of operands that do not suit it, which valid inputs of some sizes lead to.
_UNSUITED = re.compile(
    r"(?i)shape|dimension|\bdims?\b|broadcast|\baxis\b|\bind(ex|ices)\b|out of \w* ?(bounds|range)"
    r"|\bpad|mismatch|sequence.len|\bk argument|by zero"
)


def cause_of(error: Exception) -> str:
    # What follows the last C++ signature is the cause; what precedes it names build paths.
    text = str(error).partition("with the cudnn frontend json")[0]
    return re.split(r"Status Message: |\.(?:cc|h|cu):\d+ .*?\)(?: const)? ", text)[-1].strip()


def explain(error: Exception, device: Device) -> Exception:
    text, cause = str(error), cause_of(error)
    if "terminate flag" in text:
        return TimeoutError("The run was stopped.")
    exhausted = _MEMORY.search(text) or isinstance(error, MemoryError)
    if device.run_cap and (exhausted or _OVERFLOW.search(cause)):
        return RunTooLargeError(device.run_cap)
    if exhausted:
        advice = " Raise --gpu-memory." if device.capped else ""
        return OutOfMemoryError(f"The device {device} ran out of memory: {cause}{advice}")
    if "while running" in text and _UNSUITED.search(cause) and not _DEVICE.search(cause):
        # The graph's guard has put that number in the place of a negative index.
        cause = cause.replace(f"idx={BEYOND_ANY_TABLE}", "a negative index")
        if "Invalid value/s in sequence_lens" in cause:
            cause = "a sequence's length is below one, or beyond its row."
        return InputError(f"The network cannot run on this input: {cause}")
    return DeviceError(f"ONNX Runtime failed on the device {device}: {cause}")


class OutOfMemoryError(DeviceError):
    """A smaller run may still succeed."""


class RunTooLargeError(InputError):
    """The input's values asked for more memory than a run may have."""

    def __init__(self, cap: int) -> None:
        super().__init__("The request's values make the network need too much memory")
        self.cap = cap
