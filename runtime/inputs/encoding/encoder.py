"""Turn raw records into the arrays that a network takes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ....errors import InputError
from ...bundle.manifest import TableEncoding, TensorSpec
from ...rows import Arrays
from .arithmetic import Arithmetic
from .cells import Categories, Written, as_list, is_missing, read_numbers, shown, wrong_cell
from .forms import Forms

# Rows are encoded in blocks of about this many cells, which stay in the processor's cache.
_BLOCK_CELLS = 1 << 16
# Past every row, so that `put` clips it to the spare element at the end.
_NOWHERE = 1 << 60


class TableEncoder:
    """Safe to share between threads. The encoded row is dealt to `inputs` in turn."""

    def __init__(self, encoding: TableEncoding, inputs: Sequence[TensorSpec]) -> None:
        self.inputs, self._used = inputs, encoding.used
        self.forms = Forms(encoding, [spec.name for spec in inputs])
        single = all(spec.dtype == "float32" for spec in inputs)
        self._blank = np.array(encoding.blank, np.float32 if single else np.float64)
        self._gaps = np.repeat([not s.finite for s in inputs], [s.row_values or 0 for s in inputs])

        numbers = [(k, one) for k, column in enumerate(self._used) for one in column.numbers]
        self._numeric = [k for k, _ in numbers]
        self._places = np.array([one.place for _, one in numbers], int)
        self._arithmetic = Arithmetic([one.steps for _, one in numbers])

        self._categories = {k: Categories(c) for k, c in enumerate(self._used) if c.lookups}
        lookups = [(k, one) for k, column in enumerate(self._used) for one in column.lookups]
        self._looked_up = [k for k, _ in lookups]
        cells = [cell for _, one in lookups for cell in one]
        self._offsets = np.cumsum([0, *(len(one) for _, one in lookups)])[:-1, None]
        self._targets = np.array([cell[0] if cell else _NOWHERE for cell in cells], int)
        self._values = np.array([cell and cell[1] for cell in cells], self._blank.dtype)
        self._refused = np.zeros(len(cells), bool)
        for k, (offset,) in zip(self._looked_up, self._offsets, strict=True):
            self._refused[offset + np.array(self._used[k].refused, int)] = True
        self._sources = {one.place: k for k, one in numbers}
        self._sources |= {cell[0]: k for k, one in lookups for cell in one if cell}

    def __call__(self, given: Any) -> Any:
        """Arrays by input name. What is encoded already comes back as it is."""
        columns = self.forms.columns(given)
        return given if columns is None else self.deal(self.encode(columns))

    def deal(self, encoded: np.ndarray) -> Arrays:
        arrays, start = {}, 0
        for spec in self.inputs:
            stop = start + (spec.row_values or 0)
            array = encoded[:, start:stop].reshape(-1, *map(int, spec.row_shape))
            arrays[spec.name] = np.moveaxis(array, 0, axis) if (axis := spec.batch_axis) else array
            start = stop
        return arrays

    def memory(self, rows: int) -> int:
        """The most bytes that encoding so many rows holds, with a copy for the inputs' types."""
        return rows * (2 * self._blank.nbytes + len(self._blank) + 16 * len(self._used))

    def encode(self, columns: Sequence[Any]) -> np.ndarray:
        """[rows, features], from the columns that are in use."""
        rows, width = len(columns[0]), len(self._blank)
        numbers = [read_numbers(columns[k], self._used[k].name) for k in self._numeric]
        found = {k: categories(columns[k]) for k, categories in self._categories.items()}
        slots = [found[k] for k in self._looked_up]
        flat = np.empty(rows * width + 1, self._blank.dtype)
        encoded = flat[:-1].reshape(rows, width)
        step = max(256, _BLOCK_CELLS // (len(numbers) + len(slots)))
        with np.errstate(all="ignore"):
            for start in range(0, rows, step):
                some = slice(start, min(start + step, rows))
                block = encoded[some]
                block[:] = self._blank
                if numbers:
                    x = self._floats(numbers, some, columns)
                    block[:, self._places] = self._arithmetic(x).T
                if slots:
                    cells = _stack(slots, some, int) + self._offsets
                    if (refused := self._refused[cells]).any():
                        raise self._fault(refused, self._looked_up, start, columns, known=False)
                    starts = np.arange(start * width, some.stop * width, width)
                    flat.put(self._targets[cells] + starts, self._values[cells], mode="clip")
                if not np.isfinite(block).all():
                    self._allow_only_gaps(block, start, columns)
        return encoded

    def _floats(self, numbers: list[Any], some: slice, columns: Sequence[Any]) -> np.ndarray:
        try:
            x = _stack(numbers, some, float)
        except OverflowError:
            raise InputError("The table holds a whole number too large for a float.") from None
        # A step that clips would hide it.
        if (infinite := np.isinf(x)).any():
            raise self._fault(infinite, self._numeric, some.start, columns)
        return x

    def _allow_only_gaps(self, block: np.ndarray, start: int, columns: Sequence[Any]) -> None:
        if (bad := np.isinf(block) | (np.isnan(block) & ~self._gaps)).any():
            sources = [self._sources.get(place, 0) for place in range(len(self._blank))]
            raise self._fault(bad.T, sources, start, columns)

    def _fault(
        self,
        bad: np.ndarray,
        sources: list[int],
        start: int,
        columns: Sequence[Any],
        *,
        known: bool = True,
    ) -> InputError:
        """Of the first cell that `bad` marks. `sources` has the column of each of its lines."""
        row, line = np.argwhere(bad.T)[0].tolist()
        index, row = sources[line], start + row
        column, values = self._used[index], columns[index]
        cell = as_list(values.column if isinstance(values, Written) else values)[row]
        reader = self._categories.get(index)
        if is_missing(cell) or (reader and reader(values)[row] == reader.missing):
            problem = "has no value, and the model's preprocessing fills none in there"
        elif known:
            problem = f"holds {shown(cell)}, of which the preprocessing makes no finite number"
        else:
            names = ", ".join(map(shown, column.categories[:20]))
            more = f" and {extra:,} more" if (extra := len(column.categories) - 20) > 0 else ""
            problem = f"holds the unknown category {shown(cell)}. It knows {names}{more}"
        return wrong_cell(column.name, row, len(values), problem)


def _stack(columns: list[Any], rows: slice, dtype: type) -> np.ndarray:
    whole = rows.stop - rows.start == len(columns[0])
    return np.array(columns if whole else [column[rows] for column in columns], dtype)
