"""A loaded bundle: `predict` and `uncertainty`."""

import logging
import math
import os
import threading
from collections.abc import Generator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from ..errors import BundleError, InputError, UncertaintyUnavailableError
from .answers.estimate import Estimate
from .answers.finite import require_finite
from .answers.labels import Top, require_classes, top_labels
from .answers.options import Options, options_for
from .bundle.folder import PLAIN, SAMPLER, Bundle, graph_names, read_bundle
from .bundle.onnx_file import read_graph
from .check.graph_check import check_graph
from .cost.estimator import Estimator
from .engine.backends import choose_device
from .engine.budgets import (
    CAPTURED,
    WARMED,
    Needs,
    budget_for,
    padded_rows,
    require_possible,
    rows_within,
)
from .engine.device import Device, DeviceChoice
from .engine.failures import OutOfMemoryError
from .engine.self_test import WITNESS, read_witness, require_same_answer
from .engine.session import Session, Stop
from .inputs.encoding.encoder import TableEncoder
from .inputs.padding import Padded, padded_images
from .inputs.preprocessing import is_raw, preprocessor
from .inputs.validation import prepare
from .rows import Arrays, count_rows, finished, join_rows, take_rows
from .uncertainty.device_proof import prove_sampler
from .uncertainty.sampling import MonteCarlo
from .uncertainty.stages import open_stages

logger = logging.getLogger("dropserve")


def load(
    path: str | os.PathLike[str],
    device: str = "auto",
    threads: int | None = None,
    *,
    gpu_memory: float | None = None,
    capture_graphs: bool = False,
) -> Model:
    """Open a bundle on a GPU where there is one, otherwise on the CPU: see `Model.device`.

    `gpu_memory` caps the process, in GiB. `capture_graphs` replays small batches in one launch.
    """
    choice = DeviceChoice(device, gpu_memory, capture_graphs)
    model = open_bundle(read_bundle(path), choice, threads, path)
    if model.device != "cpu" and model.manifest.sampler:
        # A GPU that samples wrongly is refused now, and not at the first call that needs it.
        model.monte_carlo()
    return model


def open_bundle(
    bundle: Bundle,
    device: str | DeviceChoice,
    threads: int | None,
    path: object,
    run_cap: int | None = None,
) -> Model:
    """Open a bundle that is in memory, but not yet its sampler. `path` names it in messages.

    Where its sizes follow its inputs' values, a run on the CPU is stopped at `run_cap` bytes.
    """
    if threads is not None and not (isinstance(threads, int) and threads > 0):
        raise InputError("threads must be a whole number above zero.")
    chosen = choose_device(device)
    for name in graph_names(bundle.manifest):
        report = check_graph(bundle.files[name])
        if not report.clean:
            raise BundleError(f"{path}: {name} fails the stochastic-op check.\n{report}")
    model = Model(bundle, chosen, threads, run_cap)
    logger.info("Loaded %s on %s", path, model.device)
    return model


