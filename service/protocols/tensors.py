"""Tensors of the Open Inference Protocol: as JSON, and in its binary extension."""

import binascii
import math
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...errors import InputError
from ...runtime.bundle.manifest import TableEncoding, TensorSpec
from ...runtime.inputs.arrays import as_array, convert
from ..errors import require_known

BYTES = "BYTES"
DTYPES = {"BOOL": np.dtype(bool)} | {
    f"{prefix}{8 * size}": np.dtype(f"<{kind}{size}")
    for prefix, kind in (("UINT", "u"), ("INT", "i"), ("FP", "f"))
    for size in ((2, 4, 8) if kind == "f" else (1, 2, 4, 8))
}
DATATYPES = {dtype: name for name, dtype in DTYPES.items()}
MAX_RANK = 32
# Room for a table sent as one tensor for each column.
MAX_TENSORS = 4096
_KEYS = ("name", "shape", "datatype", "parameters", "data")
# MLServer's clients say how each value was encoded. Those that we cannot decode are refused.
CONTENT_TYPES = ("np", "pd", "str", "base64")
_LENGTH = struct.Struct("<I")


def read_tensors(
    entries: Any,
    binary: memoryview,
    specs: Mapping[str, TensorSpec],
    most_strings: int,
    content_type: str | None = None,
) -> dict[str, Any]:
    """By name: an array, or for BYTES a list with a string or a list of them for each row."""
    if not isinstance(entries, list) or not 0 < len(entries) <= MAX_TENSORS:
        raise InputError("inputs must be a list of tensors, each with a name, shape and datatype.")
    tensors: dict[str, Any] = {}
    for entry in entries:
        name, shape, datatype = _describe(entry)
        if name in tensors:
            raise _wrong(name, "is given twice")
        if datatype == BYTES and not (
            len(shape) in (1, 2) and 0 < math.prod(shape) <= most_strings
        ):
            raise _wrong(name, f"must have one or two axes, and 1 to {most_strings:,} strings")
        given = parameters_of(entry, ("binary_data_size", "content_type"))
        size, kind = given.get("binary_data_size"), given.get("content_type") or content_type
        # They also number an array's name, and give an array of one axis a second.
        if kind and name == "input-0" and len(entries) == len(specs) == 1:
            (name,) = specs
        flat = kind and shape[1:] == [1] and (name not in specs or len(specs[name].shape) == 1)
        if (size is None) == (entry.get("data") is None):
            raise _wrong(name, "must have either data or the parameter binary_data_size")
        if size is None:
            tensors[name] = _from_json(entry["data"], name, shape, datatype, specs.get(name))
        elif type(size) is int and 0 <= size <= len(binary):
            tensors[name] = _from_binary(binary[:size], name, shape, datatype)
            binary = binary[size:]
        else:
            raise _wrong(name, f"has a binary_data_size outside the {len(binary):,} bytes left")
        if datatype != BYTES and flat:
            tensors[name] = tensors[name][:, 0]
        if datatype == BYTES and kind == "base64":
            tensors[name] = [_from_base64(row, name) for row in tensors[name]]
    if len(binary):
        raise InputError(f"{len(binary):,} bytes of the body belong to no input.")
    return tensors


def column_tensors(table: TableEncoding) -> list[dict[str, Any]]:
    """A tensor for each raw column."""
    datatypes = {"text": BYTES, "boolean": "BOOL", "number": "FP64"}
    return [{"name": c.name, "datatype": datatypes[c.kind], "shape": [-1]} for c in table.used]


def write_tensor(name: str, array: np.ndarray, binary: list[bytes] | None) -> dict[str, Any]:
    """The tensor's JSON. Given a list, its data is added there instead."""
    datatype = DATATYPES.get(array.dtype, BYTES)
    entry: dict[str, Any] = {"name": name, "datatype": datatype, "shape": array.shape}
    if binary is None:
        entry["data"] = array.ravel()
        return entry
    if datatype == BYTES:
        strings = [text.encode() for text in array.flat]
        binary.append(b"".join(_LENGTH.pack(len(string)) + string for string in strings))
    else:
        binary.append(array.tobytes())
    entry["parameters"] = {"binary_data_size": len(binary[-1])}
    return entry


def parameters_of(entry: Mapping[str, Any], known: tuple[str, ...]) -> dict[str, Any]:
    parameters = entry.get("parameters")
    if parameters is None:
        return {}
    if not isinstance(parameters, dict):
        raise InputError("parameters must be a JSON object.")
    require_known(parameters, known, "parameter")
    if parameters.get("content_type") not in (None, *CONTENT_TYPES):
        raise InputError(f"content_type must be one of {', '.join(CONTENT_TYPES)}.")
    return parameters


