"""Turn data frames, dicts of columns and records into a model's arrays, by the columns' names."""

from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

from ...errors import InputError
from ..bundle.manifest import BATCH, TensorSpec
from .arrays import as_array, convert


def column_labels(value: Any) -> list[str]:
    """Those of a data frame, or of one of its rows, if they are names and not mere positions."""
    one_row = getattr(value, "ndim", None) == 1 and hasattr(value, "to_dict")
    labels = value.index if one_row else _labels(value, ())
    return list(labels) if all(isinstance(label, str) for label in labels) else []


def as_table(value: Any) -> Any:
    """A data frame or a dict of columns; None for anything whose columns have no names."""
    if isinstance(value, list) and value and all(map(_is_record, value)):
        shared = [name for name, _ in value[0].items() if all(name in row for row in value)]
        return {name: [row[name] for row in value] for name in shared}
    if _is_record(value):
        return dict(value.items())
    return value if hasattr(value, "columns") else None


def has_names(table: Any) -> bool:
    """Of what `as_table` gives."""
    return isinstance(table, dict) or bool(column_labels(table))


def stack_sequences(value: Any, columns: Sequence[str], spec: TensorSpec) -> np.ndarray | None:
    """From a table of steps, or a list of those, one for each row. None for anything else."""
    tables = [as_table(value)]
    if tables[0] is None and isinstance(value, list):
        tables = [as_table(row) for row in value]
    if not (tables and all(map(has_names, tables))):
        return None
    step = spec.model_copy(update={"shape": (BATCH, len(columns))})
    rows = [stack_columns(table, columns, step) for table in tables]
    if len({len(row) for row in rows}) > 1:
        raise InputError("The sequences differ in length. Send them separately.")
    return np.stack(rows)


def stack_columns(table: Any, columns: Sequence[str], spec: TensorSpec) -> np.ndarray:
    names = list(_labels(table, table))
    labels = [str(name) for name in names]
    if missing := [column for column in columns if labels.count(column) != 1]:
        raise InputError(
            f"The table must have each of the model's columns once, but lacks or repeats: "
            f"{', '.join(missing)}. It has: {', '.join(labels[:50])}."
        )
    stack = []
    for index, column in enumerate(columns):
        one = spec.column(index, column)
        values = np.atleast_1d(as_array(table[names[labels.index(column)]], one))
        # A yes/no column is an ordinary feature.
        stack.append(convert(values.astype(np.uint8) if values.dtype == bool else values, one))
    if len({len(values) for values in stack}) > 1:
        raise InputError("The table's columns differ in length.")
    return from_columns(stack, spec)


def from_columns(columns: Sequence[np.ndarray], spec: TensorSpec) -> np.ndarray:
    """Each row's values in the input's shape, if they fill it. The rows stay the first axis."""
    array = np.stack(columns, axis=1)
    shape = [axis if isinstance(axis, int) else -1 for axis in spec.row_shape]
    fixed = abs(int(np.prod(shape)))
    fills = len(columns) % fixed == 0 if shape.count(-1) == 1 else spec.row_values == len(columns)
    return array.reshape(len(array), *shape) if fills else array


def split_columns(names: Sequence[str], specs: Sequence[TensorSpec]) -> dict[str, tuple[str, ...]]:
    """Deal names to the inputs in turn; empty unless there is one for each value of a row."""
    sizes, rest = [spec.row_values or 0 for spec in specs], iter(names)
    if not all(sizes) or sum(sizes) != len(names):
        return {}
    return {spec.name: tuple(islice(rest, size)) for spec, size in zip(specs, sizes, strict=True)}


def _labels(value: Any, default: Any) -> Any:
    return getattr(value, "column_names", getattr(value, "columns", default))


def _is_record(value: Any) -> bool:
    return isinstance(value, Mapping) or (
        getattr(value, "ndim", None) == 1 and bool(column_labels(value))
    )
