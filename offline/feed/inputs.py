"""Turn some rows of a batch into what a model takes: images, texts, columns or arrays."""

from typing import Any

import numpy as np
import pyarrow as pa

from ...errors import InputError
from ...runtime.bundle.manifest import Manifest, TableEncoding, TensorSpec
from ...runtime.inputs.arrays import convert
from ...runtime.inputs.encoding.cells import Written
from ...runtime.inputs.tables import from_columns
from ..read.arrow_values import decoded, numbers, take, to_values
from .batches import Batch, InputMapping


def inputs_of(manifest: Manifest, plan: InputMapping, batch: Batch, rows: np.ndarray) -> Any:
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
    if manifest.table and plan.match.kind == "records":
        return raw_columns(manifest.table, plan, table)
    pairs = zip(manifest.inputs, plan.match.columns, strict=True)
    if manifest.table:
        # One array may be raw rows, whose gaps are yet to be filled.
        return {spec.name: numbers(table, n, plan.decimal, finite=False) for spec, (n,) in pairs}
    return {spec.name: _tensor(table, names, spec, plan.decimal) for spec, names in pairs}


def raw_columns(encoding: TableEncoding, plan: InputMapping, table: pa.Table) -> dict[str, Any]:
    """The bundle, and not the look of a cell, decides whether a column holds text or numbers."""
    columns: dict[str, Any] = {}
    for column, name in zip(encoding.used, plan.match.columns[0], strict=True):
        if column.kind != "text":
            columns[column.name] = numbers(table, name, plan.decimal, finite=False)
        elif (cells := decoded(table[name])).type == pa.json_():
            columns[column.name] = to_values(cells)
        else:
            columns[column.name] = Written(cells) if plan.all_text else cells
    return columns


def _texts(plan: InputMapping, table: pa.Table) -> list[list[str]]:
    columns = [to_values(decoded(table[name])) for name in plan.match.columns[0]]
    if any(isinstance(cell, list | dict | bytes) for column in columns for cell in column):
        raise InputError("It holds a list, an object or bytes, where text is expected.")
    rows = zip(*columns, strict=True)
    return [["" if cell is None else str(cell) for cell in cells] for cells in rows]


def _tensor(table: pa.Table, names: tuple[str, ...], spec: TensorSpec, decimal: str) -> np.ndarray:
    columns = [numbers(table, name, decimal, finite=spec.finite) for name in names]
    if len(columns) == 1 and columns[0].ndim > 1:
        array = columns[0]
    elif all(column.ndim == 1 for column in columns):
        # So that a stray category is refused by its column's name.
        for index, column in enumerate(columns) if spec.ranges or spec.vocabulary else ():
            convert(column + 0, spec.column(index, names[index]))
        array = from_columns(columns, spec)
    else:
        raise InputError("A column holds a list, where one number is expected.")
    if array.dtype == bool:  # A yes/no column is an ordinary feature.
        array = array.astype(spec.dtype)
    if spec.batch_axis is None:
        if (array != array[0]).any():
            raise InputError(f"Rows that differ in {spec.name!r} cannot share a run.")
        return np.asarray(array[0])
    return np.moveaxis(array, 0, min(spec.batch_axis, array.ndim - 1))
