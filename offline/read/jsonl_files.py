"""Read JSON Lines: an object to a line, whose keys are the columns."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ...errors import InputError
from .arrow_values import is_list
from .data import Data, TablePart, row_name
from .lines import CHUNK_CHARACTERS, TextFile

MAX_KEYS = 100_000
_MISFITS = (pa.ArrowException, OverflowError, UnicodeError)


def open_jsonl(file: TextFile) -> Data:
    # A key may first appear, or change its type, on the last line: hence a pass over them all.
    kinds: dict[str, pa.DataType] = {}
    beyond_floats = set()
    rows = 0
    for _, records in _objects(file):
        rows += len(records)
        for key in dict.fromkeys(key for record in records for key in record):
            values = [record.get(key) for record in records]
            kinds[key] = _widen(kinds.get(key, pa.null()), values)
            if kinds[key] == pa.int64() and max(abs(value or 0) for value in values) > 2**53:
                beyond_floats.add(key)
        if len(kinds) > MAX_KEYS:
            raise InputError(f"{file.path} has more than {MAX_KEYS:,} different keys.")
    kinds |= {key: pa.json_() for key in beyond_floats if kinds[key] != pa.int64()}
    return Data(file.path, list(kinds), rows, partial(_read, file, kinds))


def _objects(file: TextFile) -> Iterator[tuple[list[int], list[dict[str, Any]]]]:
    """A chunk at a time: the lines that are not empty, and their objects."""
    first, count, path = 1, 0, file.path
    with file.open() as stream:
        while texts := stream.readlines(CHUNK_CHARACTERS):
            filled = {line: text for line, text in enumerate(texts, first) if text.strip()}
            numbered = enumerate(filled.items(), count)
            if records := [_object(text, path, row, line) for row, (line, text) in numbered]:
                yield list(filled), records
            first, count = first + len(texts), count + len(records)


def _object(text: str, path: Path, row: int, line: int) -> dict[str, Any]:
    try:
        if isinstance(record := json.loads(text), dict):
            return record
        problem = "it is not an object"
    except (ValueError, RecursionError) as error:
        problem = f"it is not JSON ({getattr(error, 'msg', error)})"
    raise InputError(
        f"{path}, {row_name(row, f'line {line}')}: {problem}. Write one object to a line, as in "
        '{"x": [1, 2]}.'
    )


def _widen(kind: pa.DataType, values: list[Any]) -> pa.DataType:
    """A type that also holds `values` exactly. Objects and mixtures stay JSON text."""
    try:
        found = _exact_type(values)
        schemas = [pa.schema({"": one}) for one in (kind, found)]
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except _MISFITS:
        return pa.json_()


def _exact_type(values: list[Any]) -> pa.DataType:
    kind = inner = pa.array(values).type
    while is_list(inner):
        inner = inner.value_type
    # Arrow reads true among floats as 1.0.
    blurred = pa.types.is_floating(kind) and bool in set(map(type, values))
    return pa.json_() if blurred or pa.types.is_struct(inner) else kind


def _read(file: TextFile, kinds: dict[str, pa.DataType], size: int) -> Iterator[TablePart]:
    for lines, records in _objects(file):
        columns = {}
        for key, kind in kinds.items():
            values = [record.get(key) for record in records]
            if kind == pa.json_():
                values = [None if value is None else json.dumps(value) for value in values]
            columns[key] = pa.array(values, kind)
        yield pa.table(columns), np.array(lines)
