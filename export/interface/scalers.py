"""A tabular model's scikit-learn scalers, as arithmetic inside the network."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ...errors import ExportError
from ...runtime.answers.own_variance import FORMS
from ...runtime.bundle.manifest import TensorSpec, VarianceForm
from .variances import SECOND_HALF, VarianceChoice, by_mean, halved_axis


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

    def unscale(
        self, outputs: dict[str, torch.Tensor], variances: Sequence[VarianceChoice] = ()
    ) -> dict[str, torch.Tensor]:
        """The targets, and the variance that is predicted for them, in the targets' units."""
        pairs = by_mean(variances, [name for name, y in outputs.items() if y.is_floating_point()])
        name, choice = next(iter(pairs.items()), (next(iter(outputs)), None))
        if outputs.keys() - {name, choice and choice.output}:
            raise ExportError(
                "target_scaler applies to every value that the model returns, so it cannot serve "
                "several outputs. If one is the variance of the other, say so, as in "
                f'variance="{list(outputs)[-1]}:log_variance". If not, undo the scaling inside '
                "forward."
            )
        y = outputs[name]
        if choice is None:
            self._require_targets_alone(y)
            return {name: self._values(y)}
        if not choice.halves:
            spread = self._spread(outputs[choice.output], y, choice.form)
            return outputs | {name: self._values(y), choice.output: spread}
        axis = halved_axis(choice, y.ndim)
        if y.ndim < 2 or y.shape[axis] % 2:
            raise ExportError(f"{SECOND_HALF} needs an axis of an even size, and {name} has none.")
        mean, spread = y.chunk(2, axis)
        return {
            name: torch.cat([self._values(mean), self._spread(spread, mean, choice.form)], axis)
        }

    def _require_targets_alone(self, y: torch.Tensor) -> None:
        last = y.shape[-1] if y.ndim > 1 else 1
        half = f'variance="{SECOND_HALF}:log_variance"'
        if len(self.unit) == 1 != last:
            raise ExportError(
                "target_scaler has one column, but the model returns several values for a row, "
                "and some may be in other units. If they are means and then their variances, say "
                f"so, as in {half}. If all are targets, return them with a last axis of size 1: "
                "y.unsqueeze(-1). Otherwise undo the scaling inside forward."
            )
        if last == 2 * len(self.unit):
            raise ExportError(
                f"target_scaler has {len(self.unit)} columns, and the model returns twice as many. "
                f"If they are means and then their variances, say so, as in {half}."
            )

    def _values(self, y: torch.Tensor) -> torch.Tensor:
        if len(self.unit) > 1 and y.shape[-1:] != (len(self.unit),):
            raise ExportError(
                f"target_scaler has {len(self.unit)} columns, so the model must return its targets "
                "in one tensor whose last axis has that size."
            )
        return y * _like(y, self.unit) + _like(y, self.centre)

    def _spread(self, given: torch.Tensor, mean: torch.Tensor, form: VarianceForm) -> torch.Tensor:
        """A shift leaves a variance alone. Targets that shared one now each get their own."""
        if len(self.unit) > 1 and given.ndim not in (0, mean.ndim):
            raise ExportError(
                f"target_scaler has {len(self.unit)} columns, so the variance needs as many axes "
                "as the mean. Return it in the mean's shape."
            )
        logarithm, power = FORMS[form]
        factor = np.abs(self.unit).squeeze() ** (2 / power)
        if logarithm:
            return given + _like(given, np.log(factor).tolist())
        return given * _like(given, factor.tolist())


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
