"""Recognise a coin toss that is spelled as arithmetic on a draw: `(keep + rand).floor()`."""

import math
import operator
from collections.abc import Callable
from numbers import Real
from statistics import NormalDist
from typing import Any

import torch

from ....runtime.bundle.manifest import Noise

type Scalar = Callable[[float], float]

_ARITHMETIC: dict[str, Callable[[float, float], float]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv")},
    **{"radd": operator.add, "rmul": operator.mul, "div": operator.truediv},
    "rsub": lambda value, other: other - value,
}
_COMPARISONS = {name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")}
_STEPS: dict[str, Callable[[float], Any]] = {
    **{"floor": math.floor, "ceil": math.ceil, "round": round, "bool": bool},
    **dict.fromkeys(("long", "int", "byte"), math.trunc),
    **dict.fromkeys(("invert", "logical_not"), operator.not_),
}
_SAME_VALUES = {
    *("to", "type", "type_as", "float", "double", "cpu", "detach", "clone", "contiguous"),
    *("view", "reshape", "unsqueeze", "squeeze", "Variable", "getitem"),
}


def scalar_form(
    name: str, others: tuple[Any, ...], result: torch.Tensor
) -> tuple[Scalar, bool] | None:
    """What a call does to each value of its first argument, and whether that is a step."""
    if name in _SAME_VALUES:
        if result.is_floating_point():
            return float, False
        return (bool if result.dtype == torch.bool else math.trunc), True
    if not others and name in _STEPS:
        return _STEPS[name], True
    if not others:
        return (operator.neg, False) if name == "neg" else None
    function = _ARITHMETIC.get(name.removeprefix("i")) or _COMPARISONS.get(name)
    if function is None or len(others) > 1 or not isinstance(others[0], Real):
        return None
    return (lambda value: function(value, float(others[0]))), name in _COMPARISONS


def as_toss(noise: Noise, function: Scalar) -> tuple[float, float, float] | None:
    """For a monotone function of a continuous draw that takes two values at most: the probability
    of the first, and a draw that gives each. Otherwise None."""

    def draw(quantile: float) -> float:
        if noise.law == "normal":
            return NormalDist(noise.a, noise.b).inv_cdf(quantile)
        return noise.a + (noise.b - noise.a) * quantile

    low, high = 1e-12, 1 - 1e-12
    first, last = function(draw(low)), function(draw(high))
    if first == last:
        return 1.0, draw(0.5), draw(0.5)
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if function(draw(middle)) == first else (low, middle)
    if function(draw(high)) != last:
        return None
    return round(high, 12), draw(high / 2), draw((1 + high) / 2)
