"""Run a batch through a model, so that a bad row fails alone and is known by its number."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from tqdm import tqdm

from ..errors import InputError
from ..runtime.manifest import Tensor
from ..runtime.model import Model
from ..runtime.session import Arrays
from .batches import Batch, Plan
from .cells import plain, to_numbers, to_values
from .matching import row_shape

Result = TypeVar("Result")

MAX_DECODERS = 8


class BadRow(InputError):
    """One row cannot be used."""


def bad_row(plan: Plan, batch: Batch, row: int, cause: object) -> BadRow:
    return BadRow(f"{plan.path}, {plan.name(batch, row)}: {cause}")


def run_rows(
    model: Model,
    plan: Plan,
    batch: Batch,
    compute: Callable[[Arrays, np.ndarray], Result],
    *,
    truncate: bool = False,
    rows: np.ndarray | None = None,
) -> Iterator[tuple[np.ndarray, Result | InputError]]:
    """Yield groups of rows, each with what `compute` makes of their inputs and their indices.

    A group that fails is halved: that finds a bad row, and parts rows of unequal shape.
    """
    rows = np.arange(len(batch)) if rows is None else rows
    if plan.match.kind == "text":
        columns = [batch.table[name].to_pylist() for name in plan.match.columns[0]]
        lengths = [sum(len(str(column[row])) for column in columns) for row in rows]
        rows = rows[np.argsort(lengths, kind="stable")]
    groups = deque(rows[k : k + plan.run_rows] for k in range(0, len(rows), plan.run_rows))
    while groups:
        some = groups.popleft()
        result: Result | InputError
        try:
            inputs = _inputs(model, plan, batch, some)
            result = compute(model.prepare(inputs, truncate=truncate), some)
        except InputError as error:
            if len(some) > 1:
                groups.extendleft(reversed(np.array_split(some, 2)))
                continue
            result = error
        yield some, result


def in_order(
    work: Callable[[Batch], Result], batches: Iterable[Batch], plan: Plan, threads: int | None
) -> Generator[Result, None, None]:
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


def progress_bar(total: int, title: str, shown: bool, unit: str = "rows") -> tqdm:
    # A log keeps every redraw, so it gets few.
    pause = 0.1 if os.isatty(2) else 10
    return tqdm(desc=title, total=total, unit=f" {unit}", disable=not shown, mininterval=pause)


def take(table: pa.Table, rows: np.ndarray) -> pa.Table:
    return table.slice(rows[0], len(rows)) if (np.diff(rows) == 1).all() else table.take(rows)


def numbers(table: pa.Table, name: str, decimal: str, *, finite: bool) -> np.ndarray:
    try:
        array = to_numbers(plain(table[name]), decimal)
    except InputError as error:
        raise InputError(f"{name!r} {error}.") from None
    if finite and array.dtype.kind == "f" and not np.isfinite(array).all():
        raise InputError(f"{name!r} is empty, or holds NaN or infinity.")
    return array


def _inputs(model: Model, plan: Plan, batch: Batch, rows: np.ndarray) -> Any:
    if batch.images is not None:
        images = [batch.images[row] for row in rows]
        if reasons := [image for image in images if isinstance(image, str)]:
            raise InputError(reasons[0])
        return images
    table = take(batch.table, rows)
    if plan.match.kind == "text":
        texts = _texts(plan, table)
        if not all(part.strip() for parts in texts for part in parts):
            raise InputError("The text is empty.")
        return [parts if len(parts) == 2 else parts[0] for parts in texts]
    pairs = zip(model.manifest.inputs, plan.match.columns, strict=True)
    return {spec.name: _tensor(table, names, spec, plan.decimal) for spec, names in pairs}


def _texts(plan: Plan, table: pa.Table) -> list[list[str]]:
    columns = [to_values(plain(table[name])) for name in plan.match.columns[0]]
    if any(isinstance(cell, list | dict | bytes) for column in columns for cell in column):
        raise InputError("It holds a list, an object or bytes, where text is expected.")
    rows = zip(*columns, strict=True)
    return [["" if cell is None else str(cell) for cell in cells] for cells in rows]


def _tensor(table: pa.Table, names: tuple[str, ...], spec: Tensor, decimal: str) -> np.ndarray:
    columns = [numbers(table, name, decimal, finite=spec.finite) for name in names]
    shape = row_shape(spec)
    if len(columns) == 1 and columns[0].ndim > 1:
        array = columns[0]
    elif all(column.ndim == 1 for column in columns):
        array = np.stack(columns, axis=1)
        sizes = [axis for axis in shape if isinstance(axis, int)]
        if len(sizes) == len(shape) and np.prod(sizes) == len(columns):
            array = array.reshape(len(array), *sizes)
    else:
        raise InputError("A column holds a list, where one number is expected.")
    if array.dtype == bool:  # A yes/no column is an ordinary feature.
        array = array.astype(spec.dtype)
    if spec.batch_axis is None:
        if (array != array[0]).any():
            raise InputError(f"Rows that differ in {spec.name!r} cannot share a run.")
        return np.asarray(array[0])
    return np.moveaxis(array, 0, min(spec.batch_axis, array.ndim - 1))
