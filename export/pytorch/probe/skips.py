"""Turn a skip that is written as a Python `if` into a gate, by experiment.

The toss is told to keep, and then to drop. If dropping gives what one module call would give by
returning zeros, or its input, that call is gated. Replaying the real `if` later confirms it.
"""

from collections.abc import Iterator
from dataclasses import replace

from ....runtime.rows import Arrays
from ...reference.comparison import Comparison
from ..run.locations import Place
from ..run.policy import ModuleCall, Outcome, Policy, Skip
from .probe import Probe, Trace

_OTHER: dict[Outcome, Outcome] = {"a": "b", "b": "a"}


def answer_tosses(probe: Probe, arrays: Arrays, policy: Policy) -> tuple[Policy, Trace]:
    """Give each toss the outcome under which more of the network runs."""
    trace = probe.trace(arrays, policy)
    while waiting := [place for place in trace.run.asked if place not in policy.answers]:
        line = [place for place in waiting if place.source == waiting[0].source]
        options = [
            replace(policy, answers={**policy.answers, **dict.fromkeys(line, outcome)})
            for outcome in _OTHER
        ]
        tried = [(option, probe.trace(arrays, option)) for option in options]
        policy, trace = max(tried, key=lambda pair: len(pair[1].run.calls))
    return policy, trace


def find_skips(
    probe: Probe, arrays: Arrays, policy: Policy, trace: Trace, comparison: Comparison
) -> dict[Place, Skip]:
    """The gate of each answered toss that has one."""
    steady = replace(policy, held=dict.fromkeys(trace.sites, "mean"))
    skips = {}
    for place in trace.run.asked:
        drop = _OTHER[policy.answers[place]]
        dropped = probe.trace(arrays, replace(steady, answers={**policy.answers, place: drop}))
        for skip in _candidates(place, trace, dropped):
            gated = replace(steady, held={**steady.held, place: drop}, skips={place: skip})
            try:
                outputs = probe.call(arrays, gated)
            except Exception:
                continue  # The call's input and output do not have one shape.
            if not comparison.mismatch(outputs, dropped.outputs):
                skips[place] = skip
                break
    return skips


def _candidates(place: Place, kept: Trace, dropped: Trace) -> Iterator[Skip]:
    full, short = kept.run.calls, dropped.run.calls
    start = next((i for i, call in enumerate(short) if call != full[i]), len(short))
    missing = full[start : start + len(full) - len(short)]
    names = {call for call, _ in missing}
    outermost = [call for call, inside in missing if not names.intersection(inside)]
    for call in reversed(outermost):
        yield Skip(call, "zeros")
        yield Skip(call, "input")
    owners: list[ModuleCall] = [call for call, _ in full if call[0] == place.module]
    if place.nth <= len(owners):
        yield Skip(owners[place.nth - 1], "zeros")
        yield Skip(owners[place.nth - 1], "input")
