"""A tensor as a function of the one draw that it depends on, and its mean over that draw."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ....runtime.bundle.manifest import Noise

# From values of the draw to the tensor's own, along a new last axis. Each other axis has size one
# unless the tensor's distribution varies along it, as with a rate for each channel.
type Integrand = Callable[[Tensor], Tensor]
# From a call's result to its integrand, and whether the call is linear in the draw.
type NextStep = Callable[[Tensor], tuple[Integrand, bool]]

_CASTS = {"to", "type", "type_as", "float", "double", "bool", "byte", "int", "long", "cpu"}
_CASTS |= {"detach", "clone", "contiguous"}
_RESHAPES = {"view", "view_as", "reshape", "unsqueeze", "squeeze", "expand", "expand_as", "repeat"}
_SUMS = {"add", "radd", "iadd", "sub", "rsub", "isub", "neg"}
_PRODUCTS = {"mul", "rmul", "imul"}
_QUOTIENTS = {"div", "truediv", "itruediv", "true_divide"}
_WEIGHTED = {"linear", "matmul", "mm", "bmm", "conv1d", "conv2d", "conv3d"}
# Elementwise, though torch's table of operators does not say so under these names.
_ELEMENTWISE = {"rdiv", "rtruediv", "rpow", "invert", "log_sigmoid", "hardtanh"}
_ELEMENTWISE |= _SUMS | _PRODUCTS | _QUOTIENTS
# Points of the midpoint rule, and how many values are computed for one mean and at one time.
_FEWEST, _MOST, _WORK, _CHUNK = 2**10, 2**18, 2**24, 2**20


def next_integrand(
    func: Any,
    name: str,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    known: Mapping[int, Integrand],
    is_data: Callable[[Tensor], bool],
) -> NextStep | None:
    """None where the call reads the inputs, or makes one value from several of the draw's."""
    source = args[1] if name == "copy" else args[0] if args else None
    if (inner := known.get(id(source))) and name in _CASTS | _RESHAPES | {"copy"}:
        same_everywhere = inner(torch.zeros(1, dtype=torch.float64)).numel() == 1
        if name in _RESHAPES and not same_everywhere:
            return None
        return lambda result: (_moved(inner, result, same_everywhere), True)
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    if not _is_elementwise(name) or any(map(is_data, tensors)):
        return None
    parts = {id(t): known.get(id(t)) or _constant(t) for t in tensors}

    def integrand(values: Tensor) -> Tensor:
        full = torch.broadcast_tensors(*(part(values) for part in parts.values()))
        given = {key: tensor.clone() for key, tensor in zip(parts, full, strict=True)}
        keywords = {key: given.get(id(value), value) for key, value in kwargs.items()}
        return func(*(given.get(id(value), value) for value in args), **keywords)

    linear = name in _SUMS | _PRODUCTS | _QUOTIENTS and is_linear_use(name, args, kwargs, known)
    return lambda result: (integrand, linear)


def is_linear_use(
    name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any], known: Mapping[int, Any]
) -> bool:
    """Whether the call's mean over the draw is its result at the means of the `known` tensors."""
    drawn = [index for index, value in enumerate(args) if id(value) in known]
    if len(drawn) != 1 or kwargs.get("rounding_mode"):
        return False
    if name in ("where", "masked_fill"):
        return len(args) == 3
    if not args[drawn[0]].is_floating_point():
        return name in _PRODUCTS
    return drawn == [0] if name in _QUOTIENTS else name in _SUMS | _PRODUCTS | _WEIGHTED


def mean_over(noise: Noise, integrand: Integrand) -> np.ndarray:
    size = integrand(torch.zeros(1, dtype=torch.float64)).numel()
    if noise.law == "bernoulli":
        outcomes = integrand(torch.tensor([noise.a, noise.b], dtype=torch.float64)).double()
        return (outcomes[..., 0] * noise.rate + outcomes[..., 1] * (1 - noise.rate)).numpy()
    points = min(max(_WORK // size, _FEWEST), _MOST)
    grid = (torch.arange(points, dtype=torch.float64) + 0.5) / points
    if noise.law == "normal":
        values = noise.a + noise.b * torch.special.ndtri(grid)
    else:
        values = noise.a + (noise.b - noise.a) * grid
    chunks = values.split(max(1, _CHUNK // size))
    total = sum(integrand(chunk).double().sum(-1).numpy() for chunk in chunks)
    return np.asarray(total / points)


@cache
def _is_elementwise(name: str) -> bool:
    operator = getattr(torch.ops.aten, name, None) if name else None
    overloads: list[str] = getattr(operator, "overloads", list)()
    tagged = any(torch.Tag.pointwise in getattr(operator, one).tags for one in overloads)
    return tagged or name in _ELEMENTWISE


def _moved(inner: Integrand, result: Tensor, same_everywhere: bool) -> Integrand:
    dtype, axes = torch.float64 if result.is_floating_point() else result.dtype, [1] * result.ndim

    def integrand(values: Tensor) -> Tensor:
        cast = inner(values).to(dtype)
        return cast.reshape(*axes, -1) if same_everywhere else cast

    return integrand


def _constant(tensor: Tensor) -> Integrand:
    for axis in range(tensor.ndim):
        first = tensor.narrow(axis, 0, 1)
        tensor = first if bool((tensor == first).all()) else tensor
    kept = (tensor.double() if tensor.is_floating_point() else tensor).detach().clone()[..., None]
    return lambda values: kept
