"""Decide whether two sets of outputs differ by more than rounding."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy

import numpy as np

from ...runtime.engine.self_test import absolute_errors
from ...runtime.rows import Arrays

# An output may be off by this share of the range that it covers, plus this many last places.
RELATIVE = 1e-4
LAST_PLACES = 16
# A column is held to its own range, down to this share of the widest column's.
NARROWEST_COLUMN = 1e-2
# A deep network may pass that by this multiple of its own measured rounding, up to this share.
ROUNDING_MULTIPLE = 16
MOST = 1e-2
# The share of a whole-number output, such as a map of classes, that near ties may change.
TIES = 1e-4

type Rounding = Callable[[Arrays | None], dict[str, float]]


class Comparison:
    """Tolerances that scale with each output, taken from the reference's answers on all trials.

    `rounding` measures how far each output moves when the weights move by one last place: on the
    inputs that it is given, or else on the example.
    """

    def __init__(self, answers: Sequence[Arrays], rounding: Rounding = lambda inputs: {}) -> None:
        self._rounding = rounding
        self._scales = {name: _scale([one[name] for one in answers]) for name in answers[0]}
        self._floors: Mapping[str, float] = {}

    def with_floors(self, floors: Mapping[str, float]) -> Comparison:
        """Also allow the absolute error that an output's last operator is known to have."""
        other = copy(self)
        other._floors = floors
        return other

    def widened(self, answers: Sequence[Arrays]) -> Comparison:
        """For answers under noise, which can outgrow the plain network's range."""
        wider = Comparison(answers, self._rounding).with_floors(self._floors)
        for name, scale in wider._scales.items():
            own = self._scales[name]
            wider._scales[name] = np.maximum(scale, own if own.shape == scale.shape else own.max())
        return wider

    def mismatch(
        self, actual: Arrays, expected: Arrays, inputs: Arrays | None = None
    ) -> str | None:
        """What differs, or None. NaN matches nothing. `inputs` are those of any other trial."""
        if list(actual) != list(expected):
            return f"the outputs are {', '.join(actual)}, not {', '.join(expected)}"
        for name, wanted in expected.items():
            found = actual[name]
            if found.shape != wanted.shape:
                return f"{name} has shape {list(found.shape)}, not {list(wanted.shape)}"
            if wanted.dtype.kind != "f":
                if wanted.size and np.mean(found != wanted) > TIES:
                    return f"{name} differs in {np.sum(found != wanted)} places"
            elif not self._close(name, found, wanted, inputs):
                return f"{name} differs by {largest_difference({name: found}, {name: wanted}):.3g}"
        return None

    def _close(
        self, name: str, found: np.ndarray, wanted: np.ndarray, inputs: Arrays | None
    ) -> bool:
        error, scale = absolute_errors(found, wanted), self._scales[name]
        if scale.shape != wanted.shape[1:]:
            scale = scale.max()
        size = np.abs(np.nan_to_num(wanted, posinf=0, neginf=0))
        last_place = np.finfo(np.result_type(wanted, np.float16)).eps
        allowed = RELATIVE * scale + LAST_PLACES * last_place * size + self._floors.get(name, 0)
        if np.all(error <= allowed):
            return True
        if not np.all(error <= np.maximum(allowed, MOST * np.max(scale))):
            return False
        rounding = self._rounding(inputs).get(name, 0)
        return bool(np.all(error <= allowed + ROUNDING_MULTIPLE * rounding))


def largest_difference(actual: Arrays, expected: Arrays) -> float:
    errors = [
        absolute_errors(actual[name], wanted).max(initial=0) for name, wanted in expected.items()
    ]
    return float(np.max(errors))


def _scale(answers: list[np.ndarray]) -> np.ndarray:
    """The range of an output's values or, if that is less, their size; by column for a table."""
    table = all(one.ndim == 2 and one.shape[1] == answers[0].shape[1] for one in answers)
    values = np.concatenate(
        [one if table else one.reshape(-1) for one in answers], dtype=np.float64
    )
    # A masked logit is the type's lowest value, and says nothing about the scale of the rest.
    usable = np.abs(values) < 1e30
    high = values.max(axis=0, where=usable, initial=-np.inf)
    low = values.min(axis=0, where=usable, initial=np.inf)
    scale = np.minimum(high - low, np.maximum(high, -low)).clip(min=0)
    return np.asarray(np.maximum(scale, NARROWEST_COLUMN * scale.max(initial=0)))
