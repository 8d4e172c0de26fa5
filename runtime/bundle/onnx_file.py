"""Parse an ONNX model without its large weights, or say what the file is instead."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from ...errors import BundleError
from .wire_format import SAME_FILE, without_weights

_EXPORT = "`dropserve export` makes ONNX from a model and its `--weights`."
_CONVERT = "Convert it to ONNX first."

# By their first bytes. The first match holds.
_OTHER_FILES = {
    rb"\Z": "is empty. Copy or export it again.",
    rb"PK\x03\x04.*data\.pkl": f"is a PyTorch checkpoint, not an ONNX model. {_EXPORT}",
    rb"PK\x03\x04": "is a zip archive, not an ONNX model. If it holds one, unpack it first.",
    rb"\x1f\x8b": "is a gzip archive, not an ONNX model. If it holds one, unpack it first.",
    rb".{4}\0{4}\{": f"is a safetensors checkpoint, not an ONNX model. {_EXPORT}",
    rb"\x80[\x02-\x05]": f"is a pickle, such as a PyTorch checkpoint, not an ONNX model. {_EXPORT}",
    rb"\x89HDF": f"is an HDF5 file, such as a Keras checkpoint, not an ONNX model. {_CONVERT}",
    rb"GGUF": f"is a GGUF model, not an ONNX model. {_CONVERT}",
    rb".\0\0\0TFL3": f"is a TensorFlow Lite model, not an ONNX model. {_CONVERT}",
    rb".\0\0\0ORTM": "is in ONNX Runtime's own format. Give the .onnx file that it was made from.",
    rb"\x93NUMPY": "is a NumPy array, not an ONNX model.",
    rb"(\x08[\x80-\xff]*[\0-\x7f])*\x10[\x01-\x1f][BJ]": "is a tensor, not an ONNX model.",
    rb"version https://git-lfs": "is a Git LFS pointer, not the model. Run `git lfs pull`.",
    rb"\s*<(?i:!doctype|html)": "is a web page, not an ONNX model. Download the raw file.",
    rb'\s*\{\s*"': "is JSON, not an ONNX model. Give a .onnx file or a bundle's folder.",
}
_HEAD = 512


@dataclass(frozen=True)
class Graph:
    """A model, and by location the bytes in which its large weights lie."""

    model: onnx.ModelProto
    weights: Mapping[str, bytes] = field(default_factory=dict)


def weights_name(graph: str) -> str:
    """The file beside a graph that holds its weights, once they pass protobuf's 2 GB."""
    return f"{graph}.data"


def read_graph(files: Mapping[str, bytes], name: str) -> Graph:
    beside = {other: data for other, data in files.items() if other == weights_name(name)}
    return Graph(parse_model(files[name], name), {SAME_FILE: files[name], **beside})


def read_model(path: Path) -> onnx.ModelProto:
    try:
        with path.open("rb") as file:
            # Before the rest is read: a checkpoint given by mistake can be many gigabytes.
            head = file.read(_HEAD)
            _refuse_other_files(head, str(path))
            if path.stat().st_size > onnx.checker.MAXIMUM_PROTOBUF:
                raise BundleError(
                    f"{path} is over 2 GB, which no ONNX graph can be. If it holds a model's "
                    "external weights, give the .onnx file beside it."
                )
            return parse_model(head + file.read(), str(path))
    except OSError as error:
        raise BundleError(f"{path} cannot be read: {error.strerror}.") from None


def parse_model(content: bytes, name: str) -> onnx.ModelProto:
    _refuse_other_files(content[:_HEAD], name)
    try:
        model = without_weights(content)
    except DecodeError:
        model = onnx.ModelProto()
    if is_whole(model):
        return model
    starts_with_ir_version = content.startswith(b"\x08")
    if starts_with_ir_version:
        raise BundleError(f"{name} is a truncated or damaged ONNX file. Copy or export it again.")
    raise BundleError(f"{name} is not an ONNX model. Give a .onnx file or a bundle's folder.")


def is_whole(model: onnx.ModelProto) -> bool:
    """A file cut between two fields still parses, and so do many other protobuf messages."""
    has_opsets = model.opset_import or model.ir_version in (1, 2)
    return bool((model.graph.node or model.graph.output) and has_opsets)


def _refuse_other_files(head: bytes, name: str) -> None:
    for signature, verdict in _OTHER_FILES.items():
        if re.match(signature, head, re.DOTALL):
            raise BundleError(f"{name} {verdict}")
