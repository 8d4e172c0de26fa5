"""Inputs like the example's, with other values and sizes, on which a graph is verified."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral

import numpy as np

from ...errors import DropserveError, ExportError
from ...runtime.bundle.manifest import BATCH, TensorSpec
from ...runtime.rows import Arrays

BATCHES = (2, 1, 5)


@dataclass(frozen=True)
class Trial:
    sizes: dict[str, int]
    inputs: Arrays
    expected: Arrays

    def __str__(self) -> str:
        return ", ".join(f"{axis} = {size}" for axis, size in self.sizes.items())


class Trials:
    """Makes trials. `reference` runs the source model, and raises where it takes no such input."""

    def __init__(
        self,
        example: Arrays,
        specs: Sequence[TensorSpec],
        limits: Mapping[str, int],
        reference: Callable[[Arrays], Arrays],
    ) -> None:
        self._example, self._specs, self._reference = example, specs, reference
        self._limits = limits
        self._random = np.random.default_rng(0)
        self.sizes = {
            axis: size
            for spec in specs
            for axis, size in zip(spec.shape, example[spec.name].shape, strict=True)
            if isinstance(axis, str)
        } | {BATCH: BATCHES[0]}
        for axis, most in limits.items():
            if axis not in self.sizes:
                raise ExportError(
                    f"The limit on {axis} names no dynamic axis. The model takes "
                    f"{', '.join(map(str, specs))}; a word in --input makes an axis dynamic."
                )
            if not isinstance(most, Integral) or most < 1:
                raise ExportError(f"The limit on {axis} must be a whole number above 0: {most!r}.")
            if axis != BATCH:
                self.sizes[axis] = min(self.sizes[axis], most)

    def standard(self) -> list[Trial]:
        """The example's own rows; new values at each batch size; each dynamic axis at new sizes."""
        trials = [self._required(self.sizes, own=True)]
        trials += [self._required(self.sizes | {BATCH: rows}) for rows in BATCHES[1:]]
        for axis in sorted(self.sizes.keys() - {BATCH}):
            trials.append(self._second_size(axis))
            if self.sizes[axis] > 1 and (single := self.attempt({axis: 1})):
                trials.append(single)
        return trials

    def attempt(self, sizes: Mapping[str, int]) -> Trial | None:
        """A trial at those sizes, if the source model takes them."""
        if any(size > self._limits.get(axis, size) for axis, size in sizes.items()):
            return None
        try:
            return self._run(self.sizes | dict(sizes))
        except DropserveError:
            raise
        except Exception:
            return None

    def inputs(self, sizes: Mapping[str, int], *, own: bool = False) -> Arrays:
        """The example cut or repeated to `sizes`; unless `own`, with its values disturbed."""
        arrays = {}
        first_row = 0 if own else self._random.integers(1 << 30)
        for spec in self._specs:
            array = self._example[spec.name]
            for index, axis in enumerate(spec.shape):
                if isinstance(axis, str):
                    picks = np.arange(sizes[axis]) + (first_row if axis == BATCH else 0)
                    array = array.take(picks % array.shape[index], axis=index)
            if self._is_edge_list(spec):
                edges = self._random.integers(sizes[BATCH], size=array.shape, dtype=array.dtype)
                arrays[spec.name] = array % sizes[BATCH] if own else edges
            else:
                arrays[spec.name] = array if own else self._disturb(array, spec)
        return arrays

    def _is_edge_list(self, spec: TensorSpec) -> bool:
        """Whether its values may be the numbers of rows, which must exist at every batch size."""
        known = self._example[spec.name]
        if spec.batch_axis is not None or known.dtype.kind != "i" or not known.ndim:
            return False
        batched = next(one for one in self._specs if one.batch_axis is not None)
        rows = self._example[batched.name].shape[batched.batch_axis or 0]
        listed = spec.shape[1:] in ((), (2,)) or spec.shape[:-1] == (2,)
        return listed and bool(known.min() >= 0 and known.max() < rows)

    def _disturb(self, array: np.ndarray, spec: TensorSpec) -> np.ndarray:
        known = self._example[spec.name]
        if array.dtype.kind == "f":
            # Multiplying keeps signs, zeros and each column's scale, and so most models' domains.
            noise = self._random.standard_normal(array.shape, np.float32)
            changed = array * np.exp(noise / 4) if known.any() else noise
            return np.asarray(changed, array.dtype)
        if spec.batch_axis is None or (array.ndim < 2 and array.dtype == bool):
            return array
        if spec.shape[-1] == BATCH or (isinstance(spec.shape[-1], int) and np.ptp(known + 0) > 1):
            # Columns may be categories with ranges of their own, so values only move down.
            lowered = array - self._random.integers(2, size=array.shape) * (array > 1)
            return lowered.astype(array.dtype)
        array = array.copy()
        if known.min() >= 0 and known.max() <= 1 and array.shape[-1] > 2:
            # Perhaps a mask: end one row in padding, which an example often has none of.
            np.moveaxis(array, spec.batch_axis, 0)[-1, ..., -1] = not array.flat[0]
            return array
        return self._random.permuted(array, axis=-1)

    def _run(self, sizes: dict[str, int], *, own: bool = False) -> Trial:
        if not own:
            inputs = self.inputs(sizes)
            try:
                expected = self._reference(inputs)
                if not _nan_outputs(expected):
                    return Trial(sizes, inputs, expected)
            except DropserveError:
                raise
            except Exception:
                pass  # The new values may lie outside the model's domain; the example's do not.
        inputs = self.inputs(sizes, own=True)
        expected = self._reference(inputs)
        if names := _nan_outputs(expected):
            raise FloatingPointError(f"{names[0]} holds NaN, which nothing can be checked against")
        return Trial(sizes, inputs, expected)

    def _required(self, sizes: dict[str, int], *, own: bool = False) -> Trial:
        try:
            return self._run(sizes, own=own)
        except DropserveError:
            raise
        except Exception as error:
            raise ExportError(
                f"The model fails on the example at a batch of {sizes[BATCH]}: "
                f"{type(error).__name__}: {error}\nIt must take any number of rows. Its inputs "
                f"were read as {', '.join(map(str, self._specs))}; --input (inputs= in Python) "
                "corrects that."
            ) from error

    def _second_size(self, axis: str) -> Trial:
        for size in _other_sizes(self.sizes[axis]):
            if trial := self.attempt({axis: size}):
                return trial
        raise ExportError(
            f"The axis {axis} is declared dynamic, but the model fails at every size tried other "
            f"than {self.sizes[axis]}. Give that axis its fixed size."
        )


def _other_sizes(size: int) -> Iterator[int]:
    # Far enough that strided layers change size too. Odd first; then sizes that patches divide.
    half = size // 2
    sizes = [(size + half + 2) | 1, size + 32 * max(1, half // 32), half | 1, size + 16, half]
    sizes += [size * 2, size + 1, size - 1]
    return (other for other in dict.fromkeys(sizes) if other > 1)


def _nan_outputs(outputs: Arrays) -> list[str]:
    return [name for name, array in outputs.items() if np.isnan(array).any()]
