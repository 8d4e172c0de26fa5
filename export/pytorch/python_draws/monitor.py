"""See the draws that torch cannot: Python's, NumPy's, the system's and the clock's.

Every call that the user's code makes is watched with `sys.monitoring`, which leaves a debugger's
or coverage's own hooks alone. Whether a draw matters is for `experiment` to say.
"""

import gc
import os
import pickle
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date, datetime
from functools import partial
from random import Random, SystemRandom
from types import CodeType, FrameType
from typing import Any

import numpy as np

from ....errors import ExportError
from ..run.draws import Draw
from ..run.locations import Places, callers, is_standard, is_users

_CLOCKS = {
    *("time", "time_ns", "perf_counter", "perf_counter_ns", "monotonic", "monotonic_ns"),
    *("process_time", "process_time_ns", "thread_time", "thread_time_ns"),
    *("clock_gettime", "clock_gettime_ns", "now", "utcnow", "today"),
    *("localtime", "gmtime", "strftime", "ctime"),
}
_ENTROPY = os.urandom, getattr(os, "getrandom", os.urandom)
NUMPY_GENERATORS = np.random.Generator, np.random.RandomState, np.random.BitGenerator
_LEGACY = np.random.random.__self__  # type: ignore[attr-defined]
_NO_DRAW = {"seed", "get_state", "set_state", "spawn", "jumped", "advance"}
# Draws made inside these standard modules serve the interpreter, not the model.
_BYSTANDERS = {"importlib", "_frozen_importlib", "logging", "warnings", "tempfile"}
# Python reserves the other numbers for debuggers, coverage, profilers and optimisers.
_TOOLS = (4, 3)


@dataclass(frozen=True)
class Callee:
    """What the user's code called. For a method, `owner` is its object."""

    function: Any
    owner: Any

    @classmethod
    def of(cls, function: Any, first: Any = None) -> Callee:
        if hasattr(type(function), "__self__"):
            return cls(getattr(function, "__func__", function), function.__self__)
        name = getattr(function, "__name__", None)
        is_method = isinstance(name, str) and getattr(type(first), name, None) is function
        return cls(function, first if is_method else None)

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "")


