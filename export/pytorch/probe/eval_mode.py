"""Prove that the model in eval mode is one fixed function, or say which line prevents that."""

from collections.abc import Sequence
from dataclasses import replace

from ....errors import ExportError, StochasticModelError
from ....runtime.rows import Arrays
from ...options import split_sites
from ...reference.comparison import Comparison
from ...reference.trials import Trial
from ..run.draws import Draw, listing
from ..run.locations import Place, matching, site_names
from ..run.policy import Outcome, Policy
from .advice import advice, missed_by_eval
from .holding import Holds, find_holdable
from .lookups import Ranges
from .probe import Probe, Trace


class EvalMode:
    """The reference for the plain graph. Every run is probed, so no input goes unexamined."""

    def __init__(self, probe: Probe, strip: Sequence[str], always_on: Sequence[str] = ()) -> None:
        self.policy = Policy()
        self._stripped: dict[Place, str] = {}
        self._kept_on: dict[Draw, str] = {}
        # For each run: the ranges of the inputs that index a table.
        self.ranges: list[dict[str, Ranges]] = []
        # The patterns of `strip` that no draw in eval mode has answered to.
        self._unmatched = list(strip)
        self._probe, self._strip, self._always_on = probe, strip, always_on
        self._name = type(probe.network.model).__name__
        self._changed: dict[str, None] = {}
        self._squeezes: dict[Place, None] = {}

    @property
    def holds(self) -> Holds:
        """What the runs so far have had to hold."""
        stripped = tuple(self._stripped.values())
        return Holds(self.policy, stripped, dict(self._kept_on), tuple(self._unmatched))

    def __call__(self, arrays: Arrays) -> Arrays:
        trace = self._probe.trace(arrays, self.policy)
        if trace.draws:
            self._hold(arrays, trace)
            return self(arrays)
        if trace.unfrozen:
            place = trace.unfrozen[0]
            raise ExportError(
                f"{self._name} normalises with each batch's own statistics in eval mode, so a "
                f"row's answer would depend on its batch.\n  {place.owner}   {place.source}   "
                f"{place.code}\n{missed_by_eval(self._probe.network.model, place)}."
            )
        # These tosses steer nothing, but a trace must be told some outcome.
        answers: dict[Place, Outcome] = dict.fromkeys(trace.run.asked, "b")
        self.policy = replace(self.policy, answers={**self.policy.answers, **answers})
        self.ranges.append(trace.ranges)
        self._changed |= dict.fromkeys(trace.changed)
        self._squeezes |= dict.fromkeys(trace.squeezes)
        return trace.outputs

    def require_steady_axes(self, trials: Sequence[Trial]) -> None:
        def axes(trial: Trial) -> dict[str, int]:
            return {name: array.ndim for name, array in trial.expected.items()}

        if odd := next((trial for trial in trials if axes(trial) != axes(trials[0])), None):
            lines = "".join(f"  {p.owner}   {p.source}   {p.code}\n" for p in self._squeezes)
            raise ExportError(
                f"{self._name} returns other outputs or axes at {odd} than at {trials[0]}.\n{lines}"
                "Give each squeeze() the axis to remove, and return the same at every size."
            )

    def require_repeatable(self, trials: Sequence[Trial], comparison: Comparison) -> None:
        """Catch what the probe cannot see, and state that one call leaves for the next."""
        first, other = trials[0], trials[1]
        policy = self.policy if self.policy.held else None
        if comparison.mismatch(self._probe.call(first.inputs, policy), first.expected):
            raise StochasticModelError(
                f"{self._name} gives two answers to one input in eval mode, and no draw from "
                "torch, NumPy or Python explains it. Look in forward for another source of "
                "randomness, a global that it changes, or a write to its own weights."
            )
        if not self._changed:
            return
        try:
            self._probe.call(other.inputs, policy, restore=False)
            fault = comparison.mismatch(
                self._probe.call(first.inputs, policy, restore=False), first.expected
            )
            self._probe.state.fast_forward()
            fault = fault or comparison.mismatch(
                self._probe.call(first.inputs, policy), first.expected
            )
        except Exception as error:
            fault = f"{type(error).__name__}: {error}"
        finally:
            self._probe.state.restore()
        if fault:
            raise ExportError(
                f"{self._name} changes its own state in eval mode ({', '.join(self._changed)}), "
                f"and later calls then answer differently ({fault}). A graph has no memory. Change "
                "it only under `if self.training:`, or make it an input and an output."
            )

    def _hold(self, arrays: Arrays, trace: Trace) -> None:
        names = site_names(trace.sites)
        stripped, kept = split_sites(self._strip, self._always_on, lambda p: matching(p, names))
        chosen = stripped | kept
        holdable, means = find_holdable(self._probe, arrays, self.policy, trace)
        if refused := [d for d in trace.draws if d.place not in chosen or d not in holdable]:
            raise StochasticModelError(
                f"{self._name} is still random in eval mode, so its export would not be the "
                f"network you validated.\n{listing(refused, names)}\n"
                + advice(self._probe.network.model, refused, holdable, names)
            )
        self._unmatched = [p for p in self._unmatched if not matching(p, stripped)]
        self._stripped |= {place: names[place] for place in names if place in stripped}
        self._kept_on |= {draw: names[draw.place] for draw in trace.draws if draw.place in kept}
        held = [*self._stripped, *(draw.place for draw in self._kept_on)]
        self.policy = replace(
            self.policy, held=dict.fromkeys(held, "mean"), means={**self.policy.means, **means}
        )
