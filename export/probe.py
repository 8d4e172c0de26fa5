"""Run the network eagerly, and record every draw that can reach an output."""

import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..runtime.noise import quantiles
from ..runtime.rows import Arrays
from .comparison import largest_difference
from .draws import Draw
from .lookups import Lookups, Ranges
from .network import Network
from .places import Place, Places
from .policy import Policy, Read
from .python_draws import PythonWatch, fingerprints, numpy_generators
from .running import Run, run
from .state import Snapshot
from .taint import Taint
from .training_mode import answering_reads


@dataclass(frozen=True)
class Trace:
    outputs: Arrays
    run: Run
    # The draws that reach an output or steer Python, in order; and those that reach each output.
    draws: list[Draw]
    reaching: dict[str, set[Draw]]
    steering: set[Draw]
    nonlinear: set[Draw]
    selecting: set[Draw]
    unfrozen: list[Place]
    squeezes: list[Place]
    ranges: dict[str, Ranges]
    # The attributes that the pass changed.
    changed: list[str]

    @property
    def sites(self) -> dict[Place, Draw]:
        """Those draws, and the tosses that were answered for a Python `if`."""
        return {draw.place: draw for draw in self.draws} | self.run.asked


class Probe:
    """Each run starts from the state that the network had at the last `remember`."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self.namespaces: dict[int, dict[str, Any]] = {}
        self._generators = numpy_generators()
        self.remember()

    def remember(self) -> None:
        self.state = Snapshot(self.network.model)

    def trace(self, arrays: Arrays, policy: Policy) -> Trace:
        before = fingerprints(self._generators)
        trace = self._trace(arrays, policy, [])
        after = fingerprints(self._generators)
        moved = [
            g for g, old, new in zip(self._generators, before, after, strict=True) if old != new
        ]
        return self._trace(arrays, policy, moved) if moved else trace

    def call(self, arrays: Arrays, policy: Policy | None = None, *, restore: bool = True) -> Arrays:
        """The outputs alone. Without a policy, the model meets torch with nothing between."""
        tensors = self.network.tensors(arrays)
        try:
            if policy is None:
                return to_arrays(self.network(*tensors))
            return to_arrays(run(self.network, tensors, policy, _steady_noise, Places()).outputs)
        finally:
            if restore:
                self.state.restore()

    def switched_reads(self, arrays: Arrays, policy: Policy) -> list[Read]:
        """The reads of `self.training` that hear "yes", up to any point of failure."""
        with answering_reads(policy.pinned) as reads, suppress(Exception):
            self.call(arrays)
        return list(reads)

    def rounding(self, arrays: Arrays, policy: Policy) -> dict[str, float]:
        """How far each output moves when every weight moves by about one last place."""
        before = self.call(arrays, policy)
        weights = [w for w in self.network.parameters() if w.is_floating_point()]
        originals = [weight.data for weight in weights]
        try:
            for weight in weights:
                last_place = torch.finfo(weight.dtype).eps
                weight.data = weight.data * (1 + last_place * torch.randn_like(weight))
            after = self.call(arrays, policy)
        finally:
            for weight, original in zip(weights, originals, strict=True):
                weight.data = original
        return {n: largest_difference({n: after[n]}, {n: before[n]}) for n in before}

    def _trace(self, arrays: Arrays, policy: Policy, generators: Sequence[Any]) -> Trace:
        places = Places()
        python = PythonWatch(places, generators)
        tensors = self.network.tensors(arrays)
        lookups = Lookups({name: arrays[name] for name in self.network.example}, tensors)
        taint = Taint(places, python, lookups)
        taint.add_inputs(tensors)

        def marked(draw: Draw, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
            noise = _steady_noise(draw, shape, dtype)
            taint.add_draw(draw, [noise])
            return noise

        try:
            with taint, python.watching():
                result = run(self.network, tensors, policy, marked, places, taint.escape)
            outputs, changed = to_arrays(result.outputs), self.state.changed()
        finally:
            self.state.restore()
        self.namespaces |= python.namespaces
        reaching = {name: taint.draws_in([tensor]) for name, tensor in result.outputs.items()}
        steering = python.used
        live = steering.union(*reaching.values())
        return Trace(
            outputs=outputs,
            run=result,
            draws=[draw for draw in taint.draws + python.draws if draw in live],
            reaching=reaching,
            steering=steering,
            nonlinear=taint.nonlinear,
            selecting=taint.selecting,
            unfrozen=taint.unfrozen,
            squeezes=taint.squeezes,
            ranges=lookups.ranges(),
            changed=changed,
        )


def to_arrays(outputs: dict[str, torch.Tensor]) -> Arrays:
    return {name: tensor.detach().numpy().copy() for name, tensor in outputs.items()}


def _steady_noise(draw: Draw, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """The same values for a site in every run, whatever is drawn before it."""
    assert draw.noise is not None
    random = np.random.Generator(np.random.PCG64(zlib.crc32(repr(draw.place).encode())))
    values = quantiles(draw.noise, random.uniform(1e-9, 1 - 1e-9, 251)).astype(np.float32)
    return torch.from_numpy(np.resize(values, tuple(shape)).copy()).to(dtype)
