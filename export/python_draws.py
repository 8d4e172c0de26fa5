"""See the draws that torch cannot (Python's, NumPy's, the clock's), and whether they matter.

Such a value is a plain number, so it is followed through the bytecode of the frame that got it.
It is harmless only if it ends in a variable that is never read, in a log, or nowhere.
"""

import _random
import dis
import gc
import os
import pickle
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from functools import cache
from types import CodeType, FrameType
from typing import Any

import numpy as np

from .draws import Draw
from .places import Places, callers, is_standard, is_users

_CLOCKS = {
    *("time", "time_ns", "perf_counter", "perf_counter_ns", "monotonic", "monotonic_ns"),
    *("process_time", "now", "utcnow", "today"),
}
# Draws made inside these serve the interpreter, not the model.
_BYSTANDERS = ("importlib", "_frozen_importlib", "logging", "warnings", "threading", "tempfile")
_ESCAPES = ("JUMP_IF", "FOR_ITER", "STORE_", "YIELD", "RAISE", "MATCH_")


def numpy_generators() -> list[Any]:
    kinds = np.random.BitGenerator
    return [found for found in gc.get_objects() if issubclass(type(found), kinds)]


def fingerprints(generators: Sequence[Any]) -> list[bytes]:
    # The legacy interface keeps one normal draw in hand, outside its bit generator.
    spare = pickle.dumps(np.random.get_state(legacy=False)["gauss"])
    return [pickle.dumps(generator.state) + spare for generator in generators]


