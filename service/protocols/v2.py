"""The Open Inference Protocol over HTTP, with Triton's binary and classification extensions."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from typing import Any

import numpy as np

from ...errors import InputError
from ...runtime.answers.ragged import is_ragged
from ...runtime.bundle.manifest import TensorSpec
from ..errors import require_known
from ..http.bodies import parse_object, to_json
from ..http.exchange import JSON_LENGTH, Exchange
from ..serving.catalog import Catalog
from ..serving.merging import Answer
from ..serving.served import Served
from .calls import ENSEMBLE_OPTIONS, PLAIN_OPTIONS, InferenceRequest, Reply, flag, make_call
from .tensors import (
    BYTES,
    DATATYPES,
    MAX_TENSORS,
    column_tensors,
    parameters_of,
    read_tensors,
    write_tensor,
)

PLATFORM = "onnx_onnxv1"
KEYS = ("id", "parameters", "inputs", "outputs", "model_name")
PARAMETERS = (
    *ENSEMBLE_OPTIONS,
    *PLAIN_OPTIONS,
    "binary_data_output",
    "timeout",
    "priority",
    "content_type",
)


@dataclass(frozen=True, slots=True)
class Wanted:
    """A requested output. `classes` asks for that many of its largest values, as text."""

    binary: bool
    classes: int | None = None


def server_metadata() -> dict[str, Any]:
    extensions = ["binary_tensor_data", "classification", "parameters"]
    return {"name": "dropserve", "version": version("dropserve"), "extensions": extensions}


def model_metadata(served: Served) -> dict[str, Any]:
    table = served.manifest.table
    return {
        "name": served.name,
        "versions": [served.version],
        "platform": PLATFORM,
        "inputs": column_tensors(table) if table else [*map(_metadata, served.manifest.inputs)],
        "outputs": [_metadata(spec) for spec in served.manifest.outputs],
    }


def model_config(served: Served) -> dict[str, Any]:
    """What Triton's tools read beside the metadata. Its shapes include the batch axis."""

    def tensors(side: str) -> list[dict[str, Any]]:
        return [
            {"name": t["name"], "data_type": _config_type(t["datatype"]), "dims": t["shape"]}
            for t in model_metadata(served)[f"{side}s"]
        ]

    sides = {side: tensors(side) for side in ("input", "output")}
    return {"name": served.name, "platform": PLATFORM, "max_batch_size": 0, **sides}


def _config_type(datatype: str) -> str:
    return "TYPE_STRING" if datatype == BYTES else f"TYPE_{datatype}"


def _metadata(spec: TensorSpec) -> dict[str, Any]:
    shape = [axis if isinstance(axis, int) else -1 for axis in spec.shape]
    return {"name": spec.name, "datatype": DATATYPES[np.dtype(spec.dtype)], "shape": shape}


def decode(
    catalog: Catalog, name: str, model_version: str | None, exchange: Exchange, body: bytes
) -> InferenceRequest:
    served = catalog.find(name, model_version)
    exchange.model = served.name
    split = exchange.json_length(body)
    request = parse_object(body[:split])
    require_known(request, KEYS, "key")
    if request.get("model_name") not in (None, name):
        raise InputError("model_name must be the model that the URL names.")
    given = parameters_of(request, PARAMETERS)
    sampled = given.get("samples") is not None
    if given and not sampled and (idle := [name for name in ENSEMBLE_OPTIONS if name in given]):
        raise InputError(f"The parameter {idle[0]} needs samples, which asks for uncertainty.")
    binary = flag(given, "binary_data_output")
    wanted = _wanted(request.get("outputs"), binary, served)
    call = make_call(
        served, None, given, partial(_encode, _id(request), wanted, binary), sampled=sampled
    )
    # A table's strings are short, and the size of the body bounds their number.
    strings = len(body) if served.manifest.table else 2 * exchange.limits.items
    tail = memoryview(body)[split:]
    call.inputs = read_tensors(
        request.get("inputs"), tail, served.inputs, strings, given.get("content_type")
    )
    # Images and texts come as one BYTES tensor, under any name.
    first = next(iter(call.inputs.values()))
    if isinstance(first, list) and len(call.inputs) == 1 and served.model.preprocessor:
        call.inputs = first
    if microseconds := _whole(given, "timeout", 0):
        exchange.seconds = min(exchange.seconds, min(microseconds, 1 << 64) / 1e6)
    # It has no effect, as with a Triton model that has no priority levels.
    _whole(given, "priority", 0)
    return call


