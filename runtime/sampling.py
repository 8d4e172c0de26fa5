"""Run an ensemble through the sampler graph, one chunk at a time."""

import math
import threading
from collections.abc import Generator, Iterator
from functools import cache
from itertools import chain
from typing import Any

import numpy as np
from cachetools import LRUCache, cached

from ..errors import InputError
from .calibration import calibrated, fit_of, require_fitted, temperature_of
from .manifest import Manifest
from .noise import BLOCK, Ensemble
from .options import Options
from .plan import Chunk, plan, spans
from .rare_drops import too_few_samples, unseen_risk, varied_gates, varies
from .reduction import reduction_graph
from .rows import Arrays, count_rows, row_size, take_rows
from .session import Session
from .sizing import WARMED, budget_for, padded_paths, padded_rows
from .stages import Stages
from .statistics import ENTROPIES, FIELDS, Accumulator, Estimate

PLAN_CACHE_BYTES = 64 << 20


def _plan_bytes(chunks: list[Chunk]) -> int:
    # An array's own header outweighs a gate's few values.
    return sum(chunk.nbytes + 200 * len(chunk.feeds) for chunk in chunks)


class MonteCarlo:
    """The sampler of one bundle. Safe to share between threads."""

    def __init__(self, manifest: Manifest, stages: Stages, threads: int | None = None) -> None:
        assert manifest.sampler is not None
        self._manifest, self._sampler, self._stages = manifest, manifest.sampler, stages
        self._outputs = manifest.sampled_outputs
        self._budget = budget_for(stages.rest.device)
        self._rounds = stages.rest.device.rounds and manifest.batchable
        names = dict(zip(manifest.outputs, stages.rest.outputs, strict=True))
        self._graph_names = [names[output] for output in self._outputs]

        @cached(
            LRUCache(PLAN_CACHE_BYTES, _plan_bytes),
            key=lambda e, span, budget: (e.samples, e.seed, e.part, span, budget),
            lock=threading.Lock(),
        )
        def planned(ensemble: Ensemble, span: range, budget: int) -> list[Chunk]:
            chunks = plan(ensemble, span, budget)
            return list(map(padded_paths, chunks)) if self._rounds else chunks

        @cache
        def reducer(index: int, entropy: bool, samples: bool) -> Session:
            output = self._outputs[index]
            heat = temperature_of(manifest, output)
            graph = reduction_graph(output, entropy=entropy, samples=samples, temperature=heat)
            return Session(graph, stages.rest.device, threads)

        self._planned, self._reducer = planned, reducer

    def estimate(self, arrays: Arrays, options: Options) -> dict[str, Estimate]:
        steps = self.steps(arrays, options)
        while True:
            try:
                next(steps)
            except StopIteration as done:
                return done.value

    def steps(self, arrays: Arrays, options: Options) -> Generator[None, None, dict[str, Estimate]]:
        """Yield after each run of the graph, so that a scheduler can put other work between."""
        ensembles, wanted = self._ensembles(options), options.fields or FIELDS
        entropy = any(name in wanted for name in ENTROPIES)
        reducers = [
            self._reducer(index, entropy and bool(output.activation), options.return_samples)
            for index, output in enumerate(self._outputs)
        ]
        total = count_rows(arrays, self._manifest.inputs)
        kept = options.samples if options.return_samples else 0
        sums = [Accumulator(output, total, kept) for output in self._outputs]
        rows, drawn, varied = np.arange(total), 0, False
        seen_gates: set[int] = set()
        prefixes: dict[bytes, dict[str, Any]] = {}
        for ensemble in ensembles:
            for chunk, some, raw in self._runs(ensemble, arrays, rows, prefixes):
                weights = (chunk.counts / len(chunk.samples)).astype(np.float32)[None]
                for name, reducer, into in zip(self._graph_names, reducers, sums, strict=True):
                    moments = reducer.run_bound(
                        {"raw": raw[name], "weights": weights}, to_host=True
                    )
                    into.add({n: value.numpy() for n, value in moments.items()}, chunk, some, drawn)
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

    def check(self, options: Options) -> None:
        """Refuse now what `steps` would refuse for any input."""
        self._ensembles(options)

    def warm(self, row: Arrays) -> None:
        """Run each size to which counts are rounded, as far as the budget can ask for it."""
        ensemble = Ensemble(self._sampler.sites, 2, seed=0)
        chunk = plan(ensemble, range(2), budget=0)[0]
        for size in WARMED if self._sampler.mode != "single" else WARMED[:1]:
            if size == 1 or size * chunk.width <= 2 * self._budget.samples:
                # Rows of paths are one axis, so every mix of the two has one of these sizes.
                given = self._prefix(row, np.zeros(size, np.int64))
                self._stages.rest.run_bound(given | chunk.feeds)

    def _runs(
        self,
        ensemble: Ensemble,
        arrays: Arrays,
        rows: np.ndarray,
        prefixes: dict[bytes, dict[str, Any]],
    ) -> Iterator[tuple[Chunk, np.ndarray, dict[str, Any]]]:
        """Each run of the graph: its chunk of samples, its rows, and its outputs on the device.

        `prefixes` keeps the last prefix, for a next ensemble that begins with the same rows.
        """
        mode, batchable = self._sampler.mode, self._manifest.batchable
        growth = row_size(arrays, self._manifest.inputs) / self._sampler.input_size
        # A power of two, so that inputs of similar sizes share a cached plan.
        growth = 2.0 ** round(math.log2(growth))
        budget = int(self._budget.samples / growth) if mode == "shared" else 0
        first, *later = spans(ensemble)
        opening = self._planned(ensemble, first, budget)
        step = max(1, int(self._budget.rows / growth / max(chunk.width for chunk in opening)))
        step = 1 if mode == "single" else step if batchable else len(rows)
        for start in range(0, len(rows), step):
            some = rows[start : start + step]
            if some.tobytes() not in prefixes:
                prefixes.clear()
                prefixes[some.tobytes()] = self._prefix(arrays, some)
            given = prefixes[some.tobytes()]
            plans = chain([opening], (self._planned(ensemble, span, budget) for span in later))
            for chunk in chain.from_iterable(plans):
                yield chunk, some, self._stages.rest.run_bound(given | chunk.feeds)

    def _prefix(self, arrays: Arrays, rows: np.ndarray) -> dict[str, Any]:
        """Those rows, and all that is computed from them before the first site."""
        given = take_rows(
            arrays, self._manifest.inputs, padded_rows(rows) if self._rounds else rows
        )
        return given | self._stages.prefix.run_bound(given) if self._stages.prefix else given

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
