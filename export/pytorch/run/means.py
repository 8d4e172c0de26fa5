"""Hold a draw at its true mean where a nonlinear function makes the mask, as in Concrete dropout.

The mask of the mean draw is not the mean mask. So each step from the draw to the activations is
integrated over the draw's distribution once, and later runs put that constant in the step's place.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from .draws import Draw, mean_of
from .integration import Integrand, is_linear_use, mean_over, next_integrand
from .locations import Place

# By their number, the steps that depend on a draw and not on the inputs. None marks a linear one,
# whose result is at its mean already.
type StepMeans = Mapping[int, np.ndarray | None]
type Supplier = Callable[[Draw, Sequence[int], torch.dtype], Tensor]


@dataclass(frozen=True)
class _Step:
    tensor: Tensor
    draw: Draw
    # For a mask of booleans or whole numbers, which cannot hold its own mean.
    share: Tensor | None = None


class HeldAtMeans(TorchFunctionMode):
    """Stands beneath the rewriting, and so sees the steps that it adds too."""

    def __init__(self, means: Mapping[Place, StepMeans]) -> None:
        super().__init__()
        self._means = means
        self._steps: dict[int, _Step] = {}
        self._counts: Counter[Place] = Counter()

    def before(self, source: Supplier) -> Supplier:
        """Supply the draws that have means here, and leave the others to `source`."""

        def supply(draw: Draw, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
            if draw.noise is None or draw.place not in self._means:
                return source(draw, shape, dtype)
            noise = torch.full(shape, mean_of(draw.noise), dtype=dtype)
            self._steps[id(noise)] = _Step(noise, draw)
            return noise

        return supply

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        steps = _among(self._steps, args, kwargs)
        if not steps:
            return func(*args, **kwargs)
        place = steps[0].draw.place
        means, number = self._means[place], self._counts[place]
        result = func(*args, **kwargs) if number in means else self._use(func, args, kwargs)
        if not isinstance(result, Tensor):
            return result
        self._counts[place] += 1
        self._steps.pop(id(result), None)
        if number in means:
            share = None
            if (mean := means[number]) is not None and not result.is_floating_point():
                share = _filled(mean, result.shape, torch.float32)
            elif mean is not None:
                values = _filled(mean, result.shape, result.dtype)
                result = result.copy_(values) if _in_place(func) else values
            self._steps[id(result)] = _Step(result, steps[0].draw, share)
        return result

    def _use(self, func: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        """The call in which a mask meets the activations."""
        shares = [self._steps[id(a)].share if id(a) in self._steps else None for a in args]
        name = _name(func)
        if name in ("where", "masked_fill") and len(args) == 3:
            order = (
                (1, 2, 0) if name != "where" else (0, 1, 2) if func is torch.where else (1, 0, 2)
            )
            if (share := shares[order[0]]) is not None:
                blend = share * args[order[1]] + (1 - share) * args[order[2]]
                return args[0].copy_(blend) if _in_place(func) else blend
        elif name in ("mul", "rmul", "imul"):
            args = tuple(a if s is None else s for a, s in zip(args, shares, strict=True))
        return func(*args, **kwargs)


@dataclass(frozen=True)
class _Followed:
    tensor: Tensor
    draw: Draw
    integrand: Integrand
    # Torch's count of writes, which shows one that came through a view.
    version: int


class MeanFinder(TorchFunctionMode):
    """Follows draws through one eager run, numbering their steps as `HeldAtMeans` does."""

    def __init__(self, places: Collection[Place], is_data: Callable[[Tensor], bool]) -> None:
        super().__init__()
        # A draw leaves this when it takes a step that we cannot integrate.
        self.means: dict[Place, dict[int, np.ndarray | None]] = {place: {} for place in places}
        self._is_data = is_data
        self._followed: dict[int, _Followed] = {}
        self._counts: Counter[Place] = Counter()

    def supply(self, draw: Draw, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        assert draw.noise is not None
        noise = torch.full(shape, mean_of(draw.noise), dtype=dtype)
        axes = [1] * len(shape)
        self._follow(noise, draw, lambda values: values.view(*axes, -1))
        return noise

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        found = _among(self._followed, args, kwargs)
        if not found:
            return func(*args, **kwargs)
        draw, name = found[0].draw, _name(func)
        sound = all(one.draw == draw and one.version == one.tensor._version for one in found)
        integrands = {id(one.tensor): one.integrand for one in found}
        # Before the call, which may write to its arguments.
        step = next_integrand(func, name, args, kwargs, integrands, self._is_data)
        result = func(*args, **kwargs)
        if not isinstance(result, Tensor):
            if name == "setitem" or any(isinstance(v, Tensor) for v in pytree.tree_leaves(result)):
                self._lose(found)
            return result
        number = self._counts[draw.place]
        self._counts[draw.place] += 1
        self._followed.pop(id(result), None)
        meets_data = self._is_data(result) and is_linear_use(name, args, kwargs, integrands)
        if not sound or not (step or meets_data):
            self._lose(found)
        elif step and draw.place in self.means:
            assert draw.noise is not None
            integrand, linear = step(result)
            exact = linear and all(t.is_floating_point() for t in (result, found[0].tensor))
            self.means[draw.place][number] = None if exact else mean_over(draw.noise, integrand)
            self._follow(result, draw, integrand)
        return result

    def _follow(self, tensor: Tensor, draw: Draw, integrand: Integrand) -> None:
        self._followed[id(tensor)] = _Followed(tensor, draw, integrand, tensor._version)

    def _lose(self, found: Sequence[_Followed]) -> None:
        for one in found:
            self.means.pop(one.draw.place, None)


def _among[T](known: Mapping[int, T], args: tuple[Any, ...], kwargs: Any) -> list[T]:
    values = [*args, *kwargs.values()]
    values += [item for value in values if isinstance(value, list | tuple) for item in value]
    return [known[id(value)] for value in values if id(value) in known]


def _name(func: Any) -> str:
    return getattr(func, "__name__", "").strip("_")


def _in_place(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    return (
        name.startswith("__i") and name != "__invert__"
        if name.endswith("__")
        else name.endswith("_")
    )


def _filled(mean: np.ndarray, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    if math.prod(mean.shape) == 1:
        return torch.full(shape, mean.item(), dtype=dtype)
    return torch.tensor(mean.tolist(), dtype=dtype).expand(shape).clone()