def _whole(given: Mapping[str, Any], name: str, least: int) -> int | None:
    value = given.get(name)
    if value is not None and (type(value) is not int or value < least):
        raise InputError(f"{name} must be a whole number, {least} or more.")
    return value


def _id(request: Mapping[str, Any]) -> dict[str, str]:
    if (name := request.get("id")) is None:
        return {}
    if not isinstance(name, str) or name.encode(errors="replace").decode() != name:
        raise InputError("id must be a string.")
    return {"id": name}


def _wanted(entries: Any, binary: bool, served: Served) -> dict[str, Wanted]:
    if entries is None:
        return {}
    if not isinstance(entries, list) or len(entries) > MAX_TENSORS:
        raise InputError("outputs must be a list of objects, each with a name.")
    names = [output.name for output in served.manifest.outputs]
    wanted = {}
    for entry in entries:
        if not isinstance(entry, dict) or not isinstance(name := entry.get("name"), str):
            raise InputError("Each requested output must be an object with a name.")
        require_known(entry, ("name", "parameters"), "key of an output")
        if name.rpartition(".")[0] not in names:
            require_known([name], names, "output")
        given = parameters_of(entry, ("binary_data", "classification", "content_type"))
        if given.get("content_type") == "base64":
            raise InputError("No output is given in base64. Ask for binary_data instead.")
        classes = _whole(given, "classification", 1)
        wanted[name] = Wanted(flag(given, "binary_data", binary), classes)
    return wanted


def _encode(
    identity: dict[str, str],
    wanted: dict[str, Wanted],
    binary: bool,
    call: InferenceRequest,
    answer: Answer,
) -> Reply:
    arrays: dict[str, np.ndarray] = {}
    for name, value in call.results(answer).items():
        if isinstance(value, dict):
            arrays |= {f"{name}.{field}": array for field, array in value.items()}
        else:
            arrays[name] = value
    require_known(wanted, arrays, "output")
    chunks: list[bytes] = []
    outputs = []
    for name, how in (wanted or dict.fromkeys(arrays, Wanted(binary))).items():
        array, into = arrays[name], chunks if how.binary else None
        if how.classes:
            array = _classes(array, how.classes, _labels(call.served, name))
        if is_ragged(array):
            array, shapes = _end_to_end(array)
            outputs.append(write_tensor(name, array, into))
            name, array = f"{name}.shapes", shapes
        outputs.append(write_tensor(name, array, into))
    reply = {"model_name": call.served.name, "model_version": call.served.version, **identity}
    ensemble = {"parameters": call.ensemble()} if call.options else {}
    head = to_json({**reply, **ensemble, "outputs": outputs})
    if not chunks:
        return Reply(head)
    headers = [(JSON_LENGTH, b"%d" % len(head))]
    return Reply(b"".join([head, *chunks]), 200, b"application/octet-stream", headers)


def _end_to_end(ragged: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The protocol has no ragged tensor: give the rows one after another, and the shape of each."""
    rows = list(ragged.flat)
    shapes = np.array([row.shape for row in rows], np.int64)
    stackable = (shapes[:, 1:] == shapes[0, 1:]).all()
    return np.concatenate(rows, axis=0 if stackable else None), shapes.reshape(*ragged.shape, -1)


def _labels(served: Served, name: str) -> tuple[str, ...]:
    outputs = served.manifest.outputs
    return next((o.labels or () for o in outputs if name in (o.name, f"{o.name}.mean")), ())


def _classes(array: np.ndarray, count: int, labels: tuple[str, ...]) -> np.ndarray:
    """Triton's form: `value:index:label` for the largest values of each row."""
    if array.ndim != 2 or array.dtype.kind != "f":
        raise InputError("classification needs an output of floats, with shape [rows, classes].")
    names = [f":{label}" for label in labels] if len(labels) == array.shape[1] else None
    best = np.argsort(-array, axis=1, kind="stable")[:, :count]
    rows = zip(array, best, strict=True)
    texts = [[f"{row[i]:f}:{i}{names[i] if names else ''}" for i in top] for row, top in rows]
    return np.array(texts, object)
