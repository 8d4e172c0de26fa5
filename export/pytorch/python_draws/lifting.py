"""Have torch make the draws that a line asks of `random` or NumPy, so that they can be sites.

Each number is one uniform draw of torch's, and stays a tensor while the model is rewritten. A use
that a tensor cannot serve raises, and the line is then left as it was: named as unsampled.
"""

import math
import re
from collections.abc import Callable, Sequence
from random import Random
from types import FrameType
from typing import Any

import numpy as np
import torch

from ..dropout.scalars import MOST_SCALARS, as_array
from ..run.locations import Place
from ..run.policy import Line
from .monitor import Callee
from .stand_ins import Substitute

# A new uniform draw between 0 and 1.
type Unit = Callable[[], Any]


def lifting(lines: frozenset[Line], otherwise: Substitute, *, numbers: bool = False) -> Substitute:
    """With `numbers`, the model gets plain numbers, as it would from the real function."""

    def unit() -> Any:
        drawn = torch.rand(())
        return drawn.item() if numbers else drawn

    def answer(frame: FrameType, function: Any, args: Any, kwargs: Any) -> Any:
        if (frame.f_code.co_filename, frame.f_lineno) not in lines:
            return otherwise(frame, function, args, kwargs)
        if function is float or function is int:
            return _cast(function, *args)
        callee = Callee.of(function)
        law = (_PYTHON if isinstance(callee.owner, Random) else _NUMPY).get(callee.name)
        if law is None:
            return otherwise(frame, function, args, kwargs)
        return law(unit, *args, **kwargs)

    return answer


def casts_on(lines: frozenset[Line]) -> list[type]:
    """Those that the lines call. A stand-in is no type, so there is none without need."""
    code = " ".join(Place("", *line).code for line in lines)
    return [kind for kind in (float, int) if re.search(rf"(?<![\w.]){kind.__name__}\(", code)]


def _cast(kind: type, value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return kind(value)
    return (value.long() if kind is int and value.is_floating_point() else value).float().squeeze()


def _each(size: Any, make: Callable[..., Any], *parameters: Any) -> Any:
    """One value for each place of `size`, or else of the parameters, as NumPy has it."""
    arrays = np.broadcast_arrays(*map(np.asarray, parameters))
    shape = np.broadcast_shapes(*(a.shape for a in arrays), () if size is None else size)
    if math.prod(shape) > MOST_SCALARS:
        raise NotImplementedError("Too many values to be a site each.")
    arrays = tuple(np.broadcast_to(array, shape) for array in arrays)
    values = [make(*(array[at].item() for array in arrays)) for at in np.ndindex(shape)]
    return as_array(values, shape) if shape else values[0]


def _one_of(unit: Unit, values: Sequence[Any], weights: Sequence[float] | None = None) -> Any:
    first, second = map(float, values)
    share = 0.5 if weights is None else float(weights[1] / sum(weights))
    chosen = unit() < share
    if isinstance(chosen, torch.Tensor):
        return chosen.float() * (second - first) + first
    return values[int(chosen)]


def _random(unit: Unit, size: Any = None) -> Any:
    return _each(size, unit)


def _uniform(unit: Unit, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
    return _each(size, lambda a, b: unit() * (b - a) + a, low, high)


def _binomial(unit: Unit, n: Any, p: Any, size: Any = None) -> Any:
    return _each(size, lambda most, one: _one_of(unit, range(most + 1), (1 - one, one)), n, p)


def _integers(unit: Unit, low: int, high: int | None = None, size: Any = None) -> Any:
    return _each(size, lambda: _one_of(unit, range(low) if high is None else range(low, high)))


def _choice(unit: Unit, a: Any, size: Any = None, replace: bool = True, p: Any = None) -> Any:
    if not replace:
        raise NotImplementedError("The draws depend on each other.")
    return _each(size, lambda: _one_of(unit, range(a) if isinstance(a, int) else a, p))


_NUMPY: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("random", "random_sample", "ranf", "sample"), _random),
    **dict.fromkeys(("randint", "integers"), _integers),
    "rand": lambda unit, *size: _random(unit, size),
    "uniform": _uniform,
    "binomial": _binomial,
    "choice": _choice,
}
_PYTHON: dict[str, Callable[..., Any]] = {
    "random": _random,
    "uniform": lambda unit, a, b: _uniform(unit, a, b),
    "binomialvariate": lambda unit, n=1, p=0.5: _binomial(unit, n, p),
    "getrandbits": lambda unit, bits: _integers(unit, 2**bits),
    "randint": lambda unit, a, b: _integers(unit, a, b + 1),
    "randrange": lambda unit, *ends: _one_of(unit, range(*ends)),
    "choice": _one_of,
    "choices": lambda unit, population, weights=None, k=1: [
        _one_of(unit, population, weights) for _ in range(k)
    ],
}
