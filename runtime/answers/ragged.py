"""Answers whose rows differ in shape, as a label for each token does.

Such an array has the dtype object and one entry for each row, which is that row's own array. An
estimate's `samples` keeps the sample axis first, and so has an entry for each sample and row.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..bundle.manifest import Output
from ..rows import Arrays
from .estimate import Estimate, row_axis

type OutputValue = np.ndarray | Estimate


def is_ragged(array: np.ndarray) -> bool:
    return array.dtype == object and array.size > 0 and isinstance(array.flat[0], np.ndarray)


def join_answers(
    answers: Sequence[Mapping[str, OutputValue]],
    places: Sequence[np.ndarray],
    outputs: Sequence[Output],
) -> dict[str, Any]:
    """One answer from those of groups of rows. `places` says which rows each group holds."""
    joined: dict[str, Any] = {}
    for output in (output for output in outputs if output.name in answers[0]):
        parts = [fields_of(answer[output.name]) for answer in answers]
        fields = join_fields(parts, places, output)
        sampled = isinstance(answers[0][output.name], Estimate)
        joined[output.name] = Estimate(**fields) if sampled else fields[""]
    return joined


def join_fields(parts: Sequence[Arrays], places: Sequence[np.ndarray], output: Output) -> Arrays:
    order = np.argsort(np.concatenate(places))
    return {name: _join([part[name] for part in parts], order, output, name) for name in parts[0]}


def fields_of(value: OutputValue) -> Arrays:
    """A plain answer is one field without a name."""
    return value.arrays() if isinstance(value, Estimate) else {"": value}


def ragged_rows(value: OutputValue, output: Output) -> list[OutputValue]:
    """Each row as an ordinary answer of one row. Empty where `value` is ordinary itself."""
    fields = fields_of(value)
    ragged = next(filter(is_ragged, fields.values()), None)
    if ragged is None:
        return []
    rows = [
        {name: _row(array, row, _axis(output, name)) for name, array in fields.items()}
        for row in range(ragged.shape[-1])
    ]
    return [Estimate(**row) if isinstance(value, Estimate) else row[""] for row in rows]


def _axis(output: Output, field: str) -> int:
    # Like an entropy, a set's size has no axis of classes.
    axis = row_axis(output, "entropy" if field == "prediction_set_size" else field)
    assert axis is not None
    return axis


def _row(array: np.ndarray, row: int, axis: int) -> np.ndarray:
    if not is_ragged(array):
        return array.take([row], axis)
    return np.expand_dims(array[row] if array.ndim == 1 else np.stack(list(array[:, row])), axis)


def _join(parts: list[np.ndarray], order: np.ndarray, output: Output, field: str) -> np.ndarray:
    axis = _axis(output, field)
    if field == "samples":
        # A group that met its tolerance early has drawn fewer.
        most = max(map(len, parts))
        gaps = [[(0, most - len(part))] + [(0, 0)] * (part.ndim - 1) for part in parts]
        parts = [np.pad(p, gap, constant_values=np.nan) for p, gap in zip(parts, gaps, strict=True)]
    if len({part.shape[:axis] + part.shape[axis + 1 :] for part in parts}) == 1:
        return np.concatenate(parts, axis).take(order, axis)
    rows = [row for part in parts for row in np.moveaxis(part, axis, 0)]
    if field == "samples":
        return np.stack([np.fromiter(rows[row], object) for row in order], axis=1)
    return np.fromiter(rows, object)[order]
