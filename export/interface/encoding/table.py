"""Fit a user's transformer, its example and the network's inputs together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from ....errors import ExportError, InputError
from ....runtime.bundle.manifest import BATCH, Check, TableEncoding, TensorSpec
from ....runtime.inputs.arrays import convert
from ....runtime.inputs.encoding.cells import Written, as_list
from ....runtime.inputs.encoding.encoder import TableEncoder
from ....runtime.inputs.encoding.forms import Forms, listed
from ....runtime.inputs.tables import as_table, column_labels
from .description import describe
from .proof import fitted_on, ordinary_rows, plain_encoder, prove
from .translation import Translation

_OWN_ROWS, _MADE_UP_ROWS = 256, 16


@dataclass(frozen=True)
class ProvenTable:
    encoding: TableEncoding
    check: Check
    # What the network itself takes.
    example: Any

    def notes(self, inputs: Sequence[TensorSpec]) -> list[str]:
        """Which columns feed which input, since no check can tell that from a wrong order."""
        names = {
            place: column.name
            for column in self.encoding.used
            for place in (
                *(feature.place for feature in column.numbers),
                *(cell[0] for lookup in column.lookups for cell in lookup if cell),
            )
        }
        notes, start = [], 0
        for spec in inputs:
            places = range(start, start := start + (spec.row_values or 0))
            fed = list(dict.fromkeys(names[place] for place in places if place in names))
            notes.append(f"Preprocessing: {spec.name} is encoded from the columns {listed(fed)}.")
        return notes

    def require_fit(self, inputs: Sequence[TensorSpec]) -> None:
        _require_width(self.encoding, inputs)
        rows = ordinary_rows(self.encoding, _MADE_UP_ROWS)
        try:
            encoder = TableEncoder(self.encoding, inputs)
            arrays = encoder.deal(encoder.encode([*map(list, zip(*rows, strict=True))]))
            for spec in inputs:
                convert(
                    arrays[spec.name], spec.model_copy(update={"ranges": (), "vocabulary": None})
                )
        except InputError as error:
            raise ExportError(
                f"The preprocessing does not fit the model. {error} Its features are dealt to the "
                "model's inputs in turn, so the two must be in one order."
            ) from None


def read_encoding(transformer: Any, columns: Any = None) -> tuple[TableEncoding, list[Any]]:
    """Not yet proven. `columns` names those of a transformer that was fitted on an array."""
    count, names = fitted_on(transformer)
    unfitted = f"The preprocessing ({type(transformer).__name__}) is not fitted. Call its fit()."
    try:
        # Where there is no count, this still names a step that is refused.
        translation = Translation(transformer, count or 0)
    except (AttributeError, KeyError, IndexError, ValueError) as error:
        raise ExportError(
            f"{unfitted} If it is, this version of scikit-learn cannot read it: {error!r}."
        ) from error
    if not count:
        raise ExportError(unfitted)
    if columns is not None and len(columns):
        given = [] if isinstance(columns, Mapping | str) else [*map(str, columns)]
        if len(given) != count or len(set(given)) != count or given != (names or given):
            fitted = f": {', '.join(names)}" if names else ""
            raise ExportError(
                f"columns must name, once each and in order, the {count} columns that the "
                f"preprocessing was fitted on{fitted}."
            )
        names = given
    if not translation.features:
        raise ExportError("The preprocessing drops every column.")
    return describe(translation, names or [f"x{k}" for k in range(count)])


def read_table(
    transformer: Any, example: Any, specs: Sequence[TensorSpec], columns: Any
) -> ProvenTable:
    """`example` is raw rows, the network's own inputs, or None for rows that are made up."""
    count, names = fitted_on(transformer)
    if columns is None and names is None and len(labels := _labels(example)) == count:
        columns = labels
    encoding, gaps = read_encoding(transformer, columns)
    example = example.toarray() if sparse.issparse(example) else example
    try:
        raw = _raw_columns(encoding, example)
        encoded = None if raw is None else plain_encoder(encoding).encode(raw)
    except InputError as error:
        raise ExportError(f"The example does not fit the preprocessing. {error}") from None
    # The cells of a CSV file are not yet values that scikit-learn could be given.
    typed = example is not None and not any(isinstance(column, Written) for column in raw or ())
    own = [as_list(column[:_OWN_ROWS]) for column in raw or ()] if typed else []
    rows, dtype = prove(transformer, encoding, gaps, [*map(list, zip(*own, strict=True))])
    if encoded is not None and specs:
        _require_width(encoding, specs)
        dealt = TableEncoder(encoding, specs).deal(encoded)
        example = {spec.name: dealt[spec.name].astype(spec.dtype) for spec in specs}
    elif encoded is not None:
        example = encoded.astype(
            np.int64 if dtype.kind in "iu" and _is_codes(encoding) else np.float32
        )
    check = Check(name="preprocessing matches scikit-learn", status="passed", detail=f"{rows} rows")
    return ProvenTable(encoding, check, example)


def _labels(example: Any) -> list[str]:
    return column_labels(example) if hasattr(example, "columns") else []


def _raw_columns(encoding: TableEncoding, example: Any) -> list[Any] | None:
    if example is None:
        return [*map(list, zip(*ordinary_rows(encoding, _MADE_UP_ROWS), strict=True))]
    if isinstance(example, tuple) and len(example) == 1:
        (example,) = example
    if isinstance(example, tuple) or hasattr(example, "detach"):
        return None
    table = as_table(example)
    if labels := list(table) if isinstance(table, dict) else _labels(example):
        # Those of the network's inputs, or of the transformer's output.
        if not set(labels) & {column.name for column in encoding.used}:
            return None
    elif isinstance(example, np.ndarray) and example.dtype.kind in "fiu":
        has_text = any(column.kind == "text" for column in encoding.used)
        if has_text or example.shape[1:] != (len(encoding.columns),):
            return None
    return Forms(encoding, [""]).columns(example)


def _is_codes(encoding: TableEncoding) -> bool:
    """Whether each column gives one category's code, as for embeddings."""
    return len(encoding.blank) == len(encoding.used) and not any(c.numbers for c in encoding.used)


def _require_width(encoding: TableEncoding, inputs: Sequence[TensorSpec]) -> None:
    sizes, width = [spec.row_values or 0 for spec in inputs], len(encoding.blank)
    if not all(sizes) or sum(sizes) != width:
        raise ExportError(
            f"The preprocessing makes {width} features of a row, as in x:float32[{BATCH},{width}], "
            f"but the model takes {', '.join(map(str, inputs))}."
        )
