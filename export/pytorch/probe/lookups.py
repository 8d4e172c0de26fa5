"""Find which values of the inputs pick a row of a table, and so the range that they may take.

The graph guards every lookup (see `index_guards`), but only the CPU provider raises for it. Where a
range can be derived, the runtime refuses the value itself: on any device, and by the input's name.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from ....runtime.bundle import manifest
from ....runtime.rows import Arrays

# For each column of an input, or once for all: its lowest and highest value, if it has them.
type Ranges = tuple[tuple[int, int] | None, ...]

_COPIES = {"_to_copy", "clone", "index", "index_select"}
# Operators that take a table and indices, and those that take an axis between the two.
_EMBEDDINGS = ("embedding", "embedding_bag", "embedding_bag_forward_only")
_ALONG_AN_AXIS = ("index_select", "gather", "scatter")


def storage_of(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


class Lookups:
    """Follows each value of the inputs through views, copies and fixed offsets."""

    def __init__(self, inputs: Arrays, tensors: Sequence[Tensor]) -> None:
        self._inputs = inputs
        self._found: dict[str, np.ndarray] = {}
        # By storage: an input's name, and the place in that input of each element.
        self._origins: dict[StorageWeakRef, tuple[str, Tensor]] = {
            storage_of(tensor): (name, torch.arange(tensor.numel()))
            for name, tensor in zip(inputs, tensors, strict=True)
        }

    def see(
        self,
        func: Any,
        args: tuple[Any, ...],
        out: Any,
        result: Any,
        is_data: Callable[[Any], bool],
    ) -> None:
        """`out` is the call's, if any. `is_data` tells whether a value depends on the inputs."""
        if self._origin(out) is not None:
            del self._origins[storage_of(out)]
        name = func.overloadpacket.__name__
        lookup = name.strip("_")
        if lookup in _EMBEDDINGS + _ALONG_AN_AXIS and args[0].ndim and not is_data(args[0]):
            axis, indices = (0, args[1]) if lookup in _EMBEDDINGS else args[1:3]
            self._note(indices, args[0].shape[axis])
        elif name == "index" and not is_data(args[0]) and not any(map(_is_mask, args[1])):
            for indices, rows in zip(args[1], args[0].shape, strict=False):
                self._note(indices, rows, first=-rows)  # `table[-1]` is the last row in torch too.
        followed = [arg for arg in args[:2] if self._origin(arg) is not None]
        if not followed:
            return
        source = followed[0]
        first, fixed = source is args[0], not is_data([arg for arg in args if arg is not source])
        shifts = name == "add" or (first and name in ("add_", "sub", "sub_"))
        shifts = shifts and fixed and len(followed) == 1 and not result.is_floating_point()
        if func._schema.is_mutable:
            if first and not shifts and out is None:
                del self._origins[storage_of(source)]
        elif shifts or (name in _COPIES and first and fixed and result.dtype != torch.bool):
            input_name, places = self._origins[storage_of(source)][0], self._origin(source)
            moved = func(places, *args[1:]) if name.startswith("index") else places
            size = result.untyped_storage().nbytes() // result.element_size()
            self._origins[storage_of(result)] = input_name, torch.zeros(size, dtype=torch.int64)
            self._origin(result).copy_(moved)

    def ranges(self) -> dict[str, Ranges]:
        found = {}
        for name, bounds in self._found.items():
            table = bounds.reshape(-1, (self._inputs[name].shape or (1,))[-1], 2)
            same = (table == table[0]).all(axis=(0, 2)) & np.isfinite(table[0, :, 0])
            columns = [
                (int(low), int(high)) if known else None
                for (low, high), known in zip(table[0], same, strict=True)
            ]
            if same.any():
                found[name] = tuple(columns[:1] if len(set(columns)) == 1 else columns)
        return found

    def _origin(self, tensor: Any) -> Any:
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
            return None
        if (origin := self._origins.get(storage_of(tensor))) is None:
            return None
        # A view as another type counts its places in other units.
        if len(origin[1]) * tensor.element_size() != tensor.untyped_storage().nbytes():
            return None
        return origin[1].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def _note(self, indices: Tensor, rows: int, first: int = 0) -> None:
        if (places := self._origin(indices)) is None:
            return
        name, at = self._origins[storage_of(indices)][0], places.numpy().ravel()
        values = self._inputs[name].ravel()
        lowest = values[at].astype(np.int64) - indices.numpy().ravel()
        bounds = self._found.setdefault(name, np.tile([-np.inf, np.inf], (len(values), 1)))
        np.maximum.at(bounds[:, 0], at, lowest + first)
        np.minimum.at(bounds[:, 1], at, lowest + rows - 1)


def with_ranges(
    spec: manifest.TensorSpec, runs: Sequence[Mapping[str, Ranges]]
) -> manifest.TensorSpec:
    """A range that differs between runs follows the inputs' sizes, and is no limit on a value."""
    first, *others = (run.get(spec.name, ()) for run in runs)
    if any(other != first for other in others):
        return spec
    if len(first) == 1 and first[0] and first[0][0] == 0:
        return spec.model_copy(update={"vocabulary": first[0][1] + 1})
    return spec.model_copy(update={"ranges": first})
