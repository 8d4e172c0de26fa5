"""Checked ONNX export and Monte Carlo uncertainty serving for PyTorch models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import (
    BundleError,
    DeviceError,
    DeviceLostError,
    DropserveError,
    ExportError,
    InputError,
    StochasticModelError,
    UncertaintyUnavailableError,
)

if TYPE_CHECKING:
    from .runtime.answers.estimate import Estimate
    from .runtime.check.graph_check import check
    from .runtime.model import Model, load

# Imported on first use, so that `dropserve --help` does not wait for ONNX Runtime.
_HOMES = {"check": "check", "load": "model", "Model": "model", "Estimate": "answers.estimate"}

__all__ = [
    "BundleError",
    "DeviceError",
    "DeviceLostError",
    "DropserveError",
    "Estimate",
    "ExportError",
    "InputError",
    "Model",
    "StochasticModelError",
    "UncertaintyUnavailableError",
    "check",
    "load",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".runtime.{_HOMES[name]}", __name__), name)
