"""A drawn value in disguise. It computes as the real one does, and reports what is done with it.

What is computed from a spy is a spy. Python can learn its value in two ways only: by a test of
truth, which the handler answers as it likes, or by taking it out, which is a leak.
"""

import math
import operator
import random
from collections.abc import Callable, Iterator
from datetime import date, timedelta
from functools import partial
from time import struct_time
from typing import Any, Protocol
from uuid import UUID

import numpy as np
import torch
from torch.utils import _pytree as pytree

from .monitor import NUMPY_GENERATORS

_IMMUTABLE = (int, float, complex, str, bytes, np.generic, date, timedelta, UUID, np.dtype)
# Values whose methods act on nothing but the value itself, unlike a layer that was picked.
_DATA = (*_IMMUTABLE, struct_time, np.ndarray, torch.Tensor, random.Random, *NUMPY_GENERATORS)
_ORDERINGS = ("lt", "le", "gt", "ge")
_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()  # noqa: SIM905


class SpyOperation(Protocol):
    # Once this is off, a spy that was left in a global gives way to its real value.
    active: bool

    def decide(self) -> bool: ...

    def leak(self, *, as_text: bool = False) -> None: ...

    def spoil(self) -> None:
        """A drawn value acted on something that we cannot follow."""


class Spy:
    """`bounds` are the least and the most that it can be. `sized`: its length is not drawn."""

    __slots__ = ("_bounds", "_handler", "_sized", "_value")

    def __init__(
        self,
        handler: SpyOperation,
        value: Any,
        bounds: tuple[float, float] | None = None,
        *,
        sized: bool = False,
    ) -> None:
        self._handler, self._value, self._bounds, self._sized = handler, value, bounds, sized

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # Torch's C++ would believe a claim to be a tensor, and read the spy's memory as one.
        return Spy if isinstance(self._value, torch.Tensor) else type(self._value)

    def __bool__(self) -> bool:
        return self._handler.decide() if self._handler.active else bool(self._value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        found = getattr(self._value, name)
        if not callable(found):
            return apply(getattr, self, name)

        def method(value: Any, *args: Any, **kwargs: Any) -> Any:
            return getattr(value, name)(*args, **kwargs)

        method.__name__ = name
        return partial(apply, method, self)

    def __len__(self) -> int:
        return len(self._value) if self._sized else _taken(self, len)

    def __iter__(self) -> Iterator[Any]:
        if not (self._sized and self._handler.active):
            return _taken(self, iter)
        return (Spy(self._handler, item, self._bounds) for item in self._value)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        return apply(getattr(ufunc, method), *args, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return apply(function, *args, **kwargs)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return apply(func, *args, **kwargs or {})


def spies_in(*values: Any) -> list[Spy]:
    return [leaf for leaf in pytree.tree_leaves(values) if type(leaf) is Spy]


def apply(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function on the real values, and disguise its result."""
    spies = spies_in(args, kwargs)
    handler = spies[0]._handler
    args, kwargs = pytree.tree_map(lambda v: v._value if type(v) is Spy else v, (args, kwargs))
    result = function(*args, **kwargs)
    if not handler.active:
        return result
    name = getattr(function, "__name__", "")
    writes = result is None or "out" in kwargs or (name.endswith("_") and name[:2] != "__")
    # A write in place, such as `+=`, hands back the very thing that it wrote to.
    in_place = name.strip("_")[:1] == "i" or kwargs.get("inplace")
    writes = writes or (in_place and result is args[0] and not isinstance(result, _IMMUTABLE))
    leaves = pytree.tree_leaves([spy._value for spy in spies])
    if writes or not all(isinstance(leaf, _DATA) for leaf in leaves):
        handler.spoil()
        return result
    sized = name.strip("_") in ("tolist", "astype", *_ORDERINGS, *_ARITHMETIC)
    bounds = spies[0]._bounds if name in ("float", "item", "tolist") else None
    return Spy(handler, result, bounds, sized=sized and all(spy._sized for spy in spies))


def _taken(spy: Spy, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if spy._handler.active:
        spy._handler.leak(as_text=function in (str, repr, format))
    return function(spy._value, *args, **kwargs)


def _ordering(function: Callable[[Any, Any], Any]) -> Callable[[Spy, Any], Any]:
    def compare(spy: Spy, other: Any) -> Any:
        """A draw is never below a rate of zero, so that test has only one way to go."""
        if spy._bounds and type(other) in (int, float) and isinstance(spy._value, float):
            low, high = spy._bounds
            ends = math.nextafter(low, high), math.nextafter(high, low)
            if function(ends[0], other) == function(ends[1], other):
                return function(ends[0], other)
        return apply(function, spy, other)

    return compare


def _define(name: str, method: Callable[..., Any]) -> None:
    setattr(Spy, f"__{name}__", lambda *args, **kwargs: method(*args, **kwargs))


def _define_operators() -> None:
    for name in _ORDERINGS:
        _define(name, _ordering(getattr(operator, name)))
    for name in ("eq", "ne", "neg", "pos", "abs", "invert", "getitem", "setitem", *_ARITHMETIC):
        _define(name, partial(apply, getattr(operator, f"__{name}__")))
    for name in _ARITHMETIC:
        plain = getattr(operator, f"__{name}__")
        _define(f"r{name}", lambda spy, other, plain=plain: apply(plain, other, spy))
        _define(f"i{name}", partial(apply, getattr(operator, f"__i{name}__")))
    for function in (round, divmod, math.floor, math.ceil, math.trunc):
        _define(function.__name__, partial(apply, function))
    taking = (float, int, complex, bytes, str, repr, format, hash, operator.index, operator.call)
    for taker in (*taking, operator.contains, np.array):
        _define(taker.__name__, lambda spy, *a, taker=taker, **k: _taken(spy, taker, *a, **k))


_define_operators()
