"""Run a model with its draws replaced by noise that we supply.

The same rewriting serves the probe, which supplies marked values, and the capture, which supplies
graph inputs. A draw that is not rewritten here is still seen by the probe, and cannot be sampled.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode, redispatch_function

from ....runtime.bundle.manifest import Noise
from ..dropout.layers import LAYERS
from ..dropout.primitives import Primitive, read_primitive
from ..dropout.recurrent import RECURRENT, stack
from ..dropout.resizing import Resizing
from ..dropout.scalars import as_array, is_one_per_layer
from ..dropout.thresholds import Scalar, as_toss, scalar_form
from .draws import Draw, mean_of
from .locations import Place, Places
from .policy import Policy

type NoiseSupplier = Callable[[Draw, Sequence[int], torch.dtype], Tensor]

# Written in Python around the calls that we rewrite, which a mode does not see unless it re-enters.
_ENTERED = {
    *(F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout),
    *(F.rrelu, F.multi_head_attention_forward),
}
# Calls that fill a tensor with one number, and which argument that is.
_FILLS = {"tensor": 0, "full": 1, "full_like": 1, "new_full": 2}


@dataclass(frozen=True)
class _Known:
    """A tensor whose every element is `function` of one draw's noise; or of none, a constant."""

    tensor: Tensor
    function: Scalar
    draw: Draw | None = None
    noise: Tensor | None = None

    @property
    def outcomes(self) -> tuple[float, float] | None:
        law = self.draw.noise if self.draw else None
        if law is None:
            return self.function(0), self.function(0)
        return (self.function(law.a), self.function(law.b)) if law.law == "bernoulli" else None

    def as_numbers(self) -> Tensor:
        """A toss's values as a linear function of its noise, so that holding it gives its mean."""
        assert self.draw and self.draw.noise and self.noise is not None and self.outcomes
        (low, high), law = self.outcomes, self.draw.noise
        slope = (high - low) / (law.b - law.a)
        values = self.noise if slope == 1 else self.noise * slope
        values = values if low == slope * law.a else values + (low - slope * law.a)
        return values.clone() if values.ndim == self.tensor.ndim else values.reshape_as(self.tensor)


