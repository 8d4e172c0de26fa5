"""Which of eval mode's draws have a mean to be held at, and which the user had held."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from ....runtime.rows import Arrays
from ..run.draws import Draw
from ..run.forward import run
from ..run.locations import Place, Places
from ..run.means import MeanFinder, StepMeans
from ..run.policy import Level, Policy
from .lookups import Lookups
from .probe import Probe, Trace
from .taint import Taint


@dataclass(frozen=True)
class Holds:
    """What it took to make eval mode one fixed function."""

    policy: Policy
    stripped: tuple[str, ...]
    # With their names.
    always_on: Mapping[Draw, str]
    # The patterns of `--strip` that no draw in eval mode has answered to.
    unmatched: tuple[str, ...]


def find_holdable(
    probe: Probe, arrays: Arrays, policy: Policy, trace: Trace
) -> tuple[set[Draw], dict[Place, StepMeans]]:
    """The draws that have a mean, and the means of those whose mask is not linear in them."""
    reaching = set().union(*trace.reaching.values())
    known = [d for d in trace.draws if d.noise and d.place not in trace.run.asked]
    simple = {d for d in known if d.layer or (d in reaching and d not in trace.nonlinear)}
    curved = {d.place: d for d in reaching.intersection(known) - simple - trace.steering}
    others: dict[Place, Level] = {draw.place: "mean" for draw in simple}
    held = replace(policy, held={**policy.held, **others})
    means = _find_means(probe, arrays, held, curved) if curved else {}
    return simple | {curved[place] for place in means}, means


def _find_means(
    probe: Probe, arrays: Arrays, policy: Policy, places: Collection[Place]
) -> dict[Place, StepMeans]:
    tensors, counter = probe.network.tensors(arrays), Places()
    taint = Taint(counter, Lookups({}, []), lambda draws: None)
    taint.add_inputs(tensors)
    finder = MeanFinder(places, taint.is_data)

    try:
        with taint, finder:
            run(probe.network, tensors, policy, finder.supply, counter)
    finally:
        probe.state.restore()
    return dict(finder.means)
