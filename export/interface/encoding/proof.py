"""Prove that an encoding does what its transformer does, on rows made to find a difference."""

import warnings
from collections.abc import Iterator, Sequence
from itertools import batched
from typing import Any

import numpy as np
from scipy import sparse

from ....errors import ExportError, InputError
from ....runtime.bundle.manifest import BATCH, TableEncoding, TensorSpec
from ....runtime.inputs.encoding.cells import is_missing, shown
from ....runtime.inputs.encoding.encoder import TableEncoder
from .description import usual_span

type RawRow = list[Any]

_LEAST_ROWS, _MOST_ROWS = 64, 4096
# Each row that is refused takes a call of scikit-learn to itself.
_MOST_REFUSALS = 48
_BLOCK_ROWS = 256


def plain_encoder(encoding: TableEncoding) -> TableEncoder:
    """One that gives the transformer's own output: doubles, with NaN where it leaves a gap."""
    shape = (BATCH, len(encoding.blank))
    return TableEncoder(encoding, [TensorSpec(name="", dtype="float64", shape=shape, finite=False)])


def ordinary_rows(encoding: TableEncoding, count: int) -> list[RawRow]:
    """Rows of the columns in use, which go through the categories and vary the numbers."""
    random = np.random.default_rng(0)
    columns: list[list[Any]] = []
    for column in encoding.used:
        refused = set(column.refused)
        if known := [name for k, name in enumerate(column.categories) if k not in refused]:
            columns.append([known[k] for k in np.resize(random.permutation(len(known)), count)])
        elif isinstance(column.example, str | None):
            columns.append([column.example] * count)
        else:
            start, unit = usual_span(column.numbers)
            columns.append((start + unit * random.random(count)).tolist())
    return [list(row) for row in zip(*columns, strict=True)]


def prove(
    transformer: Any, encoding: TableEncoding, gaps: list[Any], own: Sequence[RawRow]
) -> tuple[int, np.dtype]:
    """How many rows were compared, `own` among them, and the type of the transformer's output."""
    most = max(len(column.categories) for column in encoding.used)
    rows = [*ordinary_rows(encoding, min(max(most, _LEAST_ROWS), _MOST_ROWS)), *own]
    encoder, reference = plain_encoder(encoding), _Reference(transformer, encoding, gaps)
    compared, doubtful = 0, []
    for block in batched([*rows, *_edge_rows(encoding)], _BLOCK_ROWS, strict=False):
        answered = list(zip(block, _encoded(encoder, block), strict=True))
        whole = [(row, ours) for row, ours in answered if not _has_gap(ours)]
        doubtful += [row for row, ours in answered if _has_gap(ours)]
        if whole:
            theirs = reference([row for row, _ in whole])
            for k, (row, ours) in enumerate(whole):
                one = reference([row]) if isinstance(theirs, Exception) else theirs[k : k + 1]
                _require_same(row, ours, one, encoding)
            compared += len(whole)
    chosen = np.random.default_rng(0).permutation(len(doubtful))[:_MOST_REFUSALS]
    for row in (doubtful[k] for k in chosen):
        ours, theirs = _encoded(encoder, [row])[0], reference([row])
        if not (isinstance(theirs, Exception) or (ours is None and not np.isfinite(theirs).all())):
            _require_same(row, ours, theirs, encoding)
    if not compared:
        raise ExportError(
            "The preprocessing cannot be checked, since it leaves a gap in every made-up row. "
            "Pass some raw rows as the example."
        )
    return compared + len(chosen), reference.dtype


def _edge_rows(encoding: TableEncoding) -> Iterator[RawRow]:
    """An ordinary row, but for one value that is missing, unknown, a marker or far out."""
    usual = [column.example for column in encoding.used]
    for k, column in enumerate(encoding.used):
        values: list[Any] = [None]
        if column.kind == "text":
            values.append(max(map(str, column.categories), key=len, default="") + "?")
        elif column.lookups:
            values.append(max(map(float, column.categories), default=0) + 1)
        if column.numbers:
            centre, unit = usual_span(column.numbers)
            values += [0.0, centre - 1.5 * unit, centre - 50 * unit, centre + 50 * unit]
            steps = [step for feature in column.numbers for step in feature.steps]
            values += [step.values[0] for step in steps if step.name in ("replace", "equals")]
        yield from ([*usual[:k], value, *usual[k + 1 :]] for value in values)


