"""Turn the SOURCE of `dropserve export` into a model and all that is known about it."""

import warnings
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from ...errors import ExportError
from . import python_code
from .interface import with_interface
from .request import Request, Source, parse_arguments, parse_limits
from .vision import other_notes, with_input_of

__all__ = ["Request", "Source", "load_source", "parse_arguments", "parse_limits"]

# Each is imported only when named: they take seconds, and transformers is optional.
_HUBS = {"timm": "timm_models", "torchvision": "torchvision_models", "hf": "hugging_face"}


def load_source(request: Request) -> Source:
    with warnings.catch_warnings(action="ignore"):
        source = _load(request)
    for axis, most in request.limits.items():
        if most > source.limits.get(axis, most):
            raise ExportError(
                f"--limit {axis}={most} is above the {source.limits[axis]} that the model can take."
            )
    return replace(source, limits={**source.limits, **request.limits})


def _load(request: Request) -> Source:
    scheme, colon, name = request.source.partition(":")
    if request.weights_key is not None and request.weights is None:
        raise ExportError("--weights-key chooses among the weights of --weights FILE. Pass both.")
    if (scheme == "hf" or request.tokenizer) and find_spec("transformers") is None:
        raise ExportError(
            'hf: and --tokenizer need transformers. In a checkout, run: pip install ".[hf]"'
        )

    if colon and scheme in _HUBS:
        source = import_module(f".{_HUBS[scheme]}", __name__).load(name, request)
    elif request.source.lower().endswith(".onnx"):
        source = _onnx_file(request)
    elif colon:
        source = python_code.load(request)
    else:
        raise ExportError(_unknown(request.source))
    if request.tokenizer and scheme != "hf":
        from .tokenizers import with_tokenizer

        source = with_tokenizer(source, request.tokenizer, chosen=True)
    if request.transform is None:
        return with_interface(source, request)
    transform = python_code.find(request.transform)[2]
    if not (request.inputs or request.example):
        source = with_input_of(source, transform)
    source = with_interface(source, request)
    return replace(source, transform=transform, notes=other_notes(source))


def _onnx_file(request: Request) -> Source:
    if request.arguments or request.weights or request.random_weights:
        raise ExportError(
            f"{request.source} holds its own weights and rates, so it takes no --arg, --weights "
            "or --random-weights."
        )
    if not Path(request.source).is_file():
        raise ExportError(f"{request.source} does not exist.")
    return Source(Path(request.source))


def _unknown(source: str) -> str:
    path = Path(source)
    if path.suffix == ".py":
        return f"Name the class or function that builds the model, as in {source}:Net."
    if (path / "config.json").is_file():
        return (
            f"For a transformers folder, export hf:{source}; for timm's, timm:local-dir:{source}."
        )
    if path.is_file():
        return (
            f"{source} does not say how to build a model. If it holds weights, name the model too: "
            f"dropserve export file.py:Net --weights {source}"
        )
    return (
        f"{source} is not a source. Write timm:NAME, torchvision:NAME, hf:NAME_OR_FOLDER, "
        "file.py:callable, package.module:callable or file.onnx."
    )