class PythonWatch:
    """One call of the user's is at most one draw, however many it makes inside."""

    def __init__(self, places: Places) -> None:
        self._places = places
        self._thread = threading.get_ident()
        self.draws: list[Draw] = []
        self.callees: dict[Draw, Callee] = {}
        # By identity: the globals of the user's code, and the attributes of what drew.
        self.namespaces: dict[int, dict[str, Any]] = {}
        self.holders: dict[int, dict[str, Any]] = {}
        # The NumPy generator of each draw that has one.
        self.generators: dict[Draw, Any] = {}
        # The user's latest call, until it draws.
        self._open: tuple[Any, Any] | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        monitoring, call = sys.monitoring, sys.monitoring.events.CALL
        tool = next((tool for tool in _TOOLS if monitoring.get_tool(tool) is None), None)
        if tool is None:
            raise ExportError(
                "Python's draws cannot be watched, as sys.monitoring is taken by "
                f"{' and '.join(str(monitoring.get_tool(tool)) for tool in _TOOLS)}. Stop one."
            )
        monitoring.use_tool_id(tool, "dropserve")
        try:
            monitoring.register_callback(tool, call, self._on_call)
            monitoring.set_events(tool, call)
            yield
        finally:
            monitoring.set_events(tool, monitoring.events.NO_EVENTS)
            monitoring.register_callback(tool, call, None)
            monitoring.free_tool_id(tool)

    def see(self, frame: FrameType, function: Any, first: Any = None) -> None:
        """`frame` is about to call `function`, whose first argument is `first`."""
        by_user = is_users(frame.f_code.co_filename)
        if by_user:
            self.namespaces[id(frame.f_globals)] = frame.f_globals
            self._open = function, first
        while type(function) is partial:
            function, first = function.func, next(iter(function.args), first)
        # Asking anything else for its attributes could run the user's code.
        if type(function).__name__.endswith(("function", "method", "method_descriptor")):
            callee = Callee.of(function, first)
            if source := _source(callee, by_user):
                self._found(source, callee, frame)

    def call(self, frame: FrameType, function: Any, args: Any, kwargs: Any) -> Any:
        """Make a call that a stand-in kept from the watch."""
        self.see(frame, function, *args[:1])
        return function(*args, **kwargs)

    def _on_call(self, code: CodeType, offset: int, function: Any, first: Any) -> Any:
        frame, file = sys._getframe(1), code.co_filename
        if file == "<string>":  # A dataclass's generated methods belong to its module.
            file = frame.f_globals.get("__file__") or file
        if not (is_users(file) or (is_standard(file) and file == code.co_filename)):
            return sys.monitoring.DISABLE
        if threading.get_ident() == self._thread:
            self.see(frame, function, first)
        return None

    def _found(self, source: str, callee: Callee, frame: FrameType) -> None:
        stack = list(callers(frame))
        if self._open is None or any(map(is_bystander, stack)):
            return
        if self._open[0] is np.random.RandomState and type(self._open[1]) is int:
            return  # It asks for entropy, and then takes the seed instead.
        user = next((one for one in stack if is_users(one.f_code.co_filename)), None)
        inner = stack[: stack.index(user)] if user else stack
        if user is None or any(_package(one) == "torch" for one in inner):
            return
        draw = Draw(self._places.next(user, in_torch=False), source)
        self.draws.append(draw)
        self.callees[draw], self._open = Callee.of(*self._open), None
        if isinstance(callee.owner, NUMPY_GENERATORS):
            self.generators[draw] = callee.owner
        for value in list(user.f_locals.values())[:1]:
            if type(attributes := getattr(value, "__dict__", None)) is dict:
                self.holders[id(attributes)] = attributes

    def lasting(self) -> list[Draw]:
        """The draws, but for those of a NumPy generator that the pass made and dropped again.

        Such a generator is as random as its seed, which is a draw of its own if it is one.
        """
        fleeting = {id(one): one for one in self.generators.values()}
        fleeting.pop(id(_LEGACY), None)
        ours = [fleeting, self.generators, *self.callees.values()]
        ours += [*map(vars, self.callees.values()), self._open]
        for key in list(fleeting):
            if any(all(h is not one for one in ours) for h in gc.get_referrers(fleeting[key])):
                del fleeting[key]
        return [draw for draw in self.callees if id(self.generators.get(draw)) not in fleeting]


def _source(callee: Callee, by_user: bool) -> str | None:
    owner, name = callee.owner, callee.name
    if issubclass(type(owner), Random) and name in ("random", "getrandbits"):
        return "Python's random"
    if issubclass(type(owner), NUMPY_GENERATORS) and name not in _NO_DRAW and name[:1] != "_":
        return "NumPy's random"
    if any(callee.function is function for function in _ENTROPY):
        return "the system's entropy"
    if by_user and name in _CLOCKS and any(owner is clock for clock in (time, datetime, date)):
        return "the clock"
    return None


def _package(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]


def is_bystander(frame: FrameType) -> bool:
    return is_standard(frame.f_code.co_filename) and _package(frame) in _BYSTANDERS


def all_generators() -> list[Any]:
    kinds = np.random.BitGenerator, Random
    found = (one for one in gc.get_objects() if issubclass(type(one), kinds))
    return [one for one in found if not isinstance(one, SystemRandom)]


def save(generators: Sequence[Any]) -> list[bytes]:
    """Their states, which show a draw even where no event reports its call."""
    return [
        pickle.dumps(Random.getstate(one) if isinstance(one, Random) else one.state)
        for one in generators
    ]


def load(generators: Sequence[Any], states: Sequence[bytes]) -> None:
    for generator, state in zip(generators, map(pickle.loads, states), strict=True):
        if isinstance(generator, Random):
            Random.setstate(generator, state)
        else:
            generator.state = state