def _wrong(name: str, problem: str) -> InputError:
    return InputError(f"Input {name[:100]!r} {problem}.")


def _describe(entry: Any) -> tuple[str, list[int], str]:
    if not isinstance(entry, dict) or not isinstance(entry.get("name"), str):
        raise InputError("Each input must be an object with a name, shape and datatype.")
    require_known(entry, _KEYS, "key of an input")
    name, shape, datatype = entry["name"], entry.get("shape"), entry.get("datatype")
    if not isinstance(datatype, str) or not (datatype in DTYPES or datatype == BYTES):
        raise _wrong(name, f"must have one of the datatypes {', '.join(DTYPES)}, {BYTES}")
    if not (
        isinstance(shape, list)
        and len(shape) <= MAX_RANK
        and all(type(size) is int and 0 < size < 1 << 63 for size in shape)
    ):
        raise _wrong(name, "must have a shape, as a list of whole numbers above zero")
    return name, shape, datatype


def _from_json(
    data: Any, name: str, shape: list[int], datatype: str, spec: TensorSpec | None
) -> Any:
    if not isinstance(data, list | np.ndarray):
        raise _wrong(name, "must have a list as its data")
    if datatype == BYTES:
        if all(isinstance(row, list) and [len(row)] == shape[1:] for row in data):
            data = [string for row in data for string in row]
        # A null is a table's missing value, and is refused later wherever text is needed.
        if not all(isinstance(string, str | None) for string in data):
            raise _wrong(name, "is BYTES, so its data must be strings")
        return _rows(data, name, shape)
    dtype = DTYPES[datatype]
    if spec is None and dtype.kind != "f" and type(data) is list and None in data:
        # A column with a gap, which only a float can hold.
        dtype, data = DTYPES["FP64"], [int(one) if type(one) is bool else one for one in data]
    # Where the datatype is the model's own, validating the input does the conversion.
    own = spec if spec and dtype == spec.dtype else None
    declared = own or TensorSpec(name=name, dtype=dtype.name, shape=tuple(shape), finite=False)
    array = as_array(data, declared)
    if array.shape not in ((math.prod(shape),), tuple(shape)):
        raise _wrong(name, f"has shape {shape}, but data of shape {list(array.shape)}")
    array = array.reshape(shape)
    return array if own else convert(array, declared)


def _from_binary(data: memoryview, name: str, shape: list[int], datatype: str) -> Any:
    if datatype == BYTES:
        return _rows(_strings(data, name, math.prod(shape)), name, shape)
    dtype = DTYPES[datatype]
    if len(data) != (needed := math.prod(shape) * dtype.itemsize):
        raise _wrong(name, f"has {len(data):,} bytes, but {datatype}{shape} takes {needed:,}")
    array = np.frombuffer(data, dtype).reshape(shape)
    if dtype.kind == "b" and array.view(np.uint8).max() > 1:
        raise _wrong(name, "is BOOL, so each of its bytes must be 0 or 1")
    # The JSON before it has any length, and ONNX Runtime's kernels assume aligned elements.
    return array if array.flags.aligned else array.copy()


def _from_base64(row: Any, name: str) -> Any:
    if row is None:
        return None
    if isinstance(row, list):
        return [_from_base64(string, name) for string in row]
    try:
        return binascii.a2b_base64(row[:0].join(row.split()), strict_mode=True)
    except ValueError:
        raise _wrong(name, "is not in base64, as its content_type says") from None


def _strings(data: memoryview, name: str, count: int) -> list[bytes]:
    strings: list[bytes] = []
    while len(data) >= _LENGTH.size and len(strings) < count:
        end = _LENGTH.size + _LENGTH.unpack_from(data)[0]
        if end > len(data):
            break
        strings.append(bytes(data[_LENGTH.size : end]))
        data = data[end:]
    if len(data):
        raise _wrong(name, f"is not {count:,} strings, each after its length in four bytes")
    return strings


def _rows(strings: list[Any], name: str, shape: list[int]) -> list[Any]:
    if len(strings) != math.prod(shape):
        raise _wrong(name, f"has shape {shape}, but {len(strings):,} strings")
    width = math.prod(shape[1:])
    if width == 1:
        return strings
    return [strings[start : start + width] for start in range(0, len(strings), width)]
