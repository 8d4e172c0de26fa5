"""A feature that a transformer makes: one raw column, and the steps that it goes through."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ....runtime.bundle.manifest import NumberStep
from ....runtime.inputs.encoding.arithmetic import Arithmetic
from ....runtime.inputs.encoding.cells import is_missing

# A value that no encoder has seen, and the result for one that a step rejects.
UNKNOWN, REJECTED = object(), object()


@dataclass(frozen=True)
class Flagged:
    """An imputer's step: puts `fill` in place of `marker`. With no fill, it tells where one is."""

    marker: Any
    fill: Any = None
    indicates: bool = False

    def __call__(self, value: Any) -> Any:
        if not is_missing(self.marker):
            if is_missing(value):
                return REJECTED
            found = value == self.marker
        elif isinstance(self.marker, float):
            # Among objects, scikit-learn does not take None for NaN.
            found = value is not None and is_missing(value)
        else:
            found = is_missing(value)
        return float(found) if self.indicates else self.fill if found else value

    def on_numbers(self) -> NumberStep:
        marker = () if is_missing(self.marker) else (self.marker,)
        if self.indicates:
            return NumberStep(name="equals" if marker else "is_missing", values=marker)
        return NumberStep(name="replace" if marker else "fill", values=(*marker, self.fill))


@dataclass(frozen=True, eq=False)
class Recoded:
    """An encoder's step: each category's number, and those of NaN and of any other value."""

    codes: Mapping[Any, Any]
    nan: Any
    other: Any

    def __call__(self, value: Any) -> Any:
        if value is not None and is_missing(value):
            return self.nan
        return self.codes.get(value, self.other)


@dataclass(frozen=True)
class Hot:
    """One column of a one-hot encoding. It follows the `Recoded` that its siblings share."""

    code: int

    def __call__(self, value: Any) -> float:
        return float(value == self.code)


type FeatureStep = Flagged | Recoded | Hot | NumberStep


@dataclass(frozen=True)
class Feature:
    column: int
    steps: tuple[FeatureStep, ...] = ()

    def then(self, *steps: FeatureStep) -> Feature:
        return Feature(self.column, (*self.steps, *steps))

    @property
    def raw_steps(self) -> tuple[FeatureStep, ...]:
        """Those that see the column's own values: the imputers, and the first step after them."""
        for count, step in enumerate(self.steps, 1):
            if not isinstance(step, Flagged) or step.indicates:
                return self.steps[:count]
        return self.steps

    @property
    def is_discrete(self) -> bool:
        """Whether an encoder or an indicator has made it of the raw value."""
        return any(
            isinstance(step, Recoded) or (isinstance(step, Flagged) and step.indicates)
            for step in self.raw_steps
        )


def follow(steps: tuple[FeatureStep, ...], values: list[Any]) -> list[Any]:
    """What the steps make of each value."""
    for step in steps:
        results = map(step, values) if callable(step) else _computed(step, values)
        values = [v if v is REJECTED else new for v, new in zip(values, results, strict=True)]
    return values


def _computed(step: NumberStep, values: list[Any]) -> list[float]:
    numbers = np.array([[math.nan if value is REJECTED else value for value in values]], float)
    with np.errstate(all="ignore"):
        return Arithmetic([[step]])(numbers)[0].tolist()
