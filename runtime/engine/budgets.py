"""How large a run may be on a device, and the few sizes to which a GPU's runs are rounded."""

from dataclasses import dataclass

import numpy as np
import psutil

from ...errors import InputError
from .device import Device

# Counts are rounded up to powers of two. These are warmed: cuDNN's cache holds eight shapes.
WARMED = tuple(1 << power for power in range(8))
# The numbers of rows at which launching kernels takes longer than running them.
CAPTURED = WARMED[:4]
MIB = 1 << 20


@dataclass(frozen=True)
class Budget:
    """Bytes that one run may take, by the estimate. A row that needs more runs alone."""

    plain: int = 64 * MIB
    # Splitting samples repeats shared work, so it starts late. Splitting their rows costs nothing,
    # so on a CPU it keeps a run within the cache.
    samples: int = 160 * MIB
    rows: int = 24 * MIB
    # A larger run's memory is given back at once. Taking it again costs a page fault every 4 KiB.
    kept: int = 256 * MIB


@dataclass(slots=True)
class Needs:
    """What a whole request takes."""

    # The bytes of its smallest slice, and that slice's work.
    memory: int
    step: int
    work: int
    # The numbers in its answer.
    values: int


def budget_for(device: Device) -> Budget:
    if device.memory is None:
        return Budget()
    # cuDNN's workspace, the weights and other models need room too. Rounding can double the paths.
    share = max(1, device.memory // 4)
    return Budget(plain=share, samples=share // 2, rows=share // 2, kept=min(share, 1024 * MIB))


def rows_within(budget: int, row: int, *, rounds: bool) -> int:
    """How many rows of `row` bytes to run at once. Where counts are rounded, one that stays."""
    rows = budget // row or 1
    return min(1 << rows.bit_length() - 1, WARMED[-1]) if rounds else rows


def require_possible(memory: int, device: Device) -> None:
    """Refuse what would end in the system killing the process."""
    if memory > (most := max(device.memory or 0, psutil.virtual_memory().total)):
        raise InputError(
            f"This input needs about {memory // MIB:,} MiB however it is sliced, and the machine "
            f"has {most // MIB:,}. Make it shorter or smaller."
        )


def rounded(count: int) -> int:
    return 1 << (count - 1).bit_length()


def padded_rows(rows: np.ndarray) -> np.ndarray:
    """The last row is repeated, so that the padding is input that the network is known to take."""
    return rows.take(np.arange(rounded(len(rows))), mode="clip")
