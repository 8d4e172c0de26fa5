"""Take an ONNX file's large weights out of its graph, or put them in, without copying them.

Protobuf copies every weight to parse a model, and again to write it. So we step through the file's
fields, and treat each large weight as external data that happens to lie in the file itself.
"""

from collections.abc import Iterable, Sequence

import onnx
from google.protobuf.message import DecodeError, Message

# What a weight that was taken out gives as its location.
SAME_FILE = "this-file"
# Shape inference reads small tensors, and cannot read external ones.
LARGE_BYTES = 1 << 14

_GRAPH = onnx.ModelProto.GRAPH_FIELD_NUMBER
_INITIALIZER = onnx.GraphProto.INITIALIZER_FIELD_NUMBER
_RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER
# Protobuf's wire types, and the bytes of those that have a fixed size.
_NUMBER, _SIZED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}

type Part = bytes | memoryview


def without_weights(content: bytes) -> onnx.ModelProto:
    """The model, whose large weights give their place in `content`. Raises DecodeError."""
    return onnx.ModelProto.FromString(
        _cut(content, 0, len(content), (_GRAPH, _INITIALIZER, _RAW_DATA))
    )


def with_weights(
    model: onnx.ModelProto, weights: Iterable[tuple[onnx.TensorProto, memoryview]]
) -> bytes:
    """The file of `model` with more initializers: each a tensor that lacks its data, and that."""
    added: list[Part] = []
    for tensor, data in weights:
        added += _field(_INITIALIZER, _among(tensor, _RAW_DATA, _field(_RAW_DATA, [data])))
    kept = onnx.GraphProto(initializer=model.graph.initializer).SerializeToString()
    graph = _among(model.graph, _INITIALIZER, [kept, *added])
    return b"".join(_among(model, _GRAPH, _field(_GRAPH, graph)))


def _among(message: Message, number: int, parts: list[Part]) -> list[Part]:
    """The message with `parts` for one of its fields, in the order that protobuf writes."""
    before, after = (
        type(message)(**{f.name: value for f, value in message.ListFields() if side(f.number)})
        for side in (number.__gt__, number.__lt__)
    )
    return [before.SerializeToString(), *parts, after.SerializeToString()]


def _cut(content: bytes, start: int, stop: int, path: Sequence[int]) -> bytes:
    """A message, in which each large field at the end of `path` has become its place."""
    parts: list[Part] = []
    place, first, copied = b"", start, start
    while start < stop:
        tag, body, end = _read_field(content, start, stop)
        if tag == path[0] << 3 | _SIZED and end - body >= LARGE_BYTES:
            parts.append(content[copied:start])
            copied = end
            if path[1:]:
                parts += _field(path[0], [_cut(content, body, end, path[1:])])
            else:
                place = _place(body, end - body)
        start = end
    rest = b"".join([*parts, content[copied:stop]])
    if place and _has_other_data(rest):
        return content[first:stop]
    # Last, so that it overrules a tensor which says that its data is not external.
    return rest + place


def _has_other_data(rest: bytes) -> bool:
    """Which of a tensor's two contents counts is for protobuf and the runtime to say."""
    tensor = onnx.TensorProto.FromString(rest)
    return bool(tensor.HasField("raw_data") or tensor.external_data or tensor.data_location)


def _read_field(content: bytes, start: int, stop: int) -> tuple[int, int, int]:
    """A field's tag, and where its value begins and ends."""
    tag, body = _read_number(content, start)
    if tag & 7 == _SIZED:
        size, body = _read_number(content, body)
    elif tag & 7 == _NUMBER:
        size = _read_number(content, body)[1] - body
    else:
        size = _FIXED_SIZES.get(tag & 7, stop)
    # No field has the number 0, so a file that ends in zeros is not stepped through.
    if tag < 8 or body + size > stop:
        raise DecodeError("A field has no number, or passes the end of its message.")
    return tag, body, body + size


def _place(offset: int, length: int) -> bytes:
    tensor = onnx.TensorProto(data_location=onnx.TensorProto.EXTERNAL)
    for key, value in ("location", SAME_FILE), ("offset", offset), ("length", length):
        tensor.external_data.add(key=key, value=str(value))
    return tensor.SerializeToString()


def _field(number: int, parts: list[Part]) -> list[Part]:
    return [_write_number(number << 3 | _SIZED), _write_number(sum(map(len, parts))), *parts]


def _read_number(content: bytes, start: int) -> tuple[int, int]:
    """A varint, and where it ends."""
    value = 0
    for index, byte in enumerate(content[start : start + 10]):
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, start + index + 1
    raise DecodeError("A number has no end.")


def _write_number(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _write_number(value >> 7)
