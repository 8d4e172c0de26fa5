"""Turn a skip that is written as a Python `if` into a gate, by experiment.

The toss is told to keep, and then to drop. If dropping gives what module calls would give by
returning zeros, or their input, they are gated. Replaying the real `if` later confirms it.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations, islice

from ....runtime.rows import Arrays
from ...reference.comparison import Comparison
from ..run.forward import Run
from ..run.locations import Place
from ..run.policy import ModuleCall, Outcome, Policy, Skip
from .probe import Probe, Trace, to_arrays

_OTHER: dict[Outcome, Outcome] = {"a": "b", "b": "a"}
# Of each size. Every group that is tried costs two passes.
_MOST_GROUPS = 15


def answer_tosses(probe: Probe, arrays: Arrays, policy: Policy) -> tuple[Policy, Trace]:
    """Give each toss the outcome under which more of the network runs."""
    run = probe.follow(arrays, policy)
    while waiting := [place for place in run.asked if place not in policy.answers]:
        line = [place for place in waiting if place.source == waiting[0].source]
        options = [
            replace(policy, answers={**policy.answers, **dict.fromkeys(line, outcome)})
            for outcome in _OTHER
        ]
        tried = [(option, probe.follow(arrays, option)) for option in options]
        policy, run = max(tried, key=lambda pair: len(pair[1].calls))
    return policy, probe.trace(arrays, policy)


def find_skips(
    probe: Probe, arrays: Arrays, policy: Policy, trace: Trace, comparison: Comparison
) -> dict[Place, Skip]:
    """The gate of each answered toss that has one."""
    steady = replace(policy, held=dict.fromkeys(trace.sites, "mean"))
    skips: dict[Place, Skip] = {}
    for place in [place for place in trace.run.asked if place not in trace.run.split]:
        drop = _OTHER[policy.answers[place]]
        dropped = probe.follow(arrays, replace(steady, answers={**policy.answers, place: drop}))
        for skip in _candidates(place, trace.run, dropped):
            gated = replace(steady, held={**steady.held, place: drop}, skips={place: skip})
            try:
                outputs = probe.call(arrays, gated)
            except Exception:
                continue  # The call's input and output do not have one shape.
            if comparison.mismatch(outputs, to_arrays(dropped.outputs)):
                continue
            # An earlier block may be all that makes it so, as one that ends in a ReLU is.
            together = replace(steady, skips={**skips, place: skip})
            if not skips or gates_hold(probe, arrays, together, comparison):
                skips[place] = skip
                break
    return skips


def gates_hold(probe: Probe, arrays: Arrays, policy: Policy, comparison: Comparison) -> bool:
    """Whether the real `if`s still drop. Pinning one that tests `self.training` stops it."""
    drops = {place: _OTHER[policy.answers[place]] for place in policy.skips}
    if not drops:
        return True
    real = replace(policy, answers={**policy.answers, **drops}, skips={})
    gated = replace(policy, held={**policy.held, **drops})
    return not comparison.mismatch(probe.call(arrays, real), probe.call(arrays, gated))


def skipped_draws(probe: Probe, arrays: Arrays, policy: Policy) -> dict[Place, set[Place]]:
    """For each gate: the draws that are not made when its real `if` drops."""
    if not policy.skips:
        return {}
    real = replace(policy, skips={})
    full = probe.follow(arrays, real).steps
    if all(step.nth == 1 or step in policy.skips for step in full if isinstance(step, Place)):
        return {}  # No draw's number can shift.
    skipped, kept = {}, _unnumbered(full)
    for place in policy.skips:
        answers = {**policy.answers, place: _OTHER[policy.answers[place]]}
        short = _unnumbered(probe.follow(arrays, replace(real, answers=answers)).steps)
        start = next((i for i, step in enumerate(short) if [step] != kept[i : i + 1]), len(short))
        end = start + len(kept) - len(short)
        if kept[:start] + kept[end:] == short:
            skipped[place] = {step for step in full[start:end] if isinstance(step, Place)}
    return skipped


def _unnumbered(steps: list[Place | str]) -> list[Place | str]:
    return [replace(step, nth=1) if isinstance(step, Place) else step for step in steps]


def _candidates(place: Place, kept: Run, dropped: Run) -> Iterator[Skip]:
    full, short = kept.calls, dropped.calls
    start = next((i for i, call in enumerate(short) if call != full[i]), len(short))
    missing = full[start : start + len(full) - len(short)]
    names = {call for call, _ in missing}
    outermost = [call for call, inside in missing if not names.intersection(inside)]
    groups: list[tuple[ModuleCall, ...]] = [(call,) for call in reversed(outermost)]
    owners: list[ModuleCall] = [call for call, _ in full if call[0] == place.module]
    if place.nth <= len(owners):
        groups.append((owners[place.nth - 1],))
    # One toss may skip several branches, as attention and then a feed-forward layer.
    for count in range(2, len(outermost) + 1):
        groups += islice(combinations(outermost, count), _MOST_GROUPS)
    for calls in groups:
        yield Skip(calls, "zeros")
        yield Skip(calls, "input")
