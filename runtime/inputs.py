"""Turn what a caller sends into exactly the arrays that a graph takes, or say what is wrong."""

import struct
from collections.abc import Mapping, Sequence
from functools import reduce
from operator import iadd
from typing import Any

import numpy as np

from ..errors import InputError
from .manifest import Manifest, Tensor

# NumPy's own limit.
MAX_AXES = 64


def prepare(inputs: Any, manifest: Manifest) -> dict[str, np.ndarray]:
    specs = manifest.inputs
    if manifest.columns and _is_table(inputs, specs[0].name):
        inputs = _from_table(inputs, manifest.columns, specs[0])
    given = _by_name(inputs, specs)
    arrays = {spec.name: convert(given[spec.name], spec) for spec in specs}
    _check_axes(arrays, manifest)
    return arrays


def _is_table(inputs: Any, input_name: str) -> bool:
    if isinstance(inputs, Mapping):
        return list(inputs) != [input_name]
    if isinstance(inputs, list):
        return bool(inputs) and all(isinstance(row, Mapping) for row in inputs)
    return hasattr(inputs, "columns")


def _from_table(table: Any, columns: Sequence[str], spec: Tensor) -> np.ndarray:
    """Stack a data frame, a dict of columns or a list of records in the model's column order."""
    if isinstance(table, list):
        shared = [name for name in table[0] if all(name in row for row in table)]
        table = {name: [row[name] for row in table] for name in shared}
    names = list(getattr(table, "column_names", getattr(table, "columns", table)))
    labels = [str(name) for name in names]
    if missing := [column for column in columns if labels.count(column) != 1]:
        raise InputError(
            f"The table must have each of the model's columns once, but lacks or repeats: "
            f"{', '.join(missing)}. It has: {', '.join(labels[:50])}."
        )
    stack = []
    for index, column in enumerate(columns):
        ranges = spec.ranges[index : index + 1] or spec.ranges
        one = spec.model_copy(update={"name": column, "shape": spec.shape[:1], "ranges": ranges})
        values = np.atleast_1d(as_array(table[names[labels.index(column)]], one))
        # A yes/no column is an ordinary feature.
        stack.append(convert(values.astype(np.uint8) if values.dtype == bool else values, one))
    if len({len(values) for values in stack}) > 1:
        raise InputError("The table's columns differ in length.")
    return np.stack(stack, axis=1)


def _by_name(inputs: Any, specs: Sequence[Tensor]) -> Mapping[str, Any]:
    names = [spec.name for spec in specs]
    if isinstance(inputs, Mapping):
        if inputs.keys() == set(names):
            return inputs
        faults = [f"unknown input {name!r}" for name in list(inputs)[:20] if name not in names]
        faults += [f"missing input {name!r}" for name in names if name not in inputs]
        problem = ", ".join(faults)
    else:
        values = inputs if isinstance(inputs, tuple) else (inputs,)
        if len(values) == len(names):
            return dict(zip(names, values, strict=True))
        problem = f"{len(values)} given where {len(names)} are needed"
    raise InputError(f"Wrong inputs: {problem}. The model takes {', '.join(map(str, specs))}.")


def _wrong(spec: Tensor, problem: str) -> InputError:
    return InputError(f"Input {spec.name!r} {problem}; expected {spec}.")


def as_array(value: Any, spec: Tensor) -> np.ndarray:
    if hasattr(value, "detach"):
        value = value.detach().cpu()
    if type(value) is list:
        values, kinds, shape = _flatten(value)
        if kinds == {float} and shape and "int" not in spec.dtype:
            # The usual JSON tensor. Packing it takes a third of the time that NumPy does.
            return np.frombuffer(struct.pack(f"{len(values)}d", *values)).reshape(shape)
        _check_mixture(values, kinds, spec)
    try:
        return np.asarray(value)
    except (ValueError, TypeError):
        raise _wrong(spec, "is not a rectangular array of numbers") from None


