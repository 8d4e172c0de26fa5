"""Prove that the model in eval mode is one fixed function, or say which line prevents that."""

from collections.abc import Sequence
from dataclasses import replace

from ....errors import ExportError, StochasticModelError
from ....runtime.rows import Arrays
from ...reference.comparison import Comparison
from ...reference.trials import Trial
from ..run.draws import Draw, listing
from ..run.locations import Place, matching, site_names
from ..run.policy import Outcome, Policy
from ..run.private_copy import all_modules
from .lookups import Ranges
from .probe import Probe, Trace

_MISSED = {
    True: "eval() did not reach that module. Register it as a child (nn.ModuleList, not a list), "
    "and call super().train(mode) in any train() of your own",
    False: "Pass training=self.training there",
}


class EvalMode:
    """The reference for the plain graph. Every run is probed, so no input goes unexamined."""

    def __init__(self, probe: Probe, strip: Sequence[str]) -> None:
        self.policy = Policy()
        self.stripped: dict[Place, str] = {}
        # For each run: the ranges of the inputs that index a table.
        self.ranges: list[dict[str, Ranges]] = []
        # The patterns of `strip` that no draw in eval mode has answered to.
        self.unmatched = list(strip)
        self._probe, self._strip = probe, strip
        self._name = type(probe.network.model).__name__
        self._changed: dict[str, None] = {}
        self._squeezes: dict[Place, None] = {}

    def __call__(self, arrays: Arrays) -> Arrays:
        trace = self._probe.trace(arrays, self.policy)
        if trace.draws:
            self._hold(trace)
            return self(arrays)
        if trace.unfrozen:
            place = trace.unfrozen[0]
            raise ExportError(
                f"{self._name} normalises with each batch's own statistics in eval mode, so a "
                f"row's answer would depend on its batch.\n  {place.owner}   {place.source}   "
                f"{place.code}\n{self._missed(place)}."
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

    def _hold(self, trace: Trace) -> None:
        names = site_names(trace.sites)
        chosen: set[Place] = set()
        for pattern in self._strip:
            found = matching(pattern, names)
            chosen |= found
            if found and pattern in self.unmatched:
                self.unmatched.remove(pattern)
        refused = [d for d in trace.draws if d.place not in chosen or not _can_hold(d, trace)]
        if refused:
            raise StochasticModelError(
                f"{self._name} is still random in eval mode, so its export would not be the "
                f"network you validated.\n{listing(refused, names)}\n"
                + self._fix(refused, trace, names)
            )
        self.stripped |= {place: names[place] for place in names if place in chosen}
        self.policy = replace(self.policy, held=dict.fromkeys(self.stripped, "mean"))

    def _fix(self, draws: Sequence[Draw], trace: Trace, names: dict[Place, str]) -> str:
        fixes = [self._advice(draw) for draw in draws]
        advice = ". ".join(list(dict.fromkeys(fixes))[:3])
        if not all(_can_hold(draw, trace) for draw in draws):
            return f"{advice}. --strip cannot help, as this draw has no mean to replace it with."
        sites = list(dict.fromkeys(names[draw.place] for draw in draws))
        flags = " ".join(f"--strip {site}" for site in sites) if len(sites) < 5 else "--strip '*'"
        return f"{advice}, or export with {flags}."

    def _advice(self, draw: Draw) -> str:
        if self._is_training(draw.place):
            return self._missed(draw.place)
        if draw.operator == "attention dropout":
            return "Pass dropout_p=p if self.training else 0.0 there"
        return self._missed(draw.place) if draw.layer else "Draw only under `if self.training:`"

    def _is_training(self, place: Place) -> bool:
        return dict(all_modules(self._probe.network.model))[place.module].training

    def _missed(self, place: Place) -> str:
        return _MISSED[self._is_training(place)]


def _can_hold(draw: Draw, trace: Trace) -> bool:
    if draw.noise is None or (draw in trace.steering and draw in trace.run.asked.values()):
        return False
    reaches = any(draw in draws for draws in trace.reaching.values())
    return draw.layer or (reaches and draw not in trace.nonlinear)
