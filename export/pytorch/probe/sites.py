"""Find the sites of training mode, and the policy under which nothing else differs from eval."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice, product
from typing import get_args

from ....errors import UncertaintyUnavailableError
from ...reference.comparison import Comparison
from ...reference.original import UnknownSiteError
from ...reference.trials import Trial
from ..run.draws import Draw, listing, mean_of
from ..run.locations import Place, matching, site_names
from ..run.policy import Level, Line, Policy, Read
from .holding import Holds
from .probe import Probe, Trace
from .skips import answer_tosses, find_skips, gates_hold


@dataclass(frozen=True)
class Sites:
    policy: Policy
    draws: dict[Place, Draw]
    names: dict[Place, str]
    stripped: list[str]
    # Whether torch gave the plain network with every site held, and the noise that holds each.
    neutral_in_torch: bool
    neutrals: dict[Place, float | None]


def find_sites(probe: Probe, trial: Trial, comparison: Comparison, holds: Holds) -> Sites:
    """The model must be in training mode. What eval mode stripped stays held."""
    always_on = {draw.place for draw in holds.always_on}
    held = {place: level for place, level in holds.policy.held.items() if place not in always_on}
    base = replace(holds.policy, held=held, pinned=frozenset())
    search = _SiteSearch(probe, trial, comparison, base)
    lost = search.pin_what_changes_the_outputs()
    search.settle()
    # Only now, when no skip can hide a site by chance.
    if search.pin_what_hides(holds.always_on):
        search.settle()
    names = site_names(search.trace.sites | lost)
    stripped = _resolve(holds.unmatched, names) - always_on
    search.pin_unsampled(lost, stripped, names)
    search.pin_all_but_the_draws(stripped)
    search.release_the_scaling()
    return search.finish(stripped, names)


def _resolve(strip: Sequence[str], names: dict[Place, str]) -> set[Place]:
    for pattern in strip:
        if not matching(pattern, names):
            raise UnknownSiteError(pattern, names.values())
    return {place for pattern in strip for place in matching(pattern, names)}


class _SiteSearch:
    def __init__(self, probe: Probe, trial: Trial, comparison: Comparison, policy: Policy) -> None:
        self._probe, self._trial, self._comparison = probe, trial, comparison
        self.policy = policy
        self.trace: Trace
        # The lines of tosses that steer an `if` for which no gate was found.
        self._ungated: set[Line] = set()

    def pin_what_changes_the_outputs(self) -> dict[Place, Draw]:
        """Pin the reads under which the model fails or returns other things, such as a loss.

        Return the sites of eval mode's outputs that are lost that way.
        """
        whole = self._try(self.policy)
        if whole and self._has_eval_outputs(whole):
            self.trace = whole
            return {}
        # Every read is pinned, as it comes to light; then each is released if it can be.
        reads: list[Read] = []
        while found := self._probe.switched_reads(self._trial.inputs, self._pinning(*reads)):
            reads += found
        self.policy = self._pinning(*reads)
        self.trace = self._probe.trace(self._trial.inputs, self.policy)
        for read in reads:
            released = replace(self.policy, pinned=self._pinned - {read})
            trace = self._try(released)
            if trace and self._has_eval_outputs(trace):
                self.policy, self.trace = released, trace
        if whole is None:
            return {}
        wanted = self._trial.expected
        shared = [name for name in whole.reaching if name in wanted] or list(whole.reaching)
        reaching = set().union(*(whole.reaching[name] for name in shared[: len(wanted)]))
        return {
            d.place: d for d in whole.draws if d in reaching and d.place not in self.trace.sites
        }

    def pin_what_hides(self, always_on: Mapping[Draw, str]) -> bool:
        """Take eval mode's path to the sites that training mode skips, or draws at another rate.

        Return whether that changed anything. A path that loses a random skip is never taken.
        """
        before = self.policy
        skips = {*self.trace.run.asked, *(draw.place for draw in self._stuck(self.trace))}
        missing = always_on.keys() - set(self.trace.draws)
        tried: set[Read] = set()
        while missing and (waiting := [read for read in self.trace.run.reads if read not in tried]):
            tried.add(read := waiting[0])
            trace = self._try(self._pinning(read))
            if not trace or not skips <= trace.sites.keys():
                continue
            if (left := always_on.keys() - set(trace.draws)) < missing:
                self.policy, self.trace, missing = self._pinning(read), trace, left
        if lost := [draw for draw in always_on if draw in missing]:
            names = {draw.place: name for draw, name in always_on.items()}
            raise UncertaintyUnavailableError(
                "These sites are always on, but training mode does not draw them alike on the "
                f"example, and a spread without them would be too small:\n{listing(lost, names)}\n"
                "Draw them in both modes, and give an example that reaches them."
            )
        return self.policy != before

    def settle(self) -> None:
        """Answer the tosses that steer Python, and gate those that can be gated."""
        if self.trace.run.asked:
            self._gate()
        self._lift_python_draws()

    def _lift_python_draws(self) -> None:
        """Make sites of the numbers that Python draws or reads, on each line where that works."""
        tried: set[Line] = set()
        # A skipped branch may have hidden more such lines.
        while lines := {draw.place.file_line for draw in self._stuck(self.trace)} - tried:
            tried |= lines
            if not self._lift(lines) and len(lines) > 1:
                for line in sorted(lines):
                    self._lift({line})

    def _lift(self, lines: set[Line]) -> bool:
        before = self.policy, self.trace
        lifted = replace(self.policy, lifted=self.policy.lifted | lines, answers={}, skips={})
        # The model's own code may raise anything when a number is a tensor.
        with suppress(Exception):
            self.policy = lifted
            self._gate()
            found = {place.file_line for place in self.trace.sites}
            if lines <= found - {draw.place.file_line for draw in self._stuck(self.trace)}:
                return True
        self.policy, self.trace = before
        return False

    def _gate(self) -> None:
        inputs = self._trial.inputs
        self.policy, self.trace = answer_tosses(self._probe, inputs, self.policy)
        skips = find_skips(self._probe, inputs, self.policy, self.trace, self._comparison)
        self.policy = replace(self.policy, skips=skips)
        run = self.trace.run
        self._ungated |= {place.file_line for place in run.asked.keys() - skips.keys() - run.split}

    def pin_unsampled(
        self, lost: dict[Place, Draw], stripped: set[Place], names: dict[Place, str]
    ) -> None:
        """Take eval mode's path around sites that cannot be sampled, if the user stripped them."""
        stuck = self._stuck(self.trace)
        if left := [draw for draw in [*stuck, *lost.values()] if draw.place not in stripped]:
            raise _unsampled(left, names, self._ungated)
        wanted = self.trace.sites.keys() - stripped
        for read in self.trace.run.reads if stuck else ():
            trace = self._try(self._pinning(read))
            lines = {draw.place.source for draw in stuck}
            if trace and {draw.place.source for draw in self._stuck(trace)} < lines:
                self.policy, self.trace, stuck = self._pinning(read), trace, self._stuck(trace)
        if stuck or wanted - self.trace.sites.keys():
            raise UncertaintyUnavailableError(
                "A stripped site cannot be turned off apart from the others. Put it under an "
                "`if self.training:` of its own."
            )

    def pin_all_but_the_draws(self, stripped: set[Place]) -> None:
        wanted = {place: d for place, d in self.trace.sites.items() if place not in stripped}
        tried: set[Read] = set()

        def pin(*reads: Read) -> bool:
            trace = self._try(self._pinning(*reads))
            if not trace or not wanted.items() <= trace.sites.items() or self._stuck(trace):
                return False
            skips = {place: skip for place, skip in self.policy.skips.items() if place in wanted}
            pinned = replace(self._pinning(*reads), skips=skips)
            if not gates_hold(self._probe, self._trial.inputs, pinned, self._comparison):
                return False
            self.policy, self.trace = self._pinning(*reads), trace
            return True

        while waiting := [read for read in self.trace.run.reads if read not in tried]:
            # A file's reads, such as those of a normalisation layer, mostly go together.
            group = [read for read in waiting if read[0] == waiting[0][0]]
            tried.update(group)
            if not pin(*group) and len(group) > 1:
                for read in group:
                    pin(read)
        skips = {place: s for place, s in self.policy.skips.items() if place in self.trace.sites}
        self.policy = replace(self.policy, skips=skips)

    def release_the_scaling(self) -> None:
        """Unpin a line that scales a branch by its rate, in one mode, apart from the toss's line.

        Such a line changes the outputs, and yet training mode's mean is the plain network with it.
        """
        if not any(draw.is_toss and not draw.layer for draw in self.trace.sites.values()):
            return
        for read in sorted(self._pinned):
            before = self.policy, self.trace
            released = replace(self.policy, pinned=self._pinned - {read})
            # The model's own code may raise anything on a path that it never takes.
            with suppress(Exception):
                outputs = self._probe.call(self._trial.inputs, replace(released, skips={}))
                if self._comparison.mismatch(outputs, self.trace.outputs) and (
                    trace := self._try(released)
                ):
                    self.policy = released
                    if trace.sites == self.trace.sites and self._neutral_levels():
                        self.trace = trace
                        continue
            self.policy, self.trace = before

    def finish(self, stripped: set[Place], names: dict[Place, str]) -> Sites:
        sites = self.trace.sites
        names = site_names(sites) | names
        levels = self._neutral_levels()
        opaque = any(draw in self.trace.nonlinear and not draw.is_toss for draw in sites.values())
        if levels is None and (not opaque or stripped & sites.keys() or self.trace.changed):
            lines = "\n".join(f"  {Place('', *read).source}" for read in self.trace.run.reads)
            raise UncertaintyUnavailableError(
                "Training mode differs from eval mode by more than its noise: with every draw set "
                "to its mean, or to no drop, it is not the plain network. A spread around it would "
                f"describe another model. Compare the two modes where they part:\n{lines}"
            )
        held = {place: level for place, level in (levels or {}).items() if place in stripped}
        draws = {place: draw for place, draw in sites.items() if place not in stripped}
        return Sites(
            policy=replace(self.policy, held={**self.policy.held, **held}),
            draws=draws,
            names=names,
            stripped=[name for place, name in names.items() if place in stripped],
            neutral_in_torch=levels is not None,
            neutrals={p: self._neutral(d, levels[p]) if levels else None for p, d in draws.items()},
        )

    def _neutral_levels(self) -> dict[Place, Level] | None:
        """Levels at which training mode is the plain network. Tosses on one line share theirs."""
        sites = self.trace.sites
        tosses = [place for place, draw in sites.items() if draw.is_toss and not draw.layer]
        lines = list(dict.fromkeys(place.source for place in tosses))
        answered = {place.source: answer for place, answer in self.policy.answers.items()}
        kept = tuple(answered.get(line, "mean") for line in lines)
        choices = [*islice(product(get_args(Level), repeat=len(lines)), 81), kept]
        for choice in dict.fromkeys(choices):
            levels: dict[Place, Level] = dict.fromkeys(sites, "mean")
            levels |= {place: choice[lines.index(place.source)] for place in tosses}
            held = replace(self.policy, held={**self.policy.held, **levels})
            outputs = self._probe.call(self._trial.inputs, held)
            if not self._comparison.mismatch(outputs, self._trial.expected):
                return levels
        return None

    def _neutral(self, draw: Draw, level: Level) -> float | None:
        assert draw.noise is not None
        if draw.layer:
            return draw.neutral
        if draw.place in self.policy.means:
            return None
        if level != "mean":
            return getattr(draw.noise, level)
        return None if draw in self.trace.selecting else mean_of(draw.noise)

    def _stuck(self, trace: Trace) -> list[Draw]:
        """The sites that the sampler cannot take as inputs."""
        uses = Counter(draw.place for draw in trace.draws)
        data = set().union(*trace.reaching.values())
        return [
            draw
            for place, draw in trace.sites.items()
            if draw.noise is None
            or uses[place] > 1
            or (draw in trace.steering and draw not in data)
            or (place in trace.run.asked and place not in self.policy.skips)
        ]

    @property
    def _pinned(self) -> frozenset[Read]:
        return self.policy.pinned or frozenset()

    def _pinning(self, *reads: Read) -> Policy:
        return replace(self.policy, pinned=self._pinned | set(reads))

    def _try(self, policy: Policy) -> Trace | None:
        try:
            return self._probe.trace(self._trial.inputs, replace(policy, skips={}))
        except Exception:
            return None  # The model's own code may raise anything on a path that it never takes.

    def _has_eval_outputs(self, trace: Trace) -> bool:
        shapes = [{n: a.shape for n, a in o.items()} for o in (trace.outputs, self._trial.expected)]
        return shapes[0] == shapes[1]


def _unsampled(
    draws: Sequence[Draw], names: dict[Place, str], ungated: set[Line]
) -> UncertaintyUnavailableError:
    owners = " ".join(f"--strip {name}" for name in dict.fromkeys(d.place.owner for d in draws))
    if len(draws) < 5:
        owners = " ".join(f"--strip {names[draw.place]}" for draw in draws)
    lines = dict.fromkeys(draw.place.source for draw in draws if draw.place.file_line in ungated)
    cause = (
        f"The `if` that the draw at {', '.join(lines)} decides does more than skip calls of "
        "modules: dropping is not the same as their giving zeros, or their input. An activation "
        "inside the `if` does that, as in relu(x + f(x)) where x can be negative. Move such a "
        "step out of the `if`, or put all that is skipped in a module which the `if` calls.\n"
    )
    return UncertaintyUnavailableError(
        "These sites cannot be sampled, and a spread without them would be too small:\n"
        f"{listing(draws, names)}\n{cause if lines else ''}"
        "Write a skip with dropserve.models.StochasticDepth, or export "
        f"with {owners} to sample the other sites alone."
    )