class Model:
    """Safe to share between threads. It keeps nothing open in the bundle's folder."""

    def __init__(
        self, bundle: Bundle, device: Device, threads: int | None = None, run_cap: int | None = None
    ) -> None:
        if bundle.manifest.precision == "fp16" and device.kind != "cpu":
            device = replace(device, coarse=True)
        self.manifest = bundle.manifest
        self.version = bundle.version
        self.device, self.device_memory = str(device), device.memory
        self.preprocessor = preprocessor(bundle.manifest, bundle.files)
        table = bundle.manifest.table
        self.encoder = TableEncoder(table, bundle.manifest.inputs) if table else None
        self._threads = threads
        self._names = [output.name for output in bundle.manifest.outputs]
        graph = read_graph(bundle.files, PLAIN)
        inputs = [spec.name for spec in self.manifest.inputs]
        self._cost, self._budget = Estimator(graph.model, self.manifest), budget_for(device)
        self.sizes_follow_values = self._cost.guesses
        if self.sizes_follow_values and device.kind == "cpu":
            device = replace(device, run_cap=run_cap)
        self._plain = Session(graph, device, threads, callers_inputs=inputs)
        # The sampler's session is made on first use: `predict` alone need not pay for it.
        self._unopened = {n: data for n, data in bundle.files.items() if n.startswith(SAMPLER)}
        self._monte_carlo: MonteCarlo | None = None
        self._lock = threading.Lock()
        self._rounds = device.rounds and bundle.manifest.batchable
        self._row: Arrays | None = None
        if WITNESS in bundle.files:
            self._row, expected = read_witness(bundle.files[WITNESS], self.manifest)
            require_same_answer(self._plain.run(self._row), expected, self.manifest, device)
        if self._rounds and self._row:
            self._warm(self._row)
        _report_cpu_nodes(PLAIN, self._plain)

    def __repr__(self) -> str:
        inputs, outputs = self.manifest.inputs, self.manifest.outputs
        signature = f"{', '.join(map(str, inputs))} -> {', '.join(map(str, outputs))}"
        return f"<dropserve.Model {signature} on {self.device}>"

    def predict(self, inputs: Any, *, truncate: bool = False) -> Arrays:
        """What the plain network returns, by output name."""
        return require_finite(self.run(self.prepare(inputs, truncate=truncate)), self.manifest)

    def uncertainty(
        self,
        inputs: Any,
        samples: int | None = None,
        seed: int | None = None,
        tolerance: float | None = None,
        return_samples: bool = False,
        *,
        fields: Sequence[str] | None = None,
        coverage: float | None = None,
        truncate: bool = False,
    ) -> dict[str, Estimate]:
        """Send every row through the same `samples` sub-networks, which `seed` picks.

        With `tolerance`, a row stops once its `mc_error` is below it, and `samples` is the cap.
        `fields` picks the statistics to compute. The default is 32 samples of seed 0.
        A calibrated bundle has its own, and with `coverage` adds prediction sets or intervals.
        """
        given = {"tolerance": tolerance, "return_samples": return_samples, "fields": fields}
        options = options_for(self.manifest, samples=samples, seed=seed, coverage=coverage, **given)
        estimates = self.monte_carlo().estimate(self.prepare(inputs, truncate=truncate), options)
        return require_finite(estimates, self.manifest)

    def top(
        self, inputs: Any, count: int = 5, *, truncate: bool = False, **options: Any
    ) -> dict[str, Top]:
        """The likeliest labels. Any option of `uncertainty`, such as `samples`, adds theirs."""
        require_classes(self.manifest, count, options_for(self.manifest, **options))
        ask: Any = self.uncertainty if options else self.predict
        return top_labels(ask(inputs, truncate=truncate, **options), self.manifest, count)

    def prepare(self, inputs: Any, *, truncate: bool = False) -> Arrays:
        """Preprocess and validate. `run` and `sample` take the result."""
        if self.encoder:
            inputs = self.encoder(inputs)
        elif is_raw(inputs):
            if self.preprocessor is None:
                raise InputError(
                    "The input holds text or a file, and this bundle takes only numbers: "
                    f"{', '.join(map(str, self.manifest.inputs))}. Send those (a table as JSON "
                    "records), or export it with --transform for images, --tokenizer for text or "
                    "--preprocessing for categories."
                )
            inputs = padded_images(self.preprocessor(inputs, truncate=truncate), self.manifest)
        return prepare(inputs, self.manifest)

    def needs(self, arrays: Arrays, options: Options | None = None) -> Needs:
        """What `run` would take or, with options, `sample`. Only the arrays' shapes are read."""
        if options:
            return self.monte_carlo().needs(arrays, options)
        cost, rows = self._cost(arrays), self._separate_rows(arrays)
        return Needs(cost.memory, cost.work, rows * cost.work, rows * cost.values)

    def run(self, arrays: Arrays) -> Arrays:
        memory = self._cost(arrays).memory * self._separate_rows(arrays)
        if memory <= self._budget.plain and not self._rounds and not isinstance(arrays, Padded):
            return self._run(arrays)
        return finished(self.steps(arrays))

    def steps(
        self, arrays: Arrays, stop: Stop | None = None, work: float = math.inf
    ) -> Generator[None, None, Arrays]:
        """`run`, in slices within the device's budget and within `work`. It yields between them."""
        if isinstance(arrays, Padded):
            return (yield from arrays.steps(self.manifest, lambda a: self.steps(a, stop, work)))
        cost, rows = self._cost(arrays), self._separate_rows(arrays)
        memory = int(min(self._budget.plain, cost.memory * work / cost.work))
        step = rows_within(memory, cost.memory, rounds=self._rounds)
        large = cost.memory * min(rows, step) > self._budget.kept
        if rows <= step and not large:
            return self._run(arrays, stop)
        if large:
            require_possible(cost.memory, self._plain.device)
        try:
            parts: list[Arrays] = []
            for start in range(0, rows, step):
                if parts:
                    if large and self.device == "cpu":
                        # A shape's second run takes one block for everything, beside the first's.
                        self._plain.release()
                    yield
                cut = slice(start, start + step) if self.manifest.batchable else slice(None)
                some = take_rows(arrays, self.manifest.inputs, cut)
                # An output lies in the session's arena, where it would pin a large block.
                parts.append({name: a.copy() for name, a in self._run(some, stop).items()})
        finally:
            if large:
                self._plain.release()
        return join_rows(parts, self.manifest.outputs)

    def release(self) -> None:
        """Give back the memory that is kept for the next run."""
        self._plain.release()
        if self._monte_carlo:
            self._monte_carlo.release()

    def sample(self, arrays: Arrays, options: Options) -> dict[str, Estimate]:
        return self.monte_carlo().estimate(arrays, options)

    def monte_carlo(self) -> MonteCarlo:
        if self.manifest.sampler is None:
            raise UncertaintyUnavailableError(self.manifest.no_sampler_reason)
        with self._lock:
            if self._monte_carlo is None:
                graph, threads = read_graph(self._unopened, SAMPLER), self._threads
                stages = open_stages(graph, self.manifest.inputs, self._plain.device, threads)
                _report_cpu_nodes(SAMPLER, stages.rest)
                if self._row and self.device != "cpu":
                    prove_sampler(graph, stages, self.manifest, self._row, threads)
                sampler = MonteCarlo(self.manifest, stages, threads, self._plain)
                if self._rounds and self._row:
                    sampler.warm(self._row)
                self._monte_carlo, self._unopened = sampler, {}
            return self._monte_carlo

    def _separate_rows(self, arrays: Arrays) -> int:
        """Rows that affect each other count as one."""
        return count_rows(arrays, self.manifest.inputs) if self.manifest.batchable else 1

    def _run(self, arrays: Arrays, stop: Stop | None = None) -> Arrays:
        if not self._rounds:
            return dict(zip(self._names, self._plain.run(arrays, stop), strict=True))
        inputs, outputs = self.manifest.inputs, self.manifest.outputs
        rows = count_rows(arrays, inputs)
        answers = self._plain.run(take_rows(arrays, inputs, padded_rows(np.arange(rows))), stop)
        return take_rows(dict(zip(self._names, answers, strict=True)), outputs, slice(rows))

    def _warm(self, row: Arrays) -> None:
        most = rows_within(self._budget.plain, self._cost(row).memory, rounds=True)

        def run(size: int) -> None:
            self._plain.run(take_rows(row, self.manifest.inputs, np.zeros(size, np.int64)))

        # The largest first, whose blocks the others reuse. One that does not fit is left out.
        for size in reversed(WARMED[: most.bit_length()]):
            with suppress(OutOfMemoryError):
                run(size)
        with self._plain.capturing():
            for size in CAPTURED if self._plain.device.captures else ():
                run(size)
        self._plain.release()


def _report_cpu_nodes(graph: str, session: Session) -> None:
    if session.device.kind != "cpu" and (operators := session.cpu_operators()):
        logger.info(
            "These nodes of %s run on the CPU, as arithmetic on sizes does by design: %s",
            graph,
            ", ".join(f"{count} {operator}" for operator, count in operators.most_common()),
        )