def _flatten(values: list[Any]) -> tuple[list[Any], set[type], list[int] | None]:
    """The innermost values of nested lists, their types, and the shape unless it is ragged."""
    shape, ragged = [len(values)], False
    while (kinds := set(map(type, values))) == {list} and len(shape) < MAX_AXES:
        shape.append(len(values[0]))
        ragged = ragged or len(set(map(len, values))) > 1
        values = values[0] if len(values) == 1 else reduce(iadd, values, [])
    return values, kinds, None if ragged else shape


def _check_mixture(values: list[Any], kinds: set[type], spec: Tensor) -> None:
    """NumPy gives a mixed list one type, whatever that does to its values or its size."""
    if str in kinds or bytes in kinds:
        raise _wrong(spec, "holds text")
    if bool in kinds and kinds & {int, float}:
        raise _wrong(spec, "holds booleans among its numbers")
    rounded = "int" in spec.dtype and float in kinds and kinds <= {int, float}
    if rounded and 2**53 <= max(map(abs, values)) < float("inf"):
        raise _wrong(spec, "holds floats and numbers too large for a float to keep exact")


def convert(value: Any, spec: Tensor) -> np.ndarray:
    array = as_array(value, spec)
    dtype = np.dtype(spec.dtype)
    if array.dtype.kind not in ("iuf" if dtype.kind == "f" else "biuf"):
        held = {"b": "booleans", "U": "text", "S": "bytes", "c": "complex numbers"}
        raise _wrong(spec, f"holds {held.get(array.dtype.kind, 'nulls or other non-numbers')}")
    if array.ndim != len(spec.shape) or any(
        size != wanted if isinstance(wanted, int) else size == 0
        for size, wanted in zip(array.shape, spec.shape, strict=True)
    ):
        raise _wrong(spec, f"has shape {list(array.shape)}")
    if spec.finite and array.dtype.kind == "f" and not np.isfinite(array).all():
        raise _wrong(spec, "holds NaN or infinity")
    if array.dtype != dtype:
        with np.errstate(all="ignore"):
            cast = array.astype(dtype)
        lost = np.isinf(cast) != np.isinf(array) if dtype.kind == "f" else cast != array
        if lost.any():
            raise _wrong(spec, f"holds {array[lost].flat[0]}, which {dtype} cannot represent")
        array = cast
    # ONNX wraps a negative index around, where torch refuses it.
    if spec.vocabulary and not 0 <= array.min() <= array.max() < spec.vocabulary:
        raise _wrong(spec, f"holds an index outside 0 to {spec.vocabulary - 1}")
    if spec.ranges:
        _check_ranges(array, spec)
    return np.asarray(array, order="C")


def _check_ranges(array: np.ndarray, spec: Tensor) -> None:
    table = array.reshape(-1, len(spec.ranges))
    found = zip(spec.ranges, table.min(axis=0).tolist(), table.max(axis=0).tolist(), strict=True)
    for column, (allowed, least, most) in enumerate(found):
        if allowed and not allowed[0] <= least <= most < allowed[1] + 1:
            where = f" in column {column}" if len(spec.ranges) > 1 else ""
            raise _wrong(spec, f"holds an index outside {allowed[0]} to {allowed[1]}{where}")


def _check_axes(arrays: Mapping[str, np.ndarray], manifest: Manifest) -> None:
    seen: dict[str, tuple[int, str]] = {}
    for spec in manifest.inputs:
        for axis, size in zip(spec.shape, arrays[spec.name].shape, strict=True):
            if isinstance(axis, int):
                continue
            if size > manifest.limits.get(axis, size):
                raise _wrong(spec, f"has {axis} = {size}, above the limit {manifest.limits[axis]}")
            agreed, other = seen.setdefault(axis, (size, spec.name))
            if size != agreed:
                raise _wrong(spec, f"has {axis} = {size}, but {other!r} has {axis} = {agreed}")
