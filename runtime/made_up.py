"""Make up an input that fits a spec: for a trace, for a device's self-test, or to warm a server."""

from collections.abc import Callable, Mapping

import numpy as np

from .bundle.manifest import TensorSpec


def shape_at(spec: TensorSpec, sizes: Mapping[str, int]) -> list[int]:
    return [sizes[axis] if isinstance(axis, str) else axis for axis in spec.shape]


def made_up(
    spec: TensorSpec, sizes: Mapping[str, int], values: Callable[[list[int]], object]
) -> np.ndarray:
    """`values` gives the numbers for a shape. An index among them is moved into its table."""
    shape = shape_at(spec, sizes)
    array = np.array(np.broadcast_to(np.asarray(values(shape)), shape), spec.dtype)
    ranges = ((0, spec.vocabulary - 1),) if spec.vocabulary else spec.ranges
    for column, bounds in enumerate(ranges):
        if bounds:
            part = array[..., column] if len(ranges) > 1 else array
            part[...] = part.clip(*bounds)
    return array
