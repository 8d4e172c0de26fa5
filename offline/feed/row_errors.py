"""Run a batch through a model, so that a bad row fails alone and is known by its number."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from ...errors import InputError
from ...runtime.inputs.padding import Padded
from ...runtime.model import Model
from ...runtime.rows import Arrays
from .batches import Batch, InputMapping
from .inputs import inputs_of

MAX_DECODERS = 8


class BadRow(InputError):
    """One row cannot be used."""


def bad_row(plan: InputMapping, batch: Batch, row: int, cause: object) -> BadRow:
    return BadRow(f"{plan.path}, {plan.name(batch, row)}: {cause}")


def run_rows[Result](
    model: Model,
    plan: InputMapping,
    batch: Batch,
    compute: Callable[[Arrays, np.ndarray], Result],
    *,
    truncate: bool = False,
    rows: np.ndarray | None = None,
) -> Iterator[tuple[np.ndarray, Result | InputError]]:
    """Yield groups of rows, each with what `compute` makes of their inputs and their indices.

    A group that fails is halved: that finds a bad row, and parts rows of unequal shape. Rows that
    may not be padded are parted by their sizes.
    """
    rows = np.arange(len(batch)) if rows is None else rows
    if plan.match.kind == "text":
        columns = [batch.table[name].to_pylist() for name in plan.match.columns[0]]
        lengths = [sum(len(str(column[row])) for column in columns) for row in rows]
        rows = rows[np.argsort(lengths, kind="stable")]
    groups: deque[tuple[np.ndarray, Arrays | None]] = deque(
        (rows[k : k + plan.run_rows], None) for k in range(0, len(rows), plan.run_rows)
    )
    while groups:
        some, arrays = groups.popleft()
        result: Result | InputError
        try:
            if arrays is None:
                inputs = inputs_of(model.manifest, plan, batch, some)
                arrays = model.prepare(inputs, truncate=truncate)
            if isinstance(arrays, Padded):
                groups.extendleft([(some[at], bare) for at, bare in arrays.groups(model.manifest)])
                continue
            result = compute(arrays, some)
        except InputError as error:
            if len(some) > 1:
                groups.extendleft((half, None) for half in reversed(np.array_split(some, 2)))
                continue
            result = error
        yield some, result


def in_order[Result](
    work: Callable[[Batch], Result],
    batches: Iterable[Batch],
    plan: InputMapping,
    threads: int | None,
) -> Generator[Result]:
    """Work a few batches ahead, so that the model waits for neither reading nor writing."""
    cores = threads or os.cpu_count() or 1
    workers = 1 + min(cores, MAX_DECODERS) if plan.match.kind == "image" else 2
    pending: deque[Future[Result]] = deque()
    pool = ThreadPoolExecutor(workers)
    try:
        for batch in batches:
            pending.append(pool.submit(work, batch))
            if len(pending) > workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
