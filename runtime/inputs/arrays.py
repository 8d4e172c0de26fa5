"""Turn one value into exactly the array that an input takes, or say what is wrong with it."""

import struct
from functools import reduce
from numbers import Real
from operator import iadd
from typing import Any

import numpy as np

from ...errors import InputError
from ..bundle.manifest import TensorSpec

# NumPy's own limit.
MAX_AXES = 64


def wrong_input(spec: TensorSpec, problem: str) -> InputError:
    return InputError(f"Input {spec.name!r} {problem}; expected {spec}.")


def as_array(value: Any, spec: TensorSpec) -> np.ndarray:
    if hasattr(value, "detach"):
        value = value.detach().cpu()
    if type(value) is list:
        values, kinds, shape = _flatten(value)
        if kinds == {float} and shape and "int" not in spec.dtype:
            # The usual JSON tensor. Packing it takes a third of the time that NumPy does.
            return np.frombuffer(struct.pack(f"{len(values)}d", *values)).reshape(shape)
        _check_mixture(values, kinds, spec)
    try:
        array = np.asarray(value)
        return _with_gaps(array) if array.dtype == object and not spec.finite else array
    except ValueError, TypeError, OverflowError:
        raise wrong_input(spec, "is not a rectangular array of numbers") from None


def _with_gaps(array: np.ndarray) -> np.ndarray:
    """JSON has no NaN, so null is how a missing value arrives."""
    kinds = set(map(type, array.flat)) - {type(None)}
    return array.astype(np.float64) if all(issubclass(k, Real | np.bool_) for k in kinds) else array


def _flatten(values: list[Any]) -> tuple[list[Any], set[type], list[int] | None]:
    """The innermost values of nested lists, their types, and the shape unless it is ragged."""
    shape, ragged = [len(values)], False
    while (kinds := set(map(type, values))) == {list} and len(shape) < MAX_AXES:
        shape.append(len(values[0]))
        ragged = ragged or len(set(map(len, values))) > 1
        values = values[0] if len(values) == 1 else reduce(iadd, values, [])
    return values, kinds, None if ragged else shape


def _check_mixture(values: list[Any], kinds: set[type], spec: TensorSpec) -> None:
    """NumPy gives a mixed list one type, whatever that does to its values or its size."""
    if str in kinds or bytes in kinds:
        raise wrong_input(spec, "holds text")
    if bool in kinds and kinds & {int, float}:
        raise wrong_input(spec, "holds booleans among its numbers")
    rounded = "int" in spec.dtype and float in kinds and kinds <= {int, float}
    if rounded and 2**53 <= max(map(abs, values)) < float("inf"):
        raise wrong_input(spec, "holds floats and numbers too large for a float to keep exact")


def convert(value: Any, spec: TensorSpec) -> np.ndarray:
    array = as_array(value, spec)
    dtype = np.dtype(spec.dtype)
    if array.dtype.kind not in ("iuf" if dtype.kind == "f" else "biuf"):
        held = {"b": "booleans", "U": "text", "S": "bytes", "c": "complex numbers"}
        raise wrong_input(spec, f"holds {held.get(array.dtype.kind, 'nulls or other non-numbers')}")
    if array.ndim != len(spec.shape) or any(
        size != wanted if isinstance(wanted, int) else size == 0
        for size, wanted in zip(array.shape, spec.shape, strict=True)
    ):
        axes = f", so {array.ndim} axes for {len(spec.shape)}" * (array.ndim != len(spec.shape))
        raise wrong_input(spec, f"has shape {list(array.shape)}{axes}")
    if spec.finite and array.dtype.kind == "f" and not np.isfinite(array).all():
        raise wrong_input(spec, "holds NaN or infinity")
    if array.dtype != dtype:
        with np.errstate(all="ignore"):
            cast = array.astype(dtype)
        lost = np.isinf(cast) != np.isinf(array) if dtype.kind == "f" else cast != array
        if lost.any():
            raise wrong_input(spec, f"holds {array[lost].flat[0]}, which {dtype} cannot represent")
        array = cast
    # ONNX wraps a negative index around, where torch refuses it.
    if spec.vocabulary and not -1 < array.min() <= array.max() < spec.vocabulary:
        raise wrong_input(spec, f"holds an index outside 0 to {spec.vocabulary - 1}")
    if spec.ranges:
        _check_ranges(array, spec)
    return np.asarray(array, order="C")


def _check_ranges(array: np.ndarray, spec: TensorSpec) -> None:
    table = array.reshape(-1, len(spec.ranges))
    found = zip(spec.ranges, table.min(axis=0).tolist(), table.max(axis=0).tolist(), strict=True)
    for column, (allowed, least, most) in enumerate(found):
        # A float is cut toward zero to make an index.
        if allowed and not allowed[0] <= np.trunc(least) <= np.trunc(most) <= allowed[1]:
            where = f" in column {column}" if len(spec.ranges) > 1 else ""
            problem = f"holds an index outside {allowed[0]} to {allowed[1]}{where}"
            raise wrong_input(spec, f"{problem}: {least if np.trunc(least) < allowed[0] else most}")
