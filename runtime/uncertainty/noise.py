"""The one place where randomness enters: a seed, turned into stratified noise for every site.

Gates are a Latin hypercube over the whole ensemble. Masks are one over each block of 32 samples:
a block has a table of stratified patterns, and each unit picks one by a random key. Each sample's
column of that table is an even grid over the distribution, so one sample's units are independent
draws from it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist

import numpy as np

from ..bundle.manifest import Noise, Site

BLOCK = 32
PATTERNS = 4096
# A position on a dynamic axis takes one key for each of its two digits in this base, so a unit's
# key does not depend on the length of the axis.
STEPS = 1024

_GATES, _TABLE, _KEYS = range(3)


def is_dense(site: Site) -> bool:
    """Whether the site's noise is passed whole. If not, the graph expands it from the table."""
    return None not in site.shape and math.prod(fixed_shape(site)) <= PATTERNS


def fixed_shape(site: Site) -> tuple[int, ...]:
    return tuple(size or 1 for size in site.shape)


@dataclass(frozen=True, eq=False)
class Ensemble:
    """The sub-networks that a seed names. Each `part` of one seed is independent of the others."""

    sites: Sequence[Site]
    samples: int
    seed: int
    part: int = 0

    def generator(self, *stream: int) -> np.random.Generator:
        key = np.random.SeedSequence(self.seed, spawn_key=(self.part, *stream))
        return np.random.default_rng(key)

    @cached_property
    def gates(self) -> dict[int, np.ndarray]:
        """For each gate, by its place among the sites: which samples drop it."""
        rates = {k: site.noise.rate for k, site in enumerate(self.sites) if site.kind == "gate"}
        if not rates:
            return {}
        random = self.generator(_GATES)
        strata = random.permuted(np.tile(np.arange(self.samples), (len(rates), 1)), axis=1)
        uniform = (strata + random.random((len(rates), 1))) / self.samples
        return {k: row < rate for row, (k, rate) in zip(uniform, rates.items(), strict=True)}

    def values(self, k: int, sample: int, shape: Sequence[int]) -> np.ndarray:
        """What site `k` draws for one row of one sample: the reference for the graph's own work."""
        noise = self.sites[k].noise
        if k in self.gates:
            return np.full(shape, noise.a if self.gates[k][sample] else noise.b, np.float32)
        block = Block(self, sample // BLOCK)
        keys, steps = block.keys(k)
        dynamic = [axis for axis, size in enumerate(self.sites[k].shape) if size is None]
        for axis, (low, high) in zip(dynamic, steps, strict=True):
            place = np.arange(shape[axis]).reshape(-1, *[1] * (len(shape) - axis - 1))
            keys = keys - low[place % STEPS] - high[place // STEPS % STEPS]
        return block.table(noise)[keys % block.patterns, sample % BLOCK].reshape(shape)


class Block:
    """The masks of up to 32 consecutive samples."""

    def __init__(self, ensemble: Ensemble, index: int) -> None:
        self._ensemble, self._index = ensemble, index
        self._tables: dict[Noise, np.ndarray] = {}
        self._grids: dict[Noise, np.ndarray] = {}
        self._size = min(BLOCK, ensemble.samples - index * BLOCK)
        self._groups = -(-PATTERNS // self._size)
        self.patterns = self._groups * self._size
        random = ensemble.generator(_TABLE, index)
        self._orders = random.permuted(np.tile(np.arange(self._size), (self._groups, 1)), axis=1)
        self._offset = random.uniform(1e-9, 1 - 1e-9)

    def table(self, noise: Noise) -> np.ndarray:
        """The values of every pattern, as [patterns, samples]."""
        if noise not in self._tables:
            self._tables[noise] = self._patterns(noise, np.arange(self.patterns))
        return self._tables[noise]

    def _patterns(self, noise: Noise, keys: np.ndarray) -> np.ndarray:
        """A pattern is one rotation of one shuffled order of the strata. With every rotation in
        the table, each sample meets each stratum equally often."""
        if noise not in self._grids:
            grid = quantiles(noise, (np.arange(self.patterns) + self._offset) / self.patterns)
            # Twice over, so that a rotation needs no remainder.
            self._grids[noise] = np.tile(grid.astype(np.float32), 2)
        # A key is `rotation * groups + group`, and a stratum spans `groups` places of the grid.
        strata = (self._orders * self._groups).take(keys % self._groups, axis=0)
        return self._grids[noise].take(strata + keys[..., None])

    def keys(self, k: int) -> tuple[np.ndarray, np.ndarray]:
        """The keys of a site's fixed axes, and those of each dynamic axis's two digits."""
        site = self._ensemble.sites[k]
        random = self._ensemble.generator(_KEYS, self._index, k)
        return (
            random.integers(self.patterns, size=fixed_shape(site), dtype=np.int32),
            random.integers(self.patterns, size=(site.shape.count(None), 2, STEPS), dtype=np.int32),
        )

    def dense(self, k: int) -> np.ndarray:
        """A small site's values, as [samples, *shape]."""
        return np.moveaxis(self._patterns(self._ensemble.sites[k].noise, self.keys(k)[0]), -1, 0)


def quantiles(noise: Noise, grid: np.ndarray) -> np.ndarray:
    if noise.law == "bernoulli":
        return np.where(grid < noise.rate, noise.a, noise.b)
    if noise.law == "uniform":
        return noise.a + (noise.b - noise.a) * grid
    return noise.a + noise.b * np.array(list(map(NormalDist().inv_cdf, grid.tolist())))