class PythonWatch:
    """NumPy's methods raise no profile event, so `generators` are compared after every call."""

    def __init__(self, places: Places, generators: Sequence[Any] = ()) -> None:
        self.draws: list[Draw] = []
        self._used: set[Draw] = set()
        self._attributes: dict[str, set[Draw]] = defaultdict(set)
        self._codes: set[CodeType] = set()
        # By identity, the globals of the user's code that mentions `len`.
        self.namespaces: dict[int, dict[str, Any]] = {}
        self._places, self._generators = places, generators
        self._states = fingerprints(generators) if generators else []

    @property
    def used(self) -> set[Draw]:
        read = {name for code in self._codes for name in _attributes_read(code)}
        return self._used.union(
            *(draws for name, draws in self._attributes.items() if name in read)
        )

    @contextmanager
    def watching(self) -> Iterator[None]:
        tracer, profiler = sys.gettrace(), sys.getprofile()
        sys.settrace(self._on_call)
        sys.setprofile(self._on_profile)
        try:
            yield
        finally:
            sys.setprofile(profiler)
            sys.settrace(tracer)

    def follow(self, draws: set[Draw], frame: FrameType | None) -> None:
        """A value made from `draws` is about to reach the innermost frame of the user's."""
        user = next((f for f in callers(frame) if is_users(f.f_code.co_filename)), None)
        if user is None:
            self._used |= draws
            return
        follower = self._follower(user)
        follower.hot |= draws
        code = user.f_code
        # These two draw into a value that already exists.
        follower.called |= "shuffle" in code.co_names or ("out",) in code.co_consts
        if "JUMP_IF" in _instructions(code)[user.f_lasti].opname:
            follower.step(user)  # The test of an `if` is itself what reads the value.

    def _follower(self, frame: FrameType) -> _Follower:
        if not isinstance(frame.f_trace, _Follower):
            frame.f_trace = _Follower(self)
            frame.f_trace_opcodes = True
        return frame.f_trace

    def _on_call(self, frame: FrameType, event: str, arg: Any) -> Any:
        if not is_users(frame.f_code.co_filename):
            return None
        self._codes.add(frame.f_code)
        if "len" in frame.f_code.co_names:
            self.namespaces[id(frame.f_globals)] = frame.f_globals
        return self._follower(frame) if self._generators else None

    def _on_profile(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call":
            owner = getattr(function, "__self__", None)
            if isinstance(owner, _random.Random) and function.__name__ in ("random", "getrandbits"):
                self._found("Python's random", frame)
            elif function is os.urandom:
                self._found("the system's entropy", frame)
            elif (owner is time or owner is datetime) and function.__name__ in _CLOCKS:
                if is_users(frame.f_code.co_filename):
                    self._found("the clock", frame)
            elif function is print and isinstance(frame.f_trace, _Follower):
                frame.f_trace.hot.clear()
        elif event == "call" and frame.f_globals.get("__name__") == "logging":
            follower = frame.f_back and frame.f_back.f_trace
            if isinstance(follower, _Follower):
                follower.hot.clear()

    def _found(self, operator: str, frame: FrameType) -> None:
        stack = list(callers(frame))
        if any(f.f_globals.get("__name__", "").startswith(_BYSTANDERS) for f in stack):
            return
        origin = next((f for f in stack if not is_standard(f.f_code.co_filename)), None)
        if origin is None or not is_users(origin.f_code.co_filename):
            return
        pending = getattr(origin.f_trace, "hot", ())
        if not any(draw.operator == operator for draw in pending):
            self.draws.append(Draw(self._places.next(origin, in_torch=False), operator))
            self.follow({self.draws[-1]}, origin)

    def _check_generators(self, frame: FrameType) -> None:
        states = fingerprints(self._generators)
        if states != self._states:
            self._states = states
            self._found("NumPy's random", frame)


class _Follower:
    """Traces one frame. `hot` holds the draws that the statement being run has touched."""

    def __init__(self, watch: PythonWatch) -> None:
        self.hot: set[Draw] = set()
        self.called = False
        self._watch = watch
        self._locals: dict[str, set[Draw]] = {}
        self._last = ""

    def __call__(self, frame: FrameType, event: str, arg: Any) -> _Follower:
        if event == "opcode":
            if self._watch._generators and self._last.startswith(("CALL", "PRECALL")):
                self._watch._check_generators(frame)
            self.step(frame)
        elif event == "return" and self.hot:
            caller = frame.f_back
            if caller and is_users(caller.f_code.co_filename):
                self._watch.follow(self.hot, caller)
            else:
                self._watch._used |= self.hot
        return self

    def step(self, frame: FrameType) -> None:
        instructions = _instructions(frame.f_code)
        instruction = instructions[frame.f_lasti]
        name, operand = instruction.opname, instruction.argval
        names = operand if isinstance(operand, tuple) else (operand,)
        if self._last.startswith("STORE_FAST") and not name.startswith("STORE_FAST"):
            self._end_statement()
        self._last = name
        if name.startswith("STORE_FAST"):
            stored = names[:1] if name.endswith("LOAD_FAST") else names
            self._locals |= {variable: set(self.hot) for variable in stored}
            if name.endswith("LOAD_FAST"):
                self.hot, self._last = set(self._locals.get(names[1], ())), ""
        elif name.startswith("LOAD_FAST"):
            self.hot = self.hot.union(*(self._locals.get(variable, ()) for variable in names))
        elif not self.hot:
            return
        elif name.startswith("CALL"):
            self.called = True
        elif name == "STORE_ATTR":
            self._watch._attributes[operand] |= self.hot
            self._end_statement()
        elif name == "POP_TOP" or any(escape in name for escape in _ESCAPES):
            # A call whose result is thrown away was made for its effect.
            harmless = not self.called if name == "POP_TOP" else _is_overruled(frame, instruction)
            if not harmless:
                self._watch._used |= self.hot
            self._end_statement()

    def _end_statement(self) -> None:
        self.hot, self.called = set(), False


@cache
def _instructions(code: CodeType) -> dict[int, dis.Instruction]:
    """By offset. A prefix or an inline cache counts as the instruction that it belongs to."""
    real = [found for found in dis.get_instructions(code) if found.opname != "EXTENDED_ARG"]
    starts = {found.offset: found for found in dis.get_instructions(code)}
    table = {}
    for offset in range(0, len(code.co_code), 2):
        if offset in starts:
            current = next(found for found in real if found.offset >= offset)
        table[offset] = current
    return table


@cache
def _attributes_read(code: CodeType) -> set[str]:
    loads = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST")  # A constant may be getattr's argument.
    return {str(found.argval) for found in dis.get_instructions(code) if found.opname in loads}


def _is_overruled(frame: FrameType, jump: dis.Instruction) -> bool:
    """Whether this is the test of `draw` in `if draw and self.flag`, with the flag off."""
    if "JUMP_IF" not in jump.opname:
        return False
    skipped = ("TO_BOOL", "NOT_TAKEN", "EXTENDED_ARG")
    following = [
        found
        for found in dis.get_instructions(frame.f_code)
        if found.offset > jump.offset and found.opname not in skipped
    ]
    if len(following) < 3:
        return False
    owner, flag, test = following[:3]
    return (
        owner.opname.startswith("LOAD_FAST")
        and flag.opname == "LOAD_ATTR"
        and test.opname.endswith("IF_FALSE")
        and test.argval == jump.argval
        and getattr(frame.f_locals.get(owner.argval), flag.argval, None) is False
    )
