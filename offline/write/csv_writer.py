"""Write tables of results as CSV, in which a text stays text for a spreadsheet too."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..read.arrow_values import cell_shape, decoded, innermost, is_text
from .jsonl_writer import json_values, to_json

# A cell of more values than this is written as one JSON list.
MAX_SPREAD = 4096
_FORMULA = r"(?s)^[=+\-@\t\r]."
_NUMBER = r"^[+-][0-9.,]+([eE][+-]?[0-9]+)?$"


def write_csv(
    file: IO[bytes],
    schema: pa.Schema,
    tables: Iterable[pa.Table],
    classes: Mapping[str, Sequence[str]],
    separator: str,
) -> None:
    header = [name for field in schema for name in _headings(field, classes)]
    names = _csv_text(pa.array(header), separator).to_pylist()
    file.write(f"{separator.join(names)}\n".encode())
    for table in tables:
        cells = []
        for text, group in groupby(map(decoded, table.columns), lambda c: c.type == pa.string()):
            columns = list(group)
            joined = _harmless(columns, separator) if text else None
            cells += [joined] if joined else [_csv_cells(one, separator) for one in columns]
        lines = _join([_join(cells, separator), ""], "\n")
        file.write(lines.buffers()[2])


def _join(columns: Sequence[pa.Array], separator: str) -> pa.Array:
    return pc.binary_join_element_wise(*columns, separator, null_handling="replace")


def _harmless(columns: Sequence[pa.Array], separator: str) -> pa.Array | None:
    """The columns joined, if no cell needs a mark or quotes: one search in place of hundreds."""
    joined = _join(columns, separator)
    cell = rf'([+-][0-9.]+([eE][+-]?[0-9]+)?|[^=+\-@\t"\r\n{separator}][^"\r\n{separator}]*|)'
    matches = pc.match_substring_regex(joined, f"^{cell}({separator}{cell})*$")
    codes = np.frombuffer(joined.buffers()[2], np.uint8)
    inner = np.count_nonzero(codes == ord(separator)) - len(joined) * (len(columns) - 1)
    return None if matches.false_count or inner else joined


def _spread(kind: pa.DataType) -> tuple[int, ...] | None:
    """The shape of a cell that gets a CSV column for each of its values."""
    shape = cell_shape(kind)
    return shape if shape and 0 < np.prod(shape) <= MAX_SPREAD else None


def _headings(field: pa.Field, classes: Mapping[str, Sequence[str]]) -> list[str]:
    shape = _spread(field.type)
    if shape is None or np.prod(shape) == 1:
        return [field.name]
    names = classes.get(field.name) or classes.get(field.name.rpartition(".")[0]) or ()
    if shape != (len(names),):
        names = [".".join(map(str, index)) for index in np.ndindex(shape)]
    return [f"{field.name}.{name}" for name in names]


def _csv_cells(column: pa.Array, separator: str) -> pa.Array:
    kind = column.type
    if shape := _spread(kind):
        size = int(np.prod(shape))
        texts = _csv_cells(innermost(column.drop_null())[0], separator).fill_null("")
        lists = pa.ListArray.from_arrays(np.arange(0, len(texts) + 1, size), texts)
        gaps = pa.repeat(separator * (size - 1), len(column))
        return pc.replace_with_mask(gaps, column.is_valid(), pc.binary_join(lists, separator))
    if pa.types.is_primitive(kind) or pa.types.is_decimal(kind):
        return column.cast(pa.string())
    if not is_text(kind):
        values = column.to_pylist() if kind == pa.json_() else json_values(column)
        column = pa.array(
            [v if v is None or type(v) is str else to_json(v).decode() for v in values]
        )
    return _csv_text(column.cast(pa.string()), separator)


def _csv_text(text: pa.Array, separator: str) -> pa.Array:
    """Marked as text where a spreadsheet would run it, and quoted where it must be."""
    formula = pc.match_substring_regex(text, _FORMULA)
    if formula.true_count:
        formula = pc.and_not(formula, pc.match_substring_regex(text, _NUMBER))
    if formula.true_count:
        text = pc.if_else(formula, pc.binary_join_element_wise("'", text, ""), text)
    special = pc.match_substring_regex(text, f'["\r\n{separator}]')
    if special.true_count:
        quoted = pc.binary_join_element_wise('"', pc.replace_substring(text, '"', '""'), '"', "")
        text = pc.if_else(special, quoted, text)
    return text
