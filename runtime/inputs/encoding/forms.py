"""Find a table's raw columns in whatever holds them: a frame, records, a dict or an array."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ....errors import InputError
from ...bundle.manifest import TableEncoding
from ..tables import as_table, column_labels, has_names
from .cells import Written

_SCALARS = {str, float, int, bool, type(None)}


class Forms:
    """`inputs` are the names of the network's own inputs."""

    def __init__(self, encoding: TableEncoding, inputs: Sequence[str]) -> None:
        self._all = [column.name for column in encoding.columns]
        self._names = [column.name for column in encoding.used]
        self._inputs, self._width = set(inputs), len(encoding.blank)

    def columns(self, given: Any) -> list[Any] | None:
        """Those that are used, in order and of one length. None for what is encoded already."""
        if type(given) is list and given and set(map(type, given)) == {dict}:
            return self._of_records(given)
        if isinstance(given, Mapping) and given.keys() == self._inputs != set(self._names):
            if len(given) > 1:
                return None
            (inner,) = given.values()
            return self._named(inner) if isinstance(inner, Mapping) else self.columns(inner)
        if isinstance(given, tuple) and len(given) == len(self._inputs):
            return self.columns(given[0]) if len(given) == 1 else None
        table = as_table(given)
        return self._named(table) if has_names(table) else self._of_array(given)

    def _of_records(self, records: list[dict[str, Any]]) -> list[Any]:
        try:
            return [[record[name] for record in records] for name in self._names]
        except KeyError as error:
            row = next(row for row, record in enumerate(records) if error.args[0] not in record)
            which = f"Record {row + 1} of {len(records)}" if len(records) > 1 else "The record"
            raise self._lacking(which, list(records[row])) from None

    def _named(self, table: Any) -> list[Any]:
        labels = Counter(table.keys() if isinstance(table, Mapping) else column_labels(table))
        if any(labels[name] != 1 for name in self._names):
            raise self._lacking("The table", list(labels.elements()))
        columns = [_column(table[name], name) for name in self._names]
        if len(lengths := set(map(len, columns))) > 1:
            raise InputError("The table's columns differ in length.")
        if 0 in lengths:
            raise InputError("The table has no rows.")
        return columns

    def _of_array(self, given: Any) -> list[Any] | None:
        """As for the transformer itself, an array has every column that it was fitted on."""
        if hasattr(given, "detach"):
            given = given.detach().cpu()
        if isinstance(given, list | tuple):
            widths = {len(r) if isinstance(r, list | tuple | np.ndarray) else 0 for r in given}
            width = widths.pop() if len(widths) == 1 else 0
        else:
            given = np.asarray(given)
            width = given.shape[1] if given.ndim == 2 and len(given) else 0
        if width == len(self._all):
            used = set(self._names)
            places = [k for k, name in enumerate(self._all) if name in used]
            if isinstance(given, np.ndarray):
                return [given[:, k] for k in places]
            return [[row[k] for row in given] for k in places]
        # With a value for each column in use, a raw row could not be told from an encoded one.
        if width == self._width != len(self._names) and len(self._inputs) == 1:
            return None
        raise InputError(
            f"This model takes records or a table with the columns {listed(self._names)}. Without "
            f"names, each row must hold these {len(self._all)} values: {listed(self._all)}."
        )

    def _lacking(self, which: str, has: list[Any]) -> InputError:
        counts = Counter(has)
        lacks = [name for name in self._names if counts[name] != 1]
        fault = "lacks or repeats" if any(counts[name] for name in lacks) else "lacks"
        return InputError(
            f"{which} {fault} the model's columns: {listed(lacks)}. It has: {listed(has)}. "
            "A missing value is sent as null (None in Python)."
        )


def _column(values: Any, name: str) -> Any:
    if type(values) in _SCALARS:
        return [values]
    if type(values) is list or isinstance(values, Written):
        return values
    if isinstance(values, str | bytes | Mapping) or not hasattr(values, "__len__"):
        return [values]
    shape = getattr(values, "shape", (None,))
    if len(shape) == 1:
        return values if hasattr(values, "__array__") else list(values)
    if shape[1:] not in ((), (1,)):
        raise InputError(f"The column {name!r} has shape {list(shape)}, not one value a row.")
    return np.asarray(values).reshape(-1)


def listed(names: Sequence[Any]) -> str:
    more = f" and {len(names) - 50:,} more" if len(names) > 50 else ""
    return ", ".join(str(name)[:60] for name in names[:50]) + more
