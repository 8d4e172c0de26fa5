"""Run an ensemble through the sampler graph, one chunk at a time."""

import threading
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import chain
from typing import Any

import numpy as np
from cachetools import LRUCache, cached

from ...errors import DeviceError, InputError
from ..answers.estimate import ENTROPIES, FIELDS, Estimate, join_estimates
from ..answers.options import Options, options_for
from ..answers.own_variance import mean_shape
from ..bundle.manifest import Manifest
from ..engine.budgets import (
    CAPTURED,
    MIB,
    WARMED,
    Needs,
    budget_for,
    padded_rows,
    require_possible,
    rows_within,
)
from ..engine.failures import OutOfMemoryError
from ..engine.session import Session, Stop
from ..inputs.padding import Padded
from ..rows import Arrays, count_rows, finished, take_rows
from .calibration import calibrated, fit_of, require_fitted, temperature_of
from .noise import BLOCK, Ensemble
from .plan import Chunk, padded_paths, plan, spans
from .rare_drops import too_few_samples, unseen_risk, varied_gates, varies
from .reduction import Parts, in_pieces, reduction_graph
from .sample_cost import PathCost, SampleEstimator
from .stages import Stages
from .statistics import Accumulator, Piece, pieces

PLAN_CACHE_BYTES = 64 * MIB
# Rows are taken in groups whose running statistics fit in this.
SUMS_BYTES = 16 * MIB


def _plan_bytes(chunks: list[Chunk]) -> int:
    # An array's own header outweighs a gate's few values.
    return sum(chunk.nbytes + 200 * len(chunk.feeds) for chunk in chunks)


def _reduced(
    reducer: Session, parts: Parts, chunk: Chunk, stop: Stop | None
) -> Iterator[tuple[Piece, dict[str, np.ndarray]]]:
    weights = (chunk.counts / len(chunk.samples)).astype(np.float32)[None]
    for piece, feeds in parts:
        moments = reducer.run_bound(feeds | {"weights": weights}, stop, to_host=True)
        yield piece, {name: value.numpy() for name, value in moments.items()}