def _encoded(encoder: TableEncoder, rows: Sequence[RawRow]) -> list[np.ndarray | None]:
    """Each row as a table of its own, or None where it is refused."""
    try:
        return list(encoder.encode([*map(list, zip(*rows, strict=True))])[:, None])
    except InputError:
        half = len(rows) // 2
        return _encoded(encoder, rows[:half]) + _encoded(encoder, rows[half:]) if half else [None]


def _has_gap(encoded: np.ndarray | None) -> bool:
    return encoded is None or bool(np.isnan(encoded).any())


def _require_same(
    row: RawRow, ours: np.ndarray | None, theirs: np.ndarray | Exception, encoding: TableEncoding
) -> None:
    if isinstance(theirs, Exception):
        cause = f"scikit-learn fails ({type(theirs).__name__}: {theirs})"
    elif ours is None:
        cause = "scikit-learn answers, and the bundle would refuse"
    elif ours.shape != theirs.shape:
        cause = f"scikit-learn makes {theirs.shape[-1]} features, and the bundle {ours.shape[1]}"
    elif (differs := ~np.isclose(ours, theirs, 1e-6, 1e-6, equal_nan=True)[0]).any():
        k = differs.argmax()
        cause = f"feature {k} is {theirs[0, k]} in scikit-learn, and {ours[0, k]} in the bundle"
    else:
        return
    pairs = zip(encoding.used, row, strict=True)
    record = ", ".join(f"{column.name}={shown(value)}" for column, value in pairs)
    raise ExportError(
        f"The preprocessing cannot be reproduced without scikit-learn: {cause}.\n  For the row "
        f"{record[:600]}\nIf it was fitted with another version of scikit-learn, fit it again."
    )


class _Reference:
    """The transformer itself, given rows in the form that it was fitted on."""

    def __init__(self, transformer: Any, encoding: TableEncoding, gaps: list[Any]) -> None:
        self._transformer, self._columns, self._gaps = transformer, encoding.columns, gaps
        self.dtype = np.dtype(float)

    def __call__(self, rows: list[RawRow]) -> np.ndarray | Exception:
        table = self._table(rows)
        try:
            with warnings.catch_warnings(action="ignore"):
                made = self._transformer.transform(table)
            made = made.toarray() if sparse.issparse(made) else np.asarray(made)
            self.dtype = made.dtype
            return made.astype(float)
        except Exception as error:
            return error

    def _table(self, rows: list[RawRow]) -> Any:
        given, arrays = zip(*rows, strict=True), []
        for column, gap in zip(self._columns, self._gaps, strict=True):
            values = [1.0] * len(rows) if column.kind == "unused" else next(given)
            values = [gap if is_missing(value) else value for value in values]
            arrays.append(
                np.array(values, object if column.kind == "text" or gap is None else float)
            )
        names = fitted_on(self._transformer)[1]
        if names is None:
            return np.stack(arrays, axis=1)
        import pandas as pd

        series = (pd.Series(array, dtype=array.dtype) for array in arrays)
        return pd.DataFrame(dict(zip(names, series, strict=True)))


def fitted_on(transformer: Any) -> tuple[int | None, list[str] | None]:
    """How many columns it was fitted on, and their names if they had any."""
    while steps := getattr(transformer, "steps", None):
        # A pipeline asks its first step, which may be a passthrough.
        transformer = next((s for _, s in steps if not isinstance(s, str | None)), None)
    names = getattr(transformer, "feature_names_in_", None)
    return getattr(transformer, "n_features_in_", None), None if names is None else list(names)
