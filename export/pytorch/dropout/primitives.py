"""Torch's bare draws (`rand`, `bernoulli_` and the like), read as noise and a shape."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ....runtime.bundle.manifest import Noise

_UNIFORM = Noise(law="uniform", a=0, b=1)
_NORMAL = Noise(law="normal", a=0, b=1)


@dataclass(frozen=True)
class Primitive:
    noise: Noise
    shape: Sequence[int]
    dtype: torch.dtype
    # From the noise to the call's result, and whether the two have the same values.
    finish: Callable[[Tensor], Tensor] = lambda noise: noise
    is_noise: bool = True


def read_primitive(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Primitive | None:
    """None for any other call, and for a draw with no noise that the sampler could supply."""
    reader = _READERS.get(name)
    if reader is None or kwargs.get("out") is not None:
        return None
    return reader(name, args, kwargs)


def _parameter(
    args: tuple[Any, ...], kwargs: dict[str, Any], index: int, name: str, default: Any
) -> Any:
    return args[index] if len(args) > index else kwargs.get(name, default)


def _filling(name: str, noise: Noise, target: Tensor) -> Primitive:
    dtype = target.dtype if target.is_floating_point() else torch.float32
    finish = target.copy_ if name.endswith("_") else lambda drawn: drawn.to(target.dtype)
    return Primitive(noise, target.shape, dtype, finish)


def _factory(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Primitive:
    noise = _NORMAL if name.startswith("randn") else _UNIFORM
    if name.endswith("_like"):
        like = _parameter(args, kwargs, 0, "input", None)
        return Primitive(noise, like.shape, kwargs.get("dtype") or like.dtype)
    size = _parameter(args, kwargs, 0, "size", ())
    shape = size if isinstance(size, Sequence) else args
    return Primitive(noise, shape, kwargs.get("dtype") or torch.get_default_dtype())


def _bernoulli(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Primitive | None:
    target = _parameter(args, kwargs, 0, "input", None)
    chance = _parameter(args, kwargs, 1, "p", 0.5 if name.endswith("_") else target)
    if not isinstance(chance, Tensor):
        noise = Noise(law="bernoulli", a=0, b=1, rate=round(1 - float(chance), 12))
        return _filling(name, noise, target) if 0 < chance < 1 else None
    plain = _filling(name, _UNIFORM, target)
    return Primitive(
        _UNIFORM, plain.shape, plain.dtype, lambda drawn: plain.finish(drawn < chance), False
    )


def _uniform(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Primitive:
    low, high = _parameter(args, kwargs, 1, "from", 0), _parameter(args, kwargs, 2, "to", 1)
    return _filling(name, Noise(law="uniform", a=low, b=high), args[0])


def _normal_in_place(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Primitive | None:
    mean, std = _parameter(args, kwargs, 1, "mean", 0), _parameter(args, kwargs, 2, "std", 1)
    return _filling(name, Noise(law="normal", a=mean, b=std), args[0]) if std else None


def _normal(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Primitive:
    mean, std = _parameter(args, kwargs, 0, "mean", 0), _parameter(args, kwargs, 1, "std", 1)
    tensors = [value for value in (mean, std) if isinstance(value, Tensor)]
    if tensors:
        shape = torch.broadcast_shapes(*(tensor.shape for tensor in tensors))
    else:
        shape = _parameter(args, kwargs, 2, "size", ())
    dtype = tensors[0].dtype if tensors else kwargs.get("dtype") or torch.get_default_dtype()
    return Primitive(_NORMAL, shape, dtype, lambda drawn: mean + std * drawn, False)


_READERS: dict[str, Callable[[str, tuple[Any, ...], dict[str, Any]], Primitive | None]] = {
    **dict.fromkeys(("rand", "randn", "rand_like", "randn_like"), _factory),
    **dict.fromkeys(("bernoulli", "bernoulli_"), _bernoulli),
    "uniform_": _uniform,
    "normal_": _normal_in_place,
    "normal": _normal,
}
