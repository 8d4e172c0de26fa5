"""Count, cut and join the rows of arrays by name, wherever each has its batch axis."""

from collections.abc import Generator, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from .bundle.manifest import Manifest, TensorSpec

type Arrays = dict[str, np.ndarray]


def count_rows(arrays: Mapping[str, np.ndarray], specs: Sequence[TensorSpec]) -> int:
    for spec in specs:
        if (axis := spec.batch_axis) is not None:
            return arrays[spec.name].shape[axis]
    raise ValueError("No input has a batch axis.")


def row_size(arrays: Mapping[str, np.ndarray], specs: Sequence[TensorSpec]) -> int:
    """The elements in one row, over all inputs."""
    batched = sum([arrays[spec.name].size for spec in specs if spec.batch_axis is not None])
    return batched // count_rows(arrays, specs)


def take_rows(
    arrays: Mapping[str, np.ndarray], specs: Sequence[TensorSpec], rows: slice | np.ndarray
) -> dict[str, np.ndarray]:
    """Those rows of each array. An array without a batch axis is kept whole."""
    return {
        spec.name: np.asarray(arrays[spec.name][row_index(spec.batch_axis, rows)], order="C")
        for spec in specs
    }


def row_index(axis: int | None, rows: slice | np.ndarray) -> tuple[Any, ...]:
    return (...,) if axis is None else (*[slice(None)] * axis, rows)


def join_rows(parts: Sequence[Arrays], specs: Sequence[TensorSpec]) -> Arrays:
    if len(parts) == 1:
        return parts[0]
    return {
        spec.name: parts[0][spec.name]
        if spec.batch_axis is None
        else np.concatenate([part[spec.name] for part in parts], spec.batch_axis)
        for spec in specs
    }


def finished[Result](steps: Generator[None, None, Result]) -> Result:
    """The result of work that yields between its slices."""
    while True:
        try:
            next(steps)
        except StopIteration as done:
            return done.value


def join_key(arrays: Arrays, manifest: Manifest) -> Hashable | None:
    """Inputs with equal keys may be joined. Those whose key is None run alone."""
    # Joining would lose the record of their padding, which a `Padded` keeps.
    if not manifest.batchable or type(arrays) is not dict:
        return None
    key: list[Hashable] = []
    for spec in manifest.inputs:
        array, axis = arrays[spec.name], spec.batch_axis
        if axis is None:
            # The whole batch gets one value of this input, so its parts must agree on it.
            key += array.shape, array.tobytes()
        else:
            key.append(array.shape[:axis] + array.shape[axis + 1 :])
    return tuple(key)
