"""One pass in which each drawn value that reaches Python is a spy, whose tests are forced."""

import copy
import inspect
import logging
import math
import sys
import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from itertools import islice
from random import Random, SystemRandom
from types import FrameType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from ..run.draws import Draw
from ..run.locations import Place, Places, callers, is_users
from .monitor import Callee, PythonWatch, is_bystander, load, save
from .spies import Spy, apply, spies_in
from .stand_ins import StandIn

# These only compute, but insist on a real number or array, so they too need a stand-in.
CASTS = (float, int, bool, str)
CONVERTERS = (
    *(np.array, np.asarray, torch.from_numpy, torch.FloatTensor),
    *(function for function in vars(math).values() if inspect.isbuiltin(function)),
)
# A generator that is made during the pass gets its stand-in from that of its class.
MAKERS = Random, SystemRandom
_UNIT_DRAWS = {"random", "rand", "random_sample", "uniform"}
_OUT_OF_TORCH = {"item", "tolist", "numpy"}


@dataclass(frozen=True)
class ForcedTests:
    """The answers to the first tests of a spy, and to all the rest."""

    first: tuple[bool, ...] = ()
    rest: bool = False


@dataclass
class Setting:
    """What the passes of one experiment share."""

    # The lines whose draws are left undisguised.
    spared: Collection[str] = ()
    # Those that the model moves. Each draw that is seen is undone, so that a hidden one shows.
    generators: Sequence[Any] = ()
    # A draw has the same real value in every pass.
    values: dict[Place, Any] = field(default_factory=dict)


class SpiedRun(PythonWatch):
    """With no plan, nothing is disguised."""

    def __init__(self, places: Places, setting: Setting, plan: ForcedTests | None) -> None:
        super().__init__(places)
        self.active = True
        self.decisions: list[bool] = []
        # What was asked of torch, with every argument that is no tensor.
        self.calls: list[tuple[Any, ...]] = []
        self._setting, self._plan = setting, plan
        self._spoilt = self._disguising = False
        self._answered: set[Draw] = set()
        # The latest call of a log, and the leaks that have not gone to one.
        self._log: tuple[Any, Any] | None = None
        self._leaks: list[tuple[Any, Any, bool]] = []

    @property
    def lost_track(self) -> bool:
        missed = (d for d in self.lasting() if d not in self._answered and self._is_spied([d]))
        return self._spoilt or bool(self._leaks) or any(missed)

    def decide(self) -> bool:
        assert self._plan is not None
        first, turn = self._plan.first, len(self.decisions)
        self.decisions.append(first[turn] if turn < len(first) else self._plan.rest)
        return self.decisions[-1]

    def spoil(self) -> None:
        self._spoilt = True

    def leak(self, *, as_text: bool = False) -> None:
        """It counts unless the value goes to a log. `see` learns that only afterwards."""
        stack = list(callers(sys._getframe(1)))
        user = next((frame for frame in stack if is_users(frame.f_code.co_filename)), None)
        if user is None:
            self.spoil()
        elif not any(map(is_bystander, stack)) and (user.f_code, _span(user)) != self._log:
            self._leaks.append((user.f_code, _span(user), as_text))

    def escape(self, draws: set[Draw]) -> None:
        """Torch's draws are leaving it, and not by a way on which they are disguised."""
        if not self._disguising and self._is_spied(draws):
            self.leak()

    def see(self, frame: FrameType, function: Any, first: Any = None) -> None:
        if type(function) is StandIn:
            return  # It reports the real callee.
        if _is_log(function) and is_users(frame.f_code.co_filename):
            start, end = _span(frame)
            self._log = frame.f_code, (start, end)
            self._leaks = [
                (code, span, as_text)
                for code, span, as_text in self._leaks
                if code is not frame.f_code or not (as_text or start <= span[0] <= end)
            ]
        super().see(frame, function, first)

    def answer(self, frame: FrameType, function: Any, args: Any, kwargs: Any) -> Any:
        """The result of a call that the user's code made to a stand-in."""
        if spies_in(args, kwargs) and any(function is one for one in (*CASTS, *CONVERTERS)):
            return apply(function, *args, **kwargs)
        if (function is float or function is int) and args and isinstance(args[0], torch.Tensor):
            return self.answer(frame, function, (args[0].item(),), {})
        known, before = len(self.draws), save(self._setting.generators)
        self.see(frame, function, *args[:1])
        given = spies_in(args, kwargs)
        result = apply(function, *args, **kwargs) if given else function(*args, **kwargs)
        if len(self.draws) == known:
            return StandIn(result, self.answer) if issubclass(type(result), Random) else result
        load(self._setting.generators, before)
        draw = self.draws[known]
        name, shuffles = Callee.of(function).name, result is None and args and type(args[0]) is list
        if not given and name == "shuffle" and shuffles:
            args[0][:] = self._disguised(draw, args[0].copy(), None)
        elif not given and result is not None and "out" not in kwargs:
            return self._disguised(draw, result, _bounds(name, args, kwargs))
        elif given:
            self._answered.add(draw)
        return result

    def _disguised(self, draw: Draw, value: Any, bounds: tuple[float, float] | None) -> Any:
        self._answered.add(draw)
        value = self._setting.values.setdefault(draw.place, value)
        if isinstance(value, (np.ndarray, list)):
            value = value.copy()
        elif isinstance(value, np.random.Generator | np.random.RandomState):
            value = copy.deepcopy(value)
        return Spy(self, value, bounds, sized=True) if self._is_spied([draw]) else value

    def _is_spied(self, draws: Collection[Draw]) -> bool:
        spared = self._setting.spared
        return self._plan is not None and any(draw.place.source not in spared for draw in draws)

    def out_of_torch(self, func: Any, tensor: torch.Tensor, draws: set[Draw]) -> Any:
        if not self._is_spied(draws):
            return func(tensor)
        self._disguising = True
        try:
            value = func(tensor)
        finally:
            self._disguising = False
        return self.decide() if func.__name__ == "__bool__" else Spy(self, value, sized=True)