class Rewriter(TorchFunctionMode):
    def __init__(
        self,
        places: Places,
        source: NoiseSupplier,
        policy: Policy,
        on_escape: Callable[[list[Tensor]], None] = lambda tensors: None,
    ) -> None:
        super().__init__()
        # The tosses that a Python `if` asked for, with their noise.
        self.asked: dict[Place, tuple[Draw, Tensor]] = {}
        # Those tested against several thresholds, which have more outcomes than a gate.
        self.split: set[Place] = set()
        self._places, self._source, self._policy = places, source, policy
        self._on_escape = on_escape
        self._known: dict[int, _Known] = {}
        self._filled: dict[int, tuple[Tensor, float]] = {}
        self._resizing = Resizing()

    def layer_noise(
        self, operator: str, noise: Noise, neutral: float | None, shape: Sequence[int], like: Tensor
    ) -> Tensor | None:
        place = self._places.next()
        if place in self._policy.held:
            return None
        raw = (0.0, 1.0) if noise.law == "bernoulli" else None
        return self._source(Draw(place, operator, noise, True, neutral, raw), shape, like.dtype)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = self._resizing.current((args, kwargs or {}))
        full_name = getattr(func, "__name__", "")
        name = full_name.strip("_")
        if (made := self._resizing.make(full_name, args)) is not None:
            return made
        if func in _ENTERED:
            with self:
                return redispatch_function(func, types, args, kwargs)
        if name in LAYERS:
            result = LAYERS[name](self, *args, **kwargs)
            in_place = full_name.endswith("_") and result is not args[0]
            return args[0].copy_(result) if in_place else result
        if name in RECURRENT and len(args) == 9:
            return stack(self, name, *args)
        if name in _FILLS and len(args) > _FILLS[name] and type(args[_FILLS[name]]) is float:
            filled = func(*args, **kwargs)
            self._filled[id(filled)] = filled, args[_FILLS[name]]
            return filled
        if (
            full_name == "bernoulli"
            and len(args) == 1
            and not kwargs
            and id(args[0]) in self._filled
        ):
            # A tensor of one probability is that number, which lets the draw be a gate.
            args = args if args[0]._version else (args[0], self._filled[id(args[0])][1])
        if primitive := read_primitive(full_name, args, kwargs):
            draw = Draw(self._places.next(), name, primitive.noise)
            if draw.place.file_line in self._policy.lifted and is_one_per_layer(primitive.shape):
                return self._one_per_layer(draw, primitive)
            noise = self._noise(draw, primitive.shape, primitive.dtype)
            result = primitive.finish(noise)
            return self._track(result, float, draw, noise) if primitive.is_noise else result
        if name in ("tolist", "numpy", "array"):
            self._on_escape([args[0]])
        if any(id(arg) in self._known for arg in args):
            return self._apply(func, full_name, args, kwargs)
        return func(*args, **kwargs)

    def _one_per_layer(self, first: Draw, primitive: Primitive) -> Any:
        if not primitive.is_noise:
            raise NotImplementedError("The draw's parameters are tensors.")
        later = [replace(first, place=self._places.next()) for _ in range(primitive.shape[0] - 1)]
        noises = {draw: self._noise(draw, (), primitive.dtype) for draw in (first, *later)}
        # A tensor that was drawn in place may be read too, and that use must show.
        primitive.finish(torch.stack(list(noises.values())))
        values = [self._track(noise.clone(), float, d, noise) for d, noise in noises.items()]
        return as_array(values, primitive.shape)

    def _noise(self, draw: Draw, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        assert draw.noise is not None
        level = self._policy.held.get(draw.place)
        if level is None:
            return self._source(draw, shape, dtype)
        two_valued = level != "mean" and draw.noise.law == "bernoulli"
        value = getattr(draw.noise, level) if two_valued else mean_of(draw.noise)
        return torch.full(shape, value, dtype=dtype)

    def _track(
        self,
        tensor: Tensor,
        function: Scalar,
        draw: Draw | None = None,
        noise: Tensor | None = None,
    ) -> Tensor:
        self._known[id(tensor)] = _Known(tensor, function, draw, noise)
        return tensor

    def _apply(self, func: Any, full_name: str, args: tuple[Any, ...], kwargs: Any) -> Any:
        """A call with noise among its arguments."""
        name = full_name.strip("_")
        first = self._known.get(id(args[0]))
        if first and full_name == "item" and first.outcomes is None and self._is_lifted(first):
            return self._keep(replace(first, tensor=args[0].reshape(())))
        if first and full_name in ("__bool__", "item", "__float__", "__int__"):
            answer = self._answer(first)
            if answer is None:
                return func(*args)
            kind = {"__bool__": bool, "__int__": int}.get(full_name, float)
            return bool(answer) if args[0].dtype == torch.bool and kind is float else kind(answer)
        fills = name == "setitem" and getattr(args[1], "shape", None) == args[0].shape
        if (name in ("where", "masked_fill") or fills) and len(args) == 3:
            blended = self._blend(func, full_name, args)
            if blended is not None:
                return blended
        if name in ("mul", "rmul", "imul") and any(
            isinstance(arg, Tensor) and arg.is_floating_point() for arg in args
        ):
            args = tuple(map(self._as_factor, args))
            first = self._known.get(id(args[0]))

        result = func(*args, **kwargs)
        if first and name == "setitem":
            del self._known[id(args[0])]
        if first is None or not isinstance(result, Tensor):
            return result
        reshaping = name in ("to", "type")
        if name == "getitem" and not _picks_the_only_value(*args):
            return result
        form = None if kwargs and not reshaping else scalar_form(name, args[1:], result)
        if form is None:
            if result is args[0]:
                del self._known[id(result)]
            return result
        outer, is_step = form
        known = replace(first, tensor=result, function=lambda value: outer(first.function(value)))
        exact = first.tensor.is_floating_point() == result.is_floating_point()
        return self._settle(known, result is args[0]) if is_step or not exact else self._keep(known)

    def _is_lifted(self, known: _Known) -> bool:
        return known.draw is not None and known.draw.place.file_line in self._policy.lifted

    def _keep(self, known: _Known) -> Tensor:
        return self._track(known.tensor, known.function, known.draw, known.noise)

    def _settle(self, known: _Known, in_place: bool) -> Tensor:
        """After a step or a cast, remake a tensor of at most two values from a toss."""
        result, draw = known.tensor, known.draw
        if draw and draw.noise and known.outcomes is None:
            toss = as_toss(draw.noise, known.function)
            if toss is None:
                self._known.pop(id(result), None)
                return result
            known = self._toss(known, *toss)
        assert known.outcomes is not None
        if known.draw is None or known.outcomes[0] == known.outcomes[1]:
            constant = known.outcomes[0]
            known = _Known(result, lambda _: constant)
            values = torch.full(result.shape, constant, dtype=result.dtype)
        else:
            values = known.as_numbers()
            values = values != 0 if result.dtype == torch.bool else values.to(result.dtype)
        return self._keep(replace(known, tensor=result.copy_(values) if in_place else values))

    def _toss(self, known: _Known, chance: float, first: float, second: float) -> _Known:
        """A new site for a threshold of a continuous draw. Its noise is 0 for the lower value."""
        assert known.draw and known.noise is not None
        if known.function(first) > known.function(second):
            chance, first, second = 1 - chance, second, first
        low, high = float(known.function(first)), float(known.function(second))
        if low == high:
            return _Known(known.tensor, lambda _: low)
        law = Noise(law="bernoulli", a=0, b=1, rate=chance)
        draw = replace(known.draw, noise=law, raw=(first, second))
        noise = self._noise(draw, known.tensor.shape, known.noise.dtype)
        return _Known(known.tensor, lambda value: high if value else low, draw, noise)

    def _is_toss(self, value: Any) -> _Known | None:
        known = self._known.get(id(value))
        return known if known and known.draw and known.outcomes else None

    def _as_factor(self, value: Any) -> Any:
        toss = self._is_toss(value)
        if toss is None or value.is_floating_point():
            return value
        return self._keep(replace(toss, tensor=toss.as_numbers()))

    def _blend(self, func: Any, full_name: str, args: tuple[Any, ...]) -> Tensor | None:
        """The mean of a selection whose toss is held at its mean."""
        if "where" not in full_name:
            otherwise, mask, chosen = args
        else:
            mask, chosen, otherwise = args if func is torch.where else (args[1], args[0], args[2])
        toss = self._is_toss(mask)
        if not (toss and toss.draw and self._policy.held.get(toss.draw.place) == "mean"):
            return None
        share = toss.as_numbers()
        result = share * chosen + (1 - share) * otherwise
        return args[0].copy_(result) if full_name.endswith("_") else result

    def _answer(self, known: _Known) -> float | None:
        """What Python reads from a constant, or from a toss whose outcome the policy gives."""
        if known.outcomes is None:
            return None
        if known.draw is None:
            return known.outcomes[0]
        assert known.noise is not None
        if self.asked.get(known.draw.place, [known.draw])[0] != known.draw:
            self.split.add(known.draw.place)
        self.asked[known.draw.place] = known.draw, known.noise
        answer = self._policy.answers.get(known.draw.place)
        return None if answer is None else known.outcomes[answer == "b"]


def _picks_the_only_value(tensor: Tensor, index: Any) -> bool:
    return type(index) is int and all(type(size) is int and size == 1 for size in tensor.shape)
