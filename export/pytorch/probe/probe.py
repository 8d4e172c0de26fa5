"""Run the network eagerly, and record every draw that can reach an output."""

import copy
import inspect
import zlib
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, redirect_stdout, suppress
from dataclasses import dataclass
from functools import partial
from io import StringIO
from typing import Any

import numpy as np
import torch

from ....runtime.rows import Arrays
from ....runtime.uncertainty.noise import quantiles
from ...reference.comparison import largest_difference
from ..python_draws.experiment import Observation, draws_that_matter
from ..python_draws.lifting import casts_on, lifting
from ..python_draws.monitor import Callee, PythonWatch, all_generators, save
from ..python_draws.spied_run import (
    CASTS,
    CONVERTERS,
    MAKERS,
    ForcedTests,
    Setting,
    SpiedRun,
    TorchSide,
)
from ..python_draws.stand_ins import Substitute, called, standing_in
from ..run.draws import Draw
from ..run.forward import Run, run
from ..run.locations import Place, Places
from ..run.network import Network
from ..run.policy import Line, Policy, Read
from ..run.private_copy import all_modules, deep_copy
from ..run.rewriter import NoiseSupplier
from ..run.state import Snapshot
from ..run.training_mode import answering_reads
from .lookups import Lookups, Ranges
from .taint import Taint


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
        # What each line that draws in Python calls, and where such callees are found.
        self._callees: dict[Line, Callee] = {}
        self._holders: dict[int, dict[str, Any]] = {}
        self._generators = all_generators()
        # The groups of draws whose tests have been forced in every way, and found idle.
        self._cleared: set[tuple[bool, frozenset[Draw]]] = set()
        self.remember()

    def fork(self) -> Probe:
        """A probe of a copy of the network, whose mode is its own but whose weights are shared."""
        model, twin = self.network.model, copy.copy(self)
        sharing = [*model.parameters(), *self._generators]
        twin.network = self.network.around(deep_copy(model, sharing))
        twin.namespaces, twin._cleared = dict(self.namespaces), set()
        twin._callees, twin._holders = {}, {}
        twin.remember()
        return twin

    def remember(self) -> None:
        self.state = Snapshot(self.network.model)

    def trace(self, arrays: Arrays, policy: Policy) -> Trace:
        places = Places()
        python, escaped = PythonWatch(places), set[Draw]()
        tensors = self.network.tensors(arrays)
        lookups = Lookups({name: arrays[name] for name in self.network.example}, tensors)
        taint = Taint(places, lookups, escaped.update)
        taint.add_inputs(tensors)
        before = save(self._generators)
        try:
            with self.lifting(policy, python.call), taint, python.watching():
                result = run(self.network, tensors, policy, _marking(taint), places, taint.escape)
            outputs, changed = to_arrays(result.outputs), self.state.changed()
            drawn = python.lasting()
        finally:
            self.state.restore()
        self.namespaces |= python.namespaces
        self._holders |= python.holders
        self._callees |= {draw.place.file_line: python.callees[draw] for draw in drawn}
        moved = _moved(self._generators, before)
        reaching = {name: taint.draws_in([tensor]) for name, tensor in result.outputs.items()}
        group = policy.pinned is None, frozenset([*drawn, *escaped])
        observe = partial(self._observe, arrays, policy, python, drawn)
        if policy.pinned is not None and group[1] <= set().union(*reaching.values()):
            # Training mode's own masks, as a test for overflow sees them: they count in any case.
            steering = set(group[1])
        else:
            thorough = group not in self._cleared
            steering = draws_that_matter(group[1], moved, observe, thorough=thorough)
        if not steering:
            self._cleared.add(group)
        if moved and not steering and not drawn:
            drawn = self._hidden_draws(arrays, policy, moved)
            steering = set(drawn)
        live = steering.union(*reaching.values())
        return Trace(
            outputs=outputs,
            run=result,
            draws=[draw for draw in taint.draws + drawn if draw in live],
            reaching=reaching,
            steering=steering,
            nonlinear=taint.nonlinear,
            selecting=taint.selecting,
            unfrozen=taint.unfrozen,
            squeezes=taint.squeezes,
            ranges=lookups.ranges(),
            changed=changed,
        )

    def call(self, arrays: Arrays, policy: Policy | None = None, *, restore: bool = True) -> Arrays:
        """The outputs alone. Without a policy, the model meets torch with nothing between."""
        tensors = self.network.tensors(arrays)
        try:
            if policy is None:
                return to_arrays(self.network(*tensors))
            with self.lifting(policy):
                result = run(self.network, tensors, policy, _steady_noise, Places())
            return to_arrays(result.outputs)
        finally:
            if restore:
                self.state.restore()

    def follow(self, arrays: Arrays, policy: Policy) -> Run:
        """A run with no experiment on its draws, which `trace` would repeat for each line."""
        tensors = self.network.tensors(arrays)
        try:
            with self.lifting(policy):
                return run(self.network, tensors, policy, _steady_noise, Places())
        finally:
            self.state.restore()

    def lifting(
        self, policy: Policy, otherwise: Substitute = called, *, numbers: bool = False
    ) -> AbstractContextManager[None]:
        """Have torch draw for the policy's lifted lines. Other lines' calls go to `otherwise`."""
        if not policy.lifted:
            return nullcontext()
        return self._standing_in(policy, lifting(policy.lifted, otherwise, numbers=numbers))

    def _standing_in(
        self,
        policy: Policy,
        answer: Substitute,
        more: Sequence[Callee] = (),
        casts: Sequence[type] = (),
    ) -> AbstractContextManager[None]:
        callees = [*more, *(self._callees[line] for line in policy.lifted & self._callees.keys())]
        namespaces = [*self.namespaces.values(), *self._holders.values()]
        namespaces += [vars(module) for _, module in all_modules(self.network.model)]
        return standing_in(callees, namespaces, answer, {*casts, *casts_on(policy.lifted)})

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

    def _hidden_draws(self, arrays: Arrays, policy: Policy, moved: list[Any]) -> list[Draw]:
        """A generator moved with no call in sight. If it does so again, it is the model's doing."""
        before = save(moved)
        self.call(arrays, policy)
        code = getattr(inspect.unwrap(self.network.model.forward), "__code__", None)
        file, line = (code.co_filename, code.co_firstlineno) if code else ("unknown", 0)
        draw = Draw(Place("", file, line, in_torch=False), "a draw in a callback or a thread")
        return [draw] if _moved(moved, before) else []

    def _observe(
        self,
        arrays: Arrays,
        policy: Policy,
        seen: PythonWatch,
        drawn: Sequence[Draw],
        setting: Setting,
        plan: ForcedTests | None,
        twice: bool,
        casts: bool,
    ) -> Observation:
        """One pass of an experiment on the draws that `seen` saw."""
        places = Places()
        spied = SpiedRun(places, setting, plan)
        taint = Taint(places, Lookups({}, []), spied.escape)
        callees = [seen.callees[draw] for draw in drawn]
        callees += map(Callee.of, (*CONVERTERS, *MAKERS)) if casts else []
        answer = lifting(policy.lifted, spied.answer)
        before, answers = save(setting.generators), []
        try:
            with (
                torch.random.fork_rng(devices=[]),
                redirect_stdout(StringIO()),
                self._standing_in(policy, answer, callees, CASTS if casts else ()),
            ):
                torch.default_generator.manual_seed(0)
                for _ in range(2 if twice else 1):
                    places.restart()
                    tensors = self.network.tensors(arrays)
                    with taint, TorchSide(spied, taint.draws_in), spied.watching():
                        result = run(self.network, tensors, policy, _marking(taint), places)
                    answers += [array.tobytes() for array in to_arrays(result.outputs).values()]
            # Where some draws are spared, a generator's moving cannot be laid to the others.
            hidden = not setting.spared and _moved(setting.generators, before)
            if plan and (spied.lost_track or hidden):
                return Observation(None)
            return Observation((answers, spied.calls, self.state.changed()), (*spied.decisions,))
        except Exception:
            return Observation(None)  # The model's own code may raise anything on a forced path.
        finally:
            spied.active = False
            self.state.restore()


def _moved(generators: Sequence[Any], before: Sequence[bytes]) -> list[Any]:
    states = zip(generators, before, save(generators), strict=True)
    return [generator for generator, old, new in states if old != new]


def _marking(taint: Taint) -> NoiseSupplier:
    def marked(draw: Draw, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        noise = _steady_noise(draw, shape, dtype)
        taint.add_draw(draw, [noise])
        return noise

    return marked


def to_arrays(outputs: dict[str, torch.Tensor]) -> Arrays:
    return {name: tensor.detach().numpy().copy() for name, tensor in outputs.items()}


def _steady_noise(draw: Draw, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """The same values for a site in every run, whatever is drawn before it."""
    assert draw.noise is not None
    random = np.random.Generator(np.random.PCG64(zlib.crc32(repr(draw.place).encode())))
    values = quantiles(draw.noise, random.uniform(1e-9, 1 - 1e-9, 251)).astype(np.float32)
    return torch.from_numpy(np.resize(values, tuple(shape)).copy()).to(dtype)