class MonteCarlo:
    """The sampler of one bundle. Safe to share between threads."""

    def __init__(
        self,
        manifest: Manifest,
        stages: Stages,
        threads: int | None = None,
        plain: Session | None = None,
    ) -> None:
        assert manifest.sampler is not None
        self._manifest, self._sampler, self._stages = manifest, manifest.sampler, stages
        self._outputs, self._plain = manifest.sampled_outputs, plain
        self._budget = budget_for(stages.rest.device)
        self._rounds = stages.rest.device.rounds and manifest.batchable
        # On a GPU, cutting an output into pieces would first bring it to the host.
        self._in_pieces = stages.rest.device.kind == "cpu"
        self._cost = SampleEstimator(stages.model, manifest, in_pieces=self._in_pieces)
        self._reducers: list[Session] = []
        names = dict(zip((o.name for o in manifest.outputs), stages.rest.outputs, strict=True))
        dtypes = {output.name: output.dtype for output in manifest.outputs}
        beside = [o.own_variance.output if o.own_variance else None for o in self._outputs]
        # For each output: which of the sampler's outputs feeds each input of its reduction.
        self._sources = [
            {"raw": names[output.name]} | ({"beside": names[other]} if other else {})
            for output, other in zip(self._outputs, beside, strict=True)
        ]

        @cached(
            LRUCache(PLAN_CACHE_BYTES, _plan_bytes),
            key=lambda e, span, widths: (e.samples, e.seed, e.part, span, widths),
            lock=threading.Lock(),
        )
        def planned(ensemble: Ensemble, span: range, widths: tuple[int, ...]) -> list[Chunk]:
            budget = self._budget.samples if self._sampler.mode == "shared" else 0
            chunks = plan(ensemble, span, budget, widths)
            return list(map(padded_paths, chunks)) if self._rounds else chunks

        @cache
        def reducer(index: int, entropy: bool, samples: bool) -> Session:
            output = self._outputs[index]
            heat, kind = temperature_of(manifest, output), dtypes.get(beside[index] or "")
            graph = reduction_graph(
                output, entropy=entropy, samples=samples, temperature=heat, beside_dtype=kind
            )
            device = replace(stages.rest.device, coarse=False, captures=False)
            self._reducers.append(session := Session(graph, device, threads))
            return session

        self._planned, self._reducer = planned, reducer

    def estimate(self, arrays: Arrays, options: Options) -> dict[str, Estimate]:
        return finished(self.steps(arrays, options))

    def needs(self, arrays: Arrays, options: Options) -> Needs:
        rows = count_rows(arrays, self._manifest.inputs) if self._manifest.batchable else 1
        return self._cost.needs(arrays, options, rows)

    def steps(
        self, arrays: Arrays, options: Options, stop: Stop | None = None
    ) -> Generator[None, None, dict[str, Estimate]]:
        """Yield after each run of the graph, so that a scheduler can put other work between."""
        if isinstance(arrays, Padded):
            return (yield from arrays.steps(self._manifest, lambda a: self.steps(a, options, stop)))
        ensembles, cost = self._ensembles(options), self._cost(arrays)
        size = rows = count_rows(arrays, self._manifest.inputs)
        if self._manifest.batchable:
            size = rows_within(
                SUMS_BYTES, self._cost.sums_bytes(cost, options), rounds=self._rounds
            )
        large = max(cost.graph.memory, *cost.widths) > self._budget.kept
        if large:
            require_possible(self.needs(arrays, options).memory, self._stages.rest.device)
        elif self._budget.rows > self._budget.kept:
            large = rows * options.samples * max(cost.widths) > self._budget.kept
        try:
            parts = []
            for start in range(0, rows, size):
                some = arrays
                if size < rows:
                    some = take_rows(arrays, self._manifest.inputs, slice(start, start + size))
                parts.append((yield from self._group(some, options, ensembles, cost, stop)))
        finally:
            if large:
                self.release()
        return {
            output.name: join_estimates([part[output.name] for part in parts], output)
            for output in self._outputs
        }

    def check(self, options: Options) -> None:
        """Refuse now what `steps` would refuse for any input."""
        self._ensembles(options)

    def release(self) -> None:
        for session in filter(None, (self._stages.prefix, self._stages.rest, *self._reducers)):
            session.release()

    def warm(self, row: Arrays) -> None:
        """Run each size to which counts are rounded, as far as the budget can ask for it."""
        ensemble = Ensemble(self._sampler.sites, 2, seed=0)
        chunk = plan(ensemble, range(2), 0, self._cost(row).widths)[0]
        for size in reversed(WARMED) if self._sampler.mode != "single" else WARMED[:1]:
            if size == 1 or size * chunk.width <= 2 * self._budget.samples:
                # Rows of paths are one axis, so every mix of the two has one of these sizes.
                with suppress(OutOfMemoryError):
                    self._stages.rest.run_bound(
                        self._prefix(row, np.zeros(size, np.int64)) | chunk.feeds
                    )
        if self._stages.rest.device.captures:
            self._capture(row)
        self.release()

    def _capture(self, row: Arrays) -> None:
        """A seed and a number of samples fix the shapes of a run, so this takes the default's."""
        # The default is refused where its rates are too low for anything to drop.
        with self._stages.rest.capturing(), suppress(InputError):
            for size in CAPTURED:
                rows = take_rows(row, self._manifest.inputs, np.zeros(size, np.int64))
                self.estimate(rows, options_for(self._manifest))

    def _group(
        self,
        arrays: Arrays,
        options: Options,
        ensembles: list[Ensemble],
        cost: PathCost,
        stop: Stop | None,
    ) -> Generator[None, None, dict[str, Estimate]]:
        wanted = options.fields or FIELDS
        entropy = any(name in wanted for name in ENTROPIES)
        reducers = [
            self._reducer(index, entropy and bool(output.activation), options.return_samples)
            for index, output in enumerate(self._outputs)
        ]
        total = count_rows(arrays, self._manifest.inputs)
        kept, spread = options.samples * options.return_samples, self._cost.keeps_spread(options)
        sums = [Accumulator(output, total, kept, spread=spread) for output in self._outputs]
        rows, drawn, varied = np.arange(total), 0, False
        seen_gates: set[int] = set()
        prefixes: dict[bytes, dict[str, Any]] = {}
        for ensemble in ensembles:
            for chunk, some, raw in self._runs(ensemble, arrays, rows, prefixes, cost, stop):
                for index, output in enumerate(self._outputs):
                    feeds = {feed: raw[name] for feed, name in self._sources[index].items()}
                    shape = mean_shape(output, feeds["raw"].shape()[1:])
                    cuts = pieces(output, shape) if self._in_pieces else [()]
                    reduced = _reduced(reducers[index], in_pieces(feeds, output, cuts), chunk, stop)
                    sums[index].add(reduced, shape, chunk, some, drawn)
                    feeds.clear()
                # So that no output is held while the next run makes its own.
                raw.clear()
                yield
            drawn += ensemble.samples
            if options.tolerance is None or drawn == options.samples:
                break
            seen_gates |= varied_gates(ensemble)
            varied = varied or varies(ensemble)
            if varied:
                rows = self._unfinished(rows, sums, options.tolerance, seen_gates, drawn)
            if not rows.size:
                break
        return {
            output.name: calibrated(into, wanted, output, fit, options.coverage)
            if (fit := fit_of(self._manifest, output))
            else into.estimate(wanted)
            for output, into in zip(self._outputs, sums, strict=True)
        }

    def _runs(
        self,
        ensemble: Ensemble,
        arrays: Arrays,
        rows: np.ndarray,
        prefixes: dict[bytes, dict[str, Any]],
        cost: PathCost,
        stop: Stop | None,
    ) -> Iterator[tuple[Chunk, np.ndarray, dict[str, Any]]]:
        """Each run of the graph: its chunk of samples, its rows, and its outputs on the device.

        `prefixes` keeps the last prefix, for a next ensemble that begins with the same rows.
        """
        first, *later = spans(ensemble)
        opening = self._planned(ensemble, first, cost.widths)
        step = min(
            rows_within(self._budget.rows, max(c.width for c in opening), rounds=self._rounds),
            rows_within(self._budget.plain, cost.graph.stretches[0], rounds=self._rounds),
        )
        step = (
            1 if self._sampler.mode == "single" else step if self._manifest.batchable else len(rows)
        )
        for start in range(0, len(rows), step):
            some = rows[start : start + step]
            if some.tobytes() not in prefixes:
                prefixes.clear()
                if self._stages.prefix and cost.graph.stretches[0] > self._budget.kept:
                    # A shape's second run takes one block for everything, beside the first's.
                    self._stages.prefix.release()
                prefixes[some.tobytes()] = self._prefix(arrays, some, stop)
            given = prefixes[some.tobytes()]
            plans = chain([opening], (self._planned(ensemble, span, cost.widths) for span in later))
            for chunk in chain.from_iterable(plans):
                try:
                    raw = self._stages.rest.run_bound(given | chunk.feeds, stop)
                except InputError as error:
                    if self._plain is None:
                        raise
                    # The input is at fault only if the plain network rejects it too.
                    self._plain.run(take_rows(arrays, self._manifest.inputs, some), stop)
                    raise DeviceError(f"The sampler failed on a valid input. {error}") from error
                yield chunk, some, raw

    def _prefix(self, arrays: Arrays, rows: np.ndarray, stop: Stop | None = None) -> dict[str, Any]:
        """Those rows, and all that is computed from them before the first site."""
        given = take_rows(
            arrays, self._manifest.inputs, padded_rows(rows) if self._rounds else rows
        )
        return given | self._stages.prefix.run_bound(given, stop) if self._stages.prefix else given

    def _ensembles(self, options: Options) -> list[Ensemble]:
        """One ensemble; or, to stop early, independent blocks: part of a hypercube is not one."""
        asked = [name for name in options.fields or () if name in ENTROPIES]
        if asked and not self._manifest.has_probabilities:
            raise InputError(
                f"{asked[0]} needs probabilities. Export the model with the task classification "
                "or multilabel."
            )
        require_fitted(self._manifest, options)
        sites, whole = self._sampler.sites, options.tolerance is None
        size = options.samples if whole else BLOCK
        ensembles = [
            Ensemble(sites, min(size, options.samples - start), options.seed, part)
            for part, start in enumerate(range(0, options.samples, size))
        ]
        if not any(map(varies, ensembles)):
            raise too_few_samples(sites, options.samples, stratified=whole)
        return ensembles

    def _unfinished(
        self,
        rows: np.ndarray,
        sums: list[Accumulator],
        tolerance: float,
        seen_gates: set[int],
        drawn: int,
    ) -> np.ndarray:
        # An unseen drop moves a mean probability by its rate at most, and a raw output by anything.
        bounded = all(output.activation for output in self._outputs)
        if unseen_risk(self._sampler.sites, seen_gates, drawn) > (tolerance if bounded else 0):
            return rows
        going = np.any([~(into.worst_error()[rows] < tolerance) for into in sums], axis=0)
        return rows[going] if self._manifest.batchable or not going.any() else rows
