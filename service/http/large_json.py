"""Read the tensors of a large JSON request straight into arrays, with no float object for each."""

from itertools import accumulate, chain
from operator import mul
from typing import Any

import numpy as np
import orjson
from simdjson import Array, Object, Parser

# A longer list of objects is a table's records, and holds no tensor.
_MAX_ENTRIES = 16
_MAX_AXES = 32
# simdjson finds a key by walking its object, so reading every key takes quadratic time.
_MAX_KEYS = 256
# simdjson stops counting a list's items here, and its binding then writes past the list's end.
_MAX_ITEMS = 0xFFFFFF


def read_with_arrays(text: bytes) -> dict[str, Any] | None:
    """The request, with a float64 array for each tensor among its inputs.

    None wherever that could differ from reading it the usual way, which then also names any fault.
    """
    if len(text) >= 2 * _MAX_ITEMS and text.count(b",") >= _MAX_ITEMS:
        return None
    arrays: list[np.ndarray] = []
    try:
        request = _read(Parser().parse(text), (), arrays)
        rest = orjson.dumps(request, default=lambda array: None)
    except ValueError, TypeError, KeyError, RuntimeError:
        return None
    # simdjson would flatten a list that stands among a row's numbers, so every list is counted.
    lists = rest.count(b"[") + sum(sum(accumulate((1, *a.shape[:-1]), mul)) for a in arrays)
    # A bracket that a string spells as an escape would be counted on one side alone.
    if b"\\" in text and (b"\\u005b" in text or b"\\u005B" in text):
        return None
    return request if isinstance(request, dict) and arrays and lists == text.count(b"[") else None


def _read(value: Any, path: tuple[str, ...], arrays: list[np.ndarray]) -> Any:
    """The value at `path` of the request. Its tensors are added to `arrays`."""
    if isinstance(value, Object) and len(path) < 2:
        if len(value) > _MAX_KEYS:
            raise ValueError("It has too many keys.")
        fields = {key: _read(value[key], (*path, key), arrays) for key in value}
        if len(fields) < len(value):
            raise ValueError("A key is repeated.")
        return fields
    if not isinstance(value, Array):
        return value.as_dict() if isinstance(value, Object) else value
    if path[:1] != ("inputs",) or path[-1] == "shape" or not len(value):
        return value.as_list()
    if isinstance(value[0], Object) and len(value) <= _MAX_ENTRIES:
        return [_read(entry, path, arrays) for entry in value]
    arrays.append(_tensor(value))
    return arrays[-1]


def _tensor(value: Array) -> np.ndarray:
    numbers = np.frombuffer(value.as_buffer(of_type="d"))
    shape: list[int] = []
    level: list[Any] = [value]
    while set(map(type, level)) == {Array} and len(set(map(len, level))) == 1:
        shape.append(len(level[0]))
        if not isinstance(next(iter(level[0]), 0), Array):
            break
        level = list(chain.from_iterable(level))
    # Beyond 2**53, a whole number would be rounded.
    if len(shape) > _MAX_AXES or not -(2**53) < numbers.min() <= numbers.max() < 2**53:
        raise ValueError("It is no tensor that a float holds exactly.")
    return numbers.reshape(shape)