class TorchSide(TorchFunctionMode):
    """Records the calls of torch, and disguises the drawn values that leave it."""

    def __init__(
        self, run: SpiedRun, draws_in: Callable[[Sequence[torch.Tensor]], set[Draw]]
    ) -> None:
        super().__init__()
        self._run, self._draws_in = run, draws_in

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        leaves = pytree.tree_leaves((args, kwargs))
        plain = (leaf for leaf in leaves if type(leaf) in (int, float, bool, str))
        # The stand-in for `float` reads a tensor with `item`.
        self._run.calls.append(("item" if name in ("__float__", "__int__") else name, *plain))
        if spies_in(leaves):
            return apply(func, *args, **kwargs)
        if name in (*_OUT_OF_TORCH, "__bool__") and len(args) == 1 and not kwargs:
            return self._run.out_of_torch(func, args[0], self._draws_in(args))
        if name in (*_OUT_OF_TORCH, "__array__"):
            self._run.escape(self._draws_in(args[:1]))
        return func(*args, **kwargs)


def _is_log(function: Any) -> bool:
    if function is print or function is warnings.warn:
        return True
    return type(function) in (FunctionType, MethodType) and function.__module__ == logging.__name__


def _span(frame: FrameType) -> tuple[Any, Any]:
    """Where the expression that the frame is at begins and ends, each as a line and a column."""
    line, last, start, end = next(islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
    return (line or 0, start or 0), (last or 0, end or 0)


def _bounds(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[float, float] | None:
    if name != "uniform" or not (args or kwargs):
        return (0, 1) if name in _UNIT_DRAWS else None
    numbers = len(args) == 2 and all(type(end) in (int, float) for end in args)
    return (min(args), max(args)) if numbers else None
