"""A tabular model's scikit-learn scalers, as arithmetic inside the network."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ...errors import ExportError
from ...runtime.bundle.manifest import TensorSpec


@dataclass(frozen=True)
class Scaling:
    """`(value - centre) / unit` for each column, kept within `low` and `high` if they are given."""

    centre: list[float]
    unit: list[float]
    low: list[float] | None = None
    high: list[float] | None = None

    def scale(self, x: torch.Tensor) -> torch.Tensor:
        x = (x - _like(x, self.centre)) / _like(x, self.unit)
        if self.low is None or self.high is None:
            return x
        return torch.minimum(torch.maximum(x, _like(x, self.low)), _like(x, self.high))

    def unscale(self, outputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        (name, y), *others = outputs.items()
        if others:
            raise ExportError(
                "target_scaler applies to every value that the model returns, so it cannot serve "
                "several outputs. Undo the scaling inside forward."
            )
        if len(self.unit) > 1 and y.shape[-1] != len(self.unit):
            raise ExportError(
                f"target_scaler has {len(self.unit)} columns, so the model must return one tensor "
                "whose last axis has that size."
            )
        if len(self.unit) == 1 and y.ndim > 1 and y.shape[-1] != 1:
            raise ExportError(
                "target_scaler has one column, but the model returns several values for a row, "
                "and some may be in other units, as a log-variance is. If all are targets, return "
                "them with a last axis of size 1: y.unsqueeze(-1). If not, undo the scaling inside "
                "forward."
            )
        return {name: y * _like(y, self.unit) + _like(y, self.centre)}


def _like(tensor: torch.Tensor, values: list[float]) -> torch.Tensor:
    return torch.tensor(values, dtype=tensor.dtype)


def read_scaler(scaler: Any, role: str) -> Scaling | None:
    """Measure a fitted scaler through its own `transform`, and prove that it is what we apply."""
    if scaler is None:
        return None
    if not hasattr(scaler, "n_features_in_"):
        raise ExportError(f"{role} is not a fitted scikit-learn scaler. Call its fit() first.")
    width = scaler.n_features_in_
    probes = np.random.default_rng(0).standard_normal((64, width)) * np.logspace(-2, 4, 64)[:, None]
    refusal = ExportError(
        f"{role} ({type(scaler).__name__}) does not just shift and scale each column, so it cannot "
        "be folded into the graph. Apply it inside the model's forward, or before you call it."
    )
    try:
        with warnings.catch_warnings(action="ignore"):
            centre, step = np.asarray(scaler.inverse_transform(np.outer([0, 1], np.ones(width))))
            unit = step - centre
            scaled = np.asarray(scaler.transform(centre + probes * unit))
            restored = np.asarray(scaler.inverse_transform(probes))
    except (AttributeError, ValueError, TypeError) as error:
        raise refusal from error
    if scaled.shape != probes.shape or not np.allclose((restored - centre) / unit, probes, 1e-5):
        raise refusal
    if np.allclose(scaled, probes, rtol=1e-5):
        return Scaling(centre.tolist(), unit.tolist())
    low, high = scaled.min(axis=0), scaled.max(axis=0)
    if not np.allclose(scaled, probes.clip(low, high), rtol=1e-5):
        raise refusal
    return Scaling(centre.tolist(), unit.tolist(), low.tolist(), high.tolist())


def require_scalable(inputs: Sequence[TensorSpec], scaling: Scaling) -> None:
    if len(inputs) > 1 or inputs[0].shape[-1:] != (len(scaling.unit),):
        raise ExportError(
            f"input_scaler describes one input of {len(scaling.unit)} columns, but the model takes "
            f"{', '.join(map(str, inputs))}."
        )
