"""Read a CSV file, and tell how it writes its numbers."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from ...errors import InputError
from .arrow_values import UNKNOWN_MARK, with_points
from .csv_header import CsvLayout, find_layout
from .csv_rows import CsvBlock, blocks
from .data import Data, TablePart
from .lines import TextFile

# Neither a leading zero nor a twentieth digit survives as a number, so such a column stays text.
_NUMBERS = {
    pa.int64(): r"^(-?(0|[1-9]\d{0,17}))?$",
    pa.float64(): r"^(-?(0|[1-9]\d{0,14})(\.\d+)?([eE][+-]?\d\d?)?)?$",
}
# 1,234 may be a thousand, so it proves nothing.
_DECIMAL = (
    "^\\s*[-+\N{MINUS SIGN}]?"
    r"((0\d*|\d{4,})?MARK\d+|\d+MARK(\d{0,2}|\d{4,}|\d+[eE][+-]?\d+))([eE][+-]?\d+)?\s*$"
)
# Whoever writes three decimals writes 950.000, so a column with both of these may count thousands.
_POINTED, _UNPOINTED = r"^\s*\W?[1-9]\d{0,2}\.\d{3}\s*$", r"^\s*[-+]?\d{1,3}((\.\d{3}){2,})?\s*$"


def open_csv(file: TextFile, wanted: Collection[str], decimal: str | None = None) -> Data:
    """Cells stay the text that they are. `wanted` holds the names that the header may have."""
    layout = find_layout(file, wanted)
    rows = gaps = empty = first_gap = 0
    for block in blocks(layout):
        first_gap = first_gap or min(block.empty, default=0)
        if len(block.lines):
            rows += len(block.lines)
            gaps = empty + sum(line < block.lines[-1] for line in block.empty)
        empty += len(block.empty)
    notes = (f"Empty rows left out: {gaps:,}, the first at line {first_gap}.",) if gaps else ()
    data = Data(file.path, layout.names, rows, partial(_read, layout, {}, "."), notes=notes)
    return replace(data, with_numbers=partial(_with_numbers, data, layout, decimal))


def _with_numbers(
    data: Data, layout: CsvLayout, named: str | None, numeric: Sequence[str], typed: Sequence[str]
) -> Data:
    decimal = named or _decimal_mark(layout, numeric)
    possible = {name: list(_NUMBERS) for name in typed}
    for block in _filled(layout) if typed else ():
        table = block.table()
        possible = {name: _fitting(table[name], kinds, decimal) for name, kinds in possible.items()}
    kinds = {name: kinds[0] for name, kinds in possible.items() if kinds}
    return replace(data, read=partial(_read, layout, kinds, decimal), decimal=decimal)


def _decimal_mark(layout: CsvLayout, numeric: Sequence[str]) -> str:
    """Only a column of numbers proves a mark: elsewhere 05.01 may be a date, and 1,2 a list."""
    # In a file with commas between its cells, a comma within a number stays an error.
    if layout.separator == "," or not numeric:
        return "."
    proved: set[str] = set()
    doubt = layout.separator == ";"
    for block in _filled(layout):
        if marks := [mark for mark in ".," if mark not in proved and block.may_hold(mark.encode())]:
            table = block.table()
            proved |= {mark for mark in marks if _has_decimals(table.select(numeric), mark)}
            doubt = doubt or (not proved and "," in marks and _has_decimals(table, ","))
    if len(proved) == 1:
        return proved.pop()
    return UNKNOWN_MARK if proved or doubt or _may_count_thousands(layout, numeric) else "."


def _may_count_thousands(layout: CsvLayout, numeric: Sequence[str]) -> bool:
    def columns_with(pattern: str, names: Collection[str], sign: bytes) -> set[str]:
        tables = (block.table() for block in _filled(layout) if not sign or block.may_hold(sign))
        return {
            name
            for table in (tables if names else ())
            for name in names
            if pc.any(pc.match_substring_regex(table[name], pattern)).as_py()
        }

    return bool(columns_with(_UNPOINTED, columns_with(_POINTED, numeric, b"."), b""))


def _has_decimals(table: pa.Table, mark: str) -> bool:
    cells = pa.concat_arrays([chunk for column in table.columns for chunk in column.chunks])
    return pc.match_substring_regex(cells, _DECIMAL.replace("MARK", f"[{mark}]")).true_count > 0


def _fitting(column: pa.ChunkedArray, kinds: list[pa.DataType], decimal: str) -> list[pa.DataType]:
    try:
        column = with_points(column, decimal)
    except InputError:  # It stays text, and its row is named when it is run.
        return []
    return [k for k in kinds if pc.all(pc.match_substring_regex(column, _NUMBERS[k])).as_py()]


def _filled(layout: CsvLayout) -> Iterator[CsvBlock]:
    return (block for block in blocks(layout) if len(block.lines))


def _read(
    layout: CsvLayout, kinds: dict[str, pa.DataType], decimal: str, size: int
) -> Iterator[TablePart]:
    for block in _filled(layout):
        table = block.table()
        if kinds:
            columns = dict(zip(layout.names, table.columns, strict=True))
            for name, kind in kinds.items():
                cells = with_points(columns[name], decimal)
                columns[name] = pc.if_else(pc.equal(cells, ""), None, cells).cast(kind)
            table = pa.table(columns)
        yield table, block.lines
