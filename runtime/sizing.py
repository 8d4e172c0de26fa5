"""How large a run may be on a device, and the few sizes to which a GPU's runs are rounded."""

from dataclasses import dataclass, replace

import numpy as np

from .device import Device
from .plan import Chunk

# Counts are rounded up to powers of two. These are warmed: cuDNN's cache holds eight shapes.
WARMED = tuple(1 << power for power in range(8))
# A run holds several activations at once, and cuDNN's workspace and other models need room too.
_BYTES_PER_ELEMENT = 4 * 32


@dataclass(frozen=True)
class Budget:
    """Limits on a run's largest activation, in elements.

    Splitting samples repeats shared work, so it starts late. Splitting rows costs nothing, so on
    a CPU it keeps a run within the cache.
    """

    samples: int = 1 << 23
    rows: int = 1 << 20


def budget_for(device: Device) -> Budget:
    if device.memory is None:
        return Budget()
    # Rounding can double both the paths and the rows.
    elements = max(1, device.memory // _BYTES_PER_ELEMENT // 4)
    return Budget(elements, elements)


def rounded(count: int) -> int:
    return 1 << (count - 1).bit_length()


def padded_rows(rows: np.ndarray) -> np.ndarray:
    """The last row is repeated, so that the padding is input that the network is known to take."""
    return rows.take(np.arange(rounded(len(rows))), mode="clip")


def padded_paths(chunk: Chunk) -> Chunk:
    """The added paths repeat the last one, and stand for no sample."""
    path_axes = {"parent": 0, "value": 0, "table": 1}
    feeds = dict(chunk.feeds)
    for name, array in chunk.feeds.items():
        if (axis := path_axes.get(name.rpartition(".")[2])) is not None:
            feeds[name] = array.take(np.arange(rounded(array.shape[axis])), axis, mode="clip")
    counts = np.pad(chunk.counts, (0, rounded(len(chunk.counts)) - len(chunk.counts)))
    return replace(chunk, feeds=feeds, counts=counts)
