"""From a batch of rows to a table of results. One machine and a cluster both run this."""

import threading
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from ...errors import InputError
from ...runtime.answers.finite import require_finite
from ...runtime.answers.options import Options
from ...runtime.model import Model
from ...runtime.rows import Arrays
from ..feed.batches import Batch, InputMapping
from ..feed.row_errors import bad_row, run_rows
from ..write.results import result_columns


@dataclass(frozen=True)
class ScoringTask:
    plan: InputMapping
    options: Options | None
    # The input's columns that the result repeats.
    kept: tuple[str, ...]
    labels: bool
    truncate: bool
    keep_going: bool


@dataclass(frozen=True)
class Scored:
    own: pa.Table
    # Null in a bad row; None where every row is bad.
    results: pa.Table | None
    # For each row: why it is bad, or null.
    errors: pa.Array
    # The same for the bad rows alone, with their numbers.
    faults: list[str]


class Scorer:
    """Safe to share between threads: they prepare their rows together, and run them in turn."""

    def __init__(self, model: Model, job: ScoringTask) -> None:
        self._model, self._job = model, job
        self._turn = threading.Lock()
        if job.options:
            model.monte_carlo().check(job.options)

    def __call__(self, batch: Batch) -> Scored:
        job = self._job
        tables: list[pa.Table] = []
        causes = {}
        places, filled = np.full(len(batch), -1), 0
        groups = run_rows(self._model, job.plan, batch, self._answer, truncate=job.truncate)
        for rows, result in groups:
            if isinstance(result, InputError):
                causes[int(rows[0])] = str(result)
                if not job.keep_going:
                    tables = []
                    break
            else:
                tables.append(result)
                places[rows] = np.arange(filled, filled + len(rows))
                filled += len(rows)
        results = pa.concat_tables(tables) if tables else None
        if results is not None and (places != np.arange(len(batch))).any():
            results = results.take(pa.array(places, mask=places < 0))
        errors = pa.array([*map(causes.get, range(len(batch)))], pa.string())
        faults = [str(bad_row(job.plan, batch, row, causes[row])) for row in sorted(causes)]
        return Scored(batch.table.select(job.kept), results, errors, faults)

    def _answer(self, arrays: Arrays, rows: np.ndarray) -> pa.Table:
        model, options = self._model, self._job.options
        with self._turn:
            plain = require_finite(model.run(arrays), model.manifest)
            estimates = model.sample(arrays, options) if options else {}
        require_finite(estimates, model.manifest)
        return pa.table(result_columns(model.manifest, plain, estimates, labels=self._job.labels))
