"""Whether the samples drawn have met the rare events, without which a zero spread is false."""

import math
from collections.abc import Collection, Sequence

import numpy as np

from ...errors import InputError
from ..bundle.manifest import Site
from .noise import BLOCK, Block, Ensemble, fixed_shape, is_dense


def _rarity(site: Site) -> float:
    """The probability of the site's rarer outcome."""
    return min(site.noise.rate, 1 - site.noise.rate) if site.noise.law == "bernoulli" else 0.5


def varied_gates(ensemble: Ensemble) -> set[int]:
    return {k for k, dropped in ensemble.gates.items() if dropped.any() and not dropped.all()}


def varies(ensemble: Ensemble) -> bool:
    """Whether any two of the ensemble's sub-networks differ."""
    if varied_gates(ensemble):
        return True
    masks = {k: site for k, site in enumerate(ensemble.sites) if site.kind == "mask"}
    if any(_rarity(site) * min(BLOCK, ensemble.samples) >= 1 for site in masks.values()):
        return True
    for index in range(-(-ensemble.samples // BLOCK)) if masks else ():
        block = Block(ensemble, index)
        for k, site in masks.items():
            values = block.dense(k) if is_dense(site) else block.table(site.noise).T
            if np.ptp(values, axis=0).any():
                return True
    return False


def too_few_samples(sites: Sequence[Site], samples: int, *, stratified: bool) -> InputError:
    def enough(site: Site) -> float:
        if site.kind == "gate" and stratified:
            return 1 / _rarity(site)
        # Nothing is certain here, so ask for 20 expected drops: none then has a chance of 2e-9.
        by_chance = 20 / (_rarity(site) * min(math.prod(fixed_shape(site)), BLOCK))
        certain = 1 / _rarity(site)
        return certain if certain <= BLOCK else by_chance

    needed = max(samples + 1, math.ceil(min(map(enough, sites))))
    return InputError(
        f"Nothing is dropped in any of these {samples} samples, so their spread would be a false "
        f"zero. Ask for at least {needed} samples."
    )


def unseen_risk(sites: Sequence[Site], seen_gates: Collection[int], samples: int) -> float:
    """The probability, in one sample, of a drop that `samples` draws cannot have accounted for."""
    risk = 0.0
    for k, site in enumerate(sites):
        rarity = _rarity(site)
        if site.kind == "gate":
            risk += 0 if k in seen_gates else rarity
        # Every unit drops in each block, or else (the rule of three) has by now, 19 times in 20.
        elif rarity * BLOCK < 1 and rarity * samples < 3:
            risk += rarity * math.prod(fixed_shape(site))
    return risk
