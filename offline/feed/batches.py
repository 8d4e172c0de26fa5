"""Cut a data set into batches that can be run anywhere, on any thread or machine."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import dropwhile
from pathlib import Path

import numpy as np
import pyarrow as pa

from ...errors import InputError
from ...runtime.bundle.manifest import Manifest
from ..read.arrow_values import decoded
from ..read.data import Data, row_name
from ..read.formats import open_data, reading
from .matching import Match, match_columns, resolve, wanted_names

RUN_ELEMENTS = 1 << 20
MAX_RUN_ROWS = 1024
# Where a row's size says little of its cost, as with text.
MAX_UNSIZED_ROWS = 16
# Texts are sorted by length within this many runs, so that little of a run is padding.
TEXT_RUNS = 16


@dataclass(frozen=True)
class Batch:
    # The index of the first row in the whole data set.
    first: int
    table: pa.Table
    lines: np.ndarray | None = None
    # Each row's image: its bytes or, where there are none, the reason.
    images: list[bytes | str] | None = None

    def __len__(self) -> int:
        return self.table.num_rows


@dataclass(frozen=True)
class InputMapping:
    """How the rows of one data set become the inputs of one model."""

    path: Path
    match: Match
    decimal: str
    run_rows: int
    # Whether the file has no types, so that a missing value is text too.
    all_text: bool = False

    def name(self, batch: Batch, row: int) -> str:
        place = None if batch.lines is None else f"line {batch.lines[row]}"
        if self.match.kind == "image":
            cell = batch.table[self.match.columns[0][0]][row].as_py()
            place = cell if isinstance(cell, str) else place
        return row_name(batch.first + row, place)


@dataclass(frozen=True)
class Dataset:
    data: Data
    plan: InputMapping

    def batches(self, start: int = 0) -> Iterator[Batch]:
        """Those that begin at row `start` or later."""
        for batch in dropwhile(lambda batch: batch.first < start, self._cut()):
            if self.plan.match.kind == "image":
                cells: Sequence[object] = decoded(
                    batch.table[self.plan.match.columns[0][0]]
                ).to_pylist()
                cells = self.data.files[batch.first : batch.first + len(batch)] or cells
                batch = replace(batch, images=[self._image(cell) for cell in cells])
            yield batch

    def _cut(self) -> Iterator[Batch]:
        size = self.plan.run_rows * (TEXT_RUNS if self.plan.match.kind == "text" else 1)
        first = 0
        with reading(self.data.path):
            for table, lines in self.data.read(size):
                for start in range(0, len(table), size):
                    some = None if lines is None else lines[start : start + size]
                    yield Batch(first + start, table.slice(start, size), some)
                first += len(table)
        if first != self.data.rows:
            raise InputError(f"{self.data.path} changed while it was being read.")

    def _image(self, cell: object) -> bytes | str:
        if isinstance(cell, dict):  # As Hugging Face's data sets store an image.
            cell = cell.get("bytes") or cell.get("path")
        if not isinstance(cell, str):
            return cell if isinstance(cell, bytes) else "It has no image, nor the path of one."
        path = self.data.path
        try:
            return ((path if path.is_dir() else path.parent) / cell).read_bytes()
        except (OSError, ValueError) as error:
            return f"The image cannot be read: {getattr(error, 'strerror', error)}."


def open_source(
    path: str | os.PathLike[str],
    manifest: Manifest,
    *,
    columns: Sequence[str] = (),
    labels: Sequence[str] = (),
    batch_size: int | None = None,
    encoding: str = "utf-8",
    decimal: str | None = None,
    typed: bool = False,
) -> Dataset:
    """With `typed`, the columns of a CSV file that feed the model numbers also hold numbers."""
    if batch_size is not None and batch_size < 1:
        raise InputError("The batch size must be at least 1.")
    wanted = wanted_names(manifest, [*columns, *labels])
    data = open_data(Path(path), manifest, wanted, encoding, decimal)
    match = match_columns(data, manifest, columns, labels)
    all_text = data.with_numbers is not None
    if data.with_numbers:
        fed = _numeric_columns(manifest, match)
        with reading(data.path):
            data = data.with_numbers(
                [*fed, *_targets(data, manifest, labels)], fed if typed else ()
            )
    rows = 1 if _runs_alone(manifest, match) else batch_size or _run_rows(data, manifest)
    return Dataset(data, InputMapping(data.path, match, data.decimal, rows, all_text))


def _numeric_columns(manifest: Manifest, match: Match) -> list[str]:
    names = [name for group in match.columns for name in group]
    if manifest.table and match.kind == "records":
        pairs = zip(names, manifest.table.used, strict=True)
        return [name for name, column in pairs if column.kind != "text"]
    return names if match.kind == "arrays" else []


def _targets(data: Data, manifest: Manifest, labels: Sequence[str]) -> list[str]:
    """The columns that may hold the values of a regression."""
    found: list[str] = []
    for output in manifest.outputs if labels else ():
        for name in (*labels, *(output.labels or ())) if output.task == "regression" else ():
            with suppress(InputError):
                found += resolve(data, [name])
    return found


def _runs_alone(manifest: Manifest, match: Match) -> bool:
    """Whether a row's answer would show its neighbours, or the padding that they bring."""
    grows = any(isinstance(axis, str) for o in manifest.outputs for axis in o.row_shape)
    return not manifest.batchable or (match.kind in ("text", "image") and grows)


def _run_rows(data: Data, manifest: Manifest) -> int:
    shapes = [spec.row_shape for spec in (*manifest.inputs, *manifest.outputs)]
    size = max(math.prod(axis for axis in shape if isinstance(axis, int)) for shape in shapes)
    most = MAX_RUN_ROWS
    if any(isinstance(axis, str) for shape in shapes for axis in shape):
        most = MAX_UNSIZED_ROWS
        with reading(data.path):
            table, _ = next(data.read(1))
        size = max(size, table.nbytes // len(table) // 4)
    tokens = any(spec.vocabulary and spec.shape[1:] for spec in manifest.inputs)
    if manifest.preprocessing or (tokens and not manifest.table):
        most = MAX_UNSIZED_ROWS
    # A GPU would pad any other number of rows up to a power of two.
    return 1 << max(1, min(most, RUN_ELEMENTS // size)).bit_length() - 1
