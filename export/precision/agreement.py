"""Measure how far a bundle's answers lie from those of the fp32 bundle. Each change is a share."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...runtime.answers.estimate import Estimate
from ...runtime.answers.labels import probabilities
from ...runtime.bundle.manifest import Output
from ...runtime.rows import Arrays
from ..reference.comparison import NARROWEST_COLUMN

# Multiples of the bound on predictions. A near tie flips at any rounding, and a spread is a small
# difference between large numbers.
TOP_CLASS = 2
SPREAD = 4
# Below this, in nats for a row, mutual information is fp32's own rounding.
_LEAST_INFORMATION = 1e-5

# One output's values for each batch.
type Batches = Sequence[np.ndarray]


@dataclass(frozen=True)
class Change:
    what: str
    size: float
    bound: float

    @property
    def acceptable(self) -> bool:
        return self.size <= self.bound

    def __str__(self) -> str:
        return f"{self.what} {100 * self.size:.3g}% (bound {100 * self.bound:.3g}%)"


def prediction_changes(
    found: Sequence[Arrays], wanted: Sequence[Arrays], outputs: Sequence[Output], bound: float
) -> list[Change]:
    changes = []
    for output in outputs:
        sides = [[batch[output.name] for batch in side] for side in (found, wanted)]
        if output.activation:
            sides = [[probabilities(raw, output) for raw in side] for side in sides]
        changes += _answer_changes(sides[0], sides[1], output, bound)
    return changes


def uncertainty_changes(
    found: Sequence[dict[str, Estimate]],
    wanted: Sequence[dict[str, Estimate]],
    outputs: Sequence[Output],
    bound: float,
) -> list[Change]:
    """Both sides must come from one ensemble, so that sampling adds no error of its own."""

    def field(output: Output, name: str) -> tuple[Batches, Batches]:
        new, old = ([one[output.name].arrays()[name] for one in side] for side in (found, wanted))
        return new, old

    changes = []
    for output in outputs:
        changes += _answer_changes(*field(output, "mean"), output, bound)
        new, old = (np.sqrt(_table(side, output)) for side in field(output, "variance"))
        size = _worst_column(np.abs(new - old).mean(0), old.mean(0), output)
        changes.append(Change(f"{output.name}: standard deviation", size, SPREAD * bound))
        if output.activation:
            new, old = (_table(side, output) for side in field(output, "mutual_information"))
            size = np.abs(new - old).mean() / max(old.mean(), _LEAST_INFORMATION)
            changes.append(Change(f"{output.name}: mutual information", size, SPREAD * bound))
    return changes


def _answer_changes(found: Batches, wanted: Batches, output: Output, bound: float) -> list[Change]:
    name = output.name
    if any(new.shape != old.shape for new, old in zip(found, wanted, strict=True)):
        return [Change(f"{name}: shape", np.inf, bound)]
    new, old = _table(found, output), _table(wanted, output)
    if not output.dtype.startswith("float"):
        size = float(np.mean(new != old)) if old.size else 0.0
        return [Change(f"{name}: values changed", size, TOP_CLASS * bound)]
    if not output.activation:
        return [Change(f"{name}: error over spread", _relative_error(new, old, output), bound)]

    # For classes, this is the total variation distance. Labels that are never on do not dilute it.
    mass = old.size if output.is_binary else new.sum() + old.sum()
    changes = [Change(f"{name}: probability moved", np.abs(new - old).sum() / mass, bound)]
    if output.task == "classification":
        tops = [_table([_top_class(p, output) for p in side], output) for side in (found, wanted)]
        # One row is always allowed, since among a few a single tie would pass any bound.
        most = max(TOP_CLASS * bound, 1 / len(tops[0]))
        changes.append(Change(f"{name}: top class changed", np.mean(tops[0] != tops[1]), most))
    return changes


def _top_class(p: np.ndarray, output: Output) -> np.ndarray:
    return np.asarray(p > 0.5 if output.activation == "sigmoid" else p.argmax(output.class_axis))


def _table(batches: Batches, output: Output) -> np.ndarray:
    """Raw columns stay apart, as each may have a scale of its own. All else is one column."""
    apart = len(output.shape) == 2 and output.batch_axis == 0 and not output.activation
    columns = output.shape[1] if apart and isinstance(output.shape[1], int) else 1
    return np.concatenate([batch.reshape(-1, columns) for batch in batches], dtype=np.float64)


def _relative_error(new: np.ndarray, old: np.ndarray, output: Output) -> float:
    if not old.size:
        return 0.0
    # A masked logit is the type's lowest value, and says nothing about the scale of the rest.
    masked = (np.abs(old) > 1e30) & (np.abs(new) > 1e30) & (np.sign(old) == np.sign(new))
    kept = np.ma.masked_array(old, masked)
    with np.errstate(invalid="ignore", over="ignore"):
        error = np.sqrt(np.square(np.where(masked, 0, new - old)).mean(0))
        return _worst_column(error, kept.std(0).filled(0), output)


def _worst_column(error: np.ndarray, scale: np.ndarray, output: Output) -> float:
    """Each target of a regression must hold. Other columns, as of an embedding, are averaged."""
    if output.task != "regression":
        scale = np.maximum(scale, NARROWEST_COLUMN * scale.max())
    with np.errstate(all="ignore"):
        shares = np.where(error == 0, 0, error / scale)
    return float(shares.max() if output.task == "regression" else np.sqrt(np.mean(shares**2)))
