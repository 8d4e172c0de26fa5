"""Give a call in the user's code another result, by putting a stand-in where it finds the callee.

Most sources of randomness are written in C and cannot be patched, but the names by which they are
reached can: `random.random`, a global made by `from random import random`, or `self.rng`.
"""

import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType, ModuleType
from typing import Any

from ..run.locations import is_users
from .monitor import Callee

# From the user's frame, the real callee and its arguments, to the result of the call.
type Substitute = Callable[[FrameType, Any, tuple[Any, ...], dict[str, Any]], Any]

_MODULES = ("random", "secrets", "os", "time", "datetime", "uuid", "math")
_LIBRARIES = ("numpy", "numpy.random", "torch")


def called(frame: FrameType, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The substitute that changes nothing."""
    return function(*args, **kwargs)


class StandIn:
    """A function, or an object with methods. It is the real one to all but the user's code."""

    __slots__ = ("_answer", "_real")

    def __init__(self, real: Any, answer: Substitute) -> None:
        self._real, self._answer = real, answer

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        frame = sys._getframe(1)
        if is_users(frame.f_code.co_filename):
            return self._answer(frame, self._real, args, kwargs)
        return self._real(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._real, name)
        return StandIn(found, self._answer) if callable(found) and name[0] != "_" else found

    def __instancecheck__(self, value: Any) -> bool:
        return isinstance(value, self._real)


@contextmanager
def standing_in(
    callees: Collection[Callee],
    namespaces: Iterable[dict[str, Any]],
    answer: Substitute,
    builtins: Collection[type] = (),
) -> Iterator[None]:
    """Calls of `callees` go to `answer`, if they are found in those namespaces or in a library.

    Those that are reached in another way, as through a closure, run as they are.
    """
    owners = {id(one.owner) for one in callees if not isinstance(one.owner, ModuleType | None)}
    functions = {id(one.function) for one in callees if id(one.owner) not in owners}
    namespaces = list(namespaces)
    modules = [vars(sys.modules[name]) for name in (*_MODULES, *_LIBRARIES) if name in sys.modules]

    def is_wanted(value: Any) -> bool:
        bound = type(value).__name__.endswith("method") and getattr(value, "__self__", None)
        return id(value) in functions or id(value) in owners or id(bound) in owners

    swaps = {
        (id(holder), name): (holder, value, StandIn(value, answer))
        for holder in (*namespaces, *modules)
        for name, value in list(holder.items())
        if is_wanted(value)
    }
    for holder in namespaces:
        for kind in builtins if "__builtins__" in holder else ():
            if kind.__name__ not in holder:
                swaps[id(holder), kind.__name__] = holder, None, StandIn(kind, answer)
    try:
        for (_, name), (holder, _, stand_in) in swaps.items():
            holder[name] = stand_in
        yield
    finally:
        for (_, name), (holder, value, stand_in) in swaps.items():
            if holder.get(name) is stand_in and value is None:
                del holder[name]
            elif holder.get(name) is stand_in:
                holder[name] = value
