"""Turn a body into values, and values into a body: JSON, forms and compression."""

import json
import zlib
from typing import Any

import numpy as np
import orjson
from python_multipart.multipart import Field, File, FormParser, parse_options_header

from ...errors import InputError
from ..errors import Reason, Refusal, too_large
from ..settings import MIB, Limits
from .large_json import read_with_arrays

# orjson's own limit.
MAX_NESTING = 1024
# An empty list takes three bytes to send and seventy to hold.
MAX_CONTAINERS = 1 << 22
# From this size, a request's tensors are worth reading straight into arrays.
LARGE_JSON_BYTES = 16 << 10
# Besides the images or texts, a form has at most a field for each option.
SPARE_PARTS = 32


def body_too_large(limits: Limits) -> Refusal:
    return too_large("The body is too large", f"{limits.body_mib} MiB", "body-mib")


def decompress(body: bytes, encoding: bytes, limits: Limits) -> bytes:
    if encoding.lower() == b"identity":
        return body
    if encoding.lower() not in (b"gzip", b"deflate"):
        raise Refusal(Reason.WRONG_ENCODING, "Content-Encoding must be gzip or deflate.")
    limit = limits.body_mib * MIB
    stream = zlib.decompressobj(zlib.MAX_WBITS | 32)
    try:
        plain = stream.decompress(body, limit + 1)
    except zlib.error:
        raise InputError("The body is not compressed as its Content-Encoding says.") from None
    if len(plain) > limit:
        raise body_too_large(limits)
    if not stream.eof or stream.unused_data:
        raise InputError("The compressed body is cut short, or has bytes after its end.")
    return plain


def parse_object(text: bytes) -> dict[str, Any]:
    """In a large one, the tensors under `inputs` are arrays."""
    value = _parse(text)
    if not isinstance(value, dict):
        raise InputError('The body must be a JSON object, as in {"inputs": ...}.')
    return value


def _parse(text: bytes) -> Any:
    if len(text) > MAX_CONTAINERS and text.count(b"[") + text.count(b"{") > MAX_CONTAINERS:
        limit = f"{MAX_CONTAINERS:,} lists and objects"
        raise Refusal(
            Reason.TOO_LARGE, f"The JSON has more than the limit of {limit}. Send binary tensors."
        )
    if len(text) >= LARGE_JSON_BYTES and (request := read_with_arrays(text)):
        return request
    try:
        # Not simdjson, which overruns its memory on a very long list.
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        pass
    # Python's clients write NaN for a missing value, which no fast parser takes.
    try:
        return json.loads(text)
    except RecursionError:
        raise InputError(f"The JSON is nested too deeply: the limit is {MAX_NESTING}.") from None
    except UnicodeDecodeError:
        raise InputError(
            "The body is not valid JSON. If it is an image, set Content-Type, as in image/png."
        ) from None
    except ValueError as error:
        raise InputError(f"The body is not valid JSON: {error}.") from None


def parse_form(body: bytes, content_type: bytes, limits: Limits) -> list[tuple[str, str | bytes]]:
    """The parts of a multipart form, in order: files as bytes, and other fields as text."""
    parts: list[tuple[str, str | bytes]] = []
    ended: list[bool] = []

    def add(name: bytes | None, value: str | bytes) -> None:
        if len(parts) >= limits.items + SPARE_PARTS:
            raise too_large("The form has too many parts", limits.items, "items")
        parts.append(((name or b"").decode(), value))

    def on_field(field: Field) -> None:
        add(field.field_name, (field.value or b"").decode())

    def on_file(file: File) -> None:
        file.file_object.seek(0)
        add(file.field_name, file.file_object.read())

    # The body is in memory already, and is within its limit: nothing goes to disk.
    config = dict.fromkeys(("MAX_MEMORY_FILE_SIZE", "MAX_FIELD_SIZE", "MAX_FIELDS"), len(body))
    try:
        boundary = parse_options_header(content_type)[1].get(b"boundary")
        kind = "multipart/form-data"
        parser = FormParser(
            kind, on_field, on_file, lambda: ended.append(True), boundary, config=config
        )
        parser.write(body)
        parser.finalize()
    except ValueError:
        ended.clear()
    if not ended:
        raise InputError("The multipart form is damaged or cut short, or its text is not UTF-8.")
    return parts


def to_json(value: Any) -> bytes:
    """NaN and infinity become null, since JSON has no word for them."""
    return orjson.dumps(value, default=_serialisable, option=orjson.OPT_SERIALIZE_NUMPY)


def _serialisable(array: np.ndarray) -> Any:
    numeric = array.dtype.kind in "biuf" and not array.flags.c_contiguous
    return np.ascontiguousarray(array) if numeric else array.tolist()
