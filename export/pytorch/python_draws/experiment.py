"""Decide by experiment whether a draw whose value reached Python can matter.

It does, unless its value is only ever tested or logged, and the pass asks the same of torch, gives
the same outputs and leaves the same state whichever way each test is forced.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ..run.draws import Draw
from .spied_run import ForcedTests, Setting

# Up to this many combinations of answers, all are tried.
_PATHS = 32


@dataclass(frozen=True)
class Observation:
    # All that a pass did. None where it failed, or lost track of a draw.
    effects: Any
    decisions: tuple[bool, ...] = ()


# A pass: with a plan or with no spies; whether it follows an earlier call; whether casts are spied.
type Observe = Callable[[Setting, ForcedTests | None, bool, bool], Observation]


def draws_that_matter(
    draws: Collection[Draw], generators: Sequence[Any], observe: Observe, *, thorough: bool
) -> set[Draw]:
    """Unless `thorough`, all tests are only forced the one way, and then the other."""
    lines = {draw.place.source for draw in draws}

    def matters(spied: set[str]) -> bool:
        setting = Setting(lines - spied, generators)
        # A stand-in for `float` is no type, so it is used only where a pass fails without it.
        return not any(_is_idle(setting, observe, casts, thorough) for casts in (False, True))

    if not lines or not matters(lines):
        return set()
    blamed = {line for line in lines if len(lines) == 1 or matters({line})}
    if not blamed or (blamed != lines and matters(lines - blamed)):
        blamed = lines
    return {draw for draw in draws if draw.place.source in blamed}


def _is_idle(setting: Setting, observe: Observe, casts: bool, thorough: bool) -> bool:
    # A second call shows a draw that the first one stored.
    expected = observe(setting, None, True, False).effects
    count = 0
    for plan in ForcedTests(rest=False), ForcedTests(rest=True):
        seen = observe(setting, plan, True, casts)
        if seen.effects is None or seen.effects != expected:
            return False
        count = max(count, len(seen.decisions))
        if not count:
            return True
    if not thorough:
        return True
    expected = observe(setting, None, False, False).effects
    waiting = deque([ForcedTests()])
    for _ in range(_PATHS):
        plan = waiting.popleft()
        seen = observe(setting, plan, False, casts)
        if seen.effects != expected:
            return False
        turns = range(len(plan.first), len(seen.decisions))
        waiting.extend(ForcedTests((*seen.decisions[:turn], True)) for turn in turns)
        if not waiting:
            return True
    plans = _each_and_every_count(count // 2)
    return all(observe(setting, plan, False, casts).effects == expected for plan in plans)


def _each_and_every_count(tests: int) -> Iterator[ForcedTests]:
    for turn in range(tests):
        yield ForcedTests((False,) * turn + (True,), rest=False)
        yield ForcedTests((True,) * turn + (False,), rest=True)
        yield ForcedTests((True,) * turn, rest=False)
