"""How the lengths of a graph's axes follow those of its inputs, learnt from a few sizes.

A length is either a sum of the inputs' (after a stride, a padding or a concatenation) or a product
of them (after a reshape). Tensors are products of such lengths, which is where attention's square
comes from.
"""

from collections.abc import Sequence

import numpy as np

# The last probe is this many times the first on every axis.
REACH = 4
# Strides round up, so a side below their product is as costly as one of that length.
_SHORTEST_FACTOR = 32


def probes(base: Sequence[int]) -> list[tuple[int, ...]]:
    """The sizes at which `Growth` must be told the lengths."""
    if not base:
        return [()]
    doubled = [tuple(n * (1 + (i == k)) for i, n in enumerate(base)) for k in range(len(base))]
    return [tuple(base), *doubled, tuple(n * REACH for n in base)]


class Growth:
    def __init__(self, base: Sequence[int], lengths: np.ndarray) -> None:
        """`lengths` has a row for each axis that is followed, and a column for each probe."""
        lengths = lengths.clip(1)
        self._base, self._first = np.array(base, float), lengths[:, 0]
        doubled = lengths[:, 1 : 1 + len(base)]
        self._slopes = doubled - self._first[:, None]
        self._powers = np.log2(doubled / self._first[:, None]).round()
        as_sum = self._first + (REACH - 1) * self._slopes.sum(axis=1)
        self._is_product = lengths[:, -1] > 1.25 * as_sum

    def at(self, sizes: Sequence[int]) -> np.ndarray:
        given = np.array(sizes, float)
        as_sum = self._first + self._slopes @ (given / self._base - 1)
        ratios = np.maximum(given, np.minimum(self._base, _SHORTEST_FACTOR)) / self._base
        as_product = self._first * np.prod(ratios**self._powers, axis=1)
        return np.ceil(np.where(self._is_product, as_product, as_sum) - 1e-6).clip(1)
