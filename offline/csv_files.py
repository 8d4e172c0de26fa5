"""Read a CSV file, whose header is the line that names the model's columns."""

import csv
import re
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ..errors import InputError
from .cells import UNKNOWN_MARK
from .data import Chunk, Data, folded, row_name
from .lines import CHUNK_CHARACTERS, open_text

SEPARATORS = ",;\t|"
HEAD_LINES = 50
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
_DECIMAL_COMMA = re.compile(_DECIMAL.replace("MARK", ","))
_DECIMAL_POINT = _DECIMAL.replace("MARK", "[.]")

csv.field_size_limit(1 << 30)


@dataclass(frozen=True)
class _Layout:
    path: Path
    skipped: int
    separator: str
    names: list[str]


def open_csv(path: Path, wanted: Collection[str], *, typed: bool) -> Data:
    """Cells stay the text that they are, unless `typed`: then a column of numbers holds numbers."""
    used = {folded(name) for name in wanted}
    layout = _find_header(path, used)
    rows = last_line = 0
    empty: list[int] = []
    decimal = UNKNOWN_MARK if layout.separator == ";" else "."
    possible = {k: list(_NUMBERS) for k in range(len(layout.names)) if typed}
    for table, lines in _chunks(layout, empty):
        if not rows and _has_decimal_commas(table.slice(0, HEAD_LINES), layout, used):
            decimal = ","
        if decimal == UNKNOWN_MARK and any(map(_has_decimal_points, table.columns)):
            decimal = "."
        rows, last_line = rows + len(table), lines[-1]
        possible = {k: _fitting(table[k], kinds) for k, kinds in possible.items()}
    gaps = [line for line in empty if line < last_line]
    notes = (f"Empty rows left out: {len(gaps):,}, the first at line {gaps[0]}.",) if gaps else ()
    # As a float, 1.234 would have been read before its decimal mark was questioned.
    readable = list(_NUMBERS) if decimal == "." else [pa.int64()]
    kinds = {k: kinds[0] for k, kinds in possible.items() if kinds and kinds[0] in readable}
    return Data(path, layout.names, rows, partial(_read, layout, kinds), decimal, notes)


def _has_decimal_commas(head: pa.Table, layout: _Layout, used: set[str]) -> bool:
    cells = (cell for name in layout.names if folded(name) in used for cell in head[name])
    # In a file with commas between its cells, a comma within a number stays an error.
    return layout.separator != "," and any(_DECIMAL_COMMA.fullmatch(c.as_py()) for c in cells)


def _has_decimal_points(column: pa.ChunkedArray) -> bool:
    return pc.any(pc.match_substring_regex(column, _DECIMAL_POINT)).as_py()


def _fitting(column: pa.ChunkedArray, kinds: list[pa.DataType]) -> list[pa.DataType]:
    return [k for k in kinds if pc.all(pc.match_substring_regex(column, _NUMBERS[k])).as_py()]


def _find_header(path: Path, wanted: set[str]) -> _Layout:
    with open_text(path) as file:
        lines = list(islice(file, HEAD_LINES))
    choices = []
    for index, line in enumerate(lines):
        for separator in SEPARATORS if line.strip() else ():
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            hits = len(wanted & set(map(folded, cells)))
            choices.append(((hits, -index, len(cells)), _Layout(path, index + 1, separator, cells)))
    if not choices:
        raise InputError(f"{path} is empty.")
    _, layout = max(choices, key=lambda choice: choice[0])
    seen: set[str] = set()
    for k, name in enumerate(layout.names):
        if name in seen:
            if folded(name) in wanted:
                raise InputError(f"{path} has two columns named {name!r}. Rename or delete one.")
            layout.names[k] = f"{name} (column {k + 1})".strip()
        seen.add(name)
    return layout


def _read(layout: _Layout, kinds: dict[int, pa.DataType], size: int) -> Iterator[Chunk]:
    for table, lines in _chunks(layout, []):
        columns = table.columns
        for k, kind in kinds.items():
            columns[k] = pc.if_else(pc.equal(columns[k], ""), None, columns[k]).cast(kind)
        yield pa.Table.from_arrays(columns, layout.names), lines


def _chunks(layout: _Layout, empty: list[int]) -> Iterator[tuple[pa.Table, np.ndarray]]:
    """Tables of text, with each row's first line. The lines of empty rows go to `empty`."""
    line, count = layout.skipped + 1, 0
    with open_text(layout.path) as file:
        deque(islice(file, layout.skipped), 0)
        while texts := file.readlines(CHUNK_CHARACTERS):
            if table := _tidy_rows(texts, layout):
                lines, line = np.arange(line, line + len(texts)), line + len(texts)
            else:
                table, lines, line = _any_rows(texts, file, layout, line, count, empty)
            if len(lines):
                yield table, lines
            count += len(lines)


def _tidy_rows(texts: list[str], layout: _Layout) -> pa.Table | None:
    """Arrow is the faster parser, but counts no lines and lets a stray quote swallow rows.

    So it gets only lines that are each one whole row, with no space before a cell.
    """
    separator = re.escape(layout.separator)
    cell = rf'("([^"]|"")*"|[^" \x{{feff}}{separator}][^{separator}]*|)'
    lines = pa.array(texts, pa.large_string())
    for pattern in rf"^{cell}({separator}{cell})*\r?\n?$", "[0-9A-Za-z]":
        if pc.match_substring_regex(lines, pattern).false_count:
            return None
    content = lines.buffers()[2]
    try:
        return pyarrow.csv.read_csv(
            pa.BufferReader(content),
            pyarrow.csv.ReadOptions(
                column_names=layout.names, use_threads=False, block_size=len(content) + 1
            ),
            pyarrow.csv.ParseOptions(delimiter=layout.separator),
            pyarrow.csv.ConvertOptions(
                check_utf8=False, column_types=dict.fromkeys(layout.names, pa.string())
            ),
        )
    except pa.ArrowInvalid:  # A row has another number of cells.
        return None


def _any_rows(
    texts: list[str], rest: TextIO, layout: _Layout, first: int, before: int, empty: list[int]
) -> tuple[pa.Table, np.ndarray, int]:
    """The rows that begin in `texts`, their lines, and the line that follows the last of them."""
    width, rows, lines, line = len(layout.names), [], [], first
    # Strict, since a quote that is never closed would swallow the rows after it.
    reader = csv.reader(
        chain(texts, rest), delimiter=layout.separator, skipinitialspace=True, strict=True
    )
    try:
        while reader.line_num < len(texts):
            cells = next(reader)
            if not any(map(str.strip, cells)):
                empty.append(line)
            elif len(cells) < width or any(cells[width:]):
                raise csv.Error(f"it has {len(cells)} cells, and the header {width}")
            else:
                rows.append(cells)
                lines.append(line)
            line = first + reader.line_num
    except csv.Error as error:
        raise InputError(
            f"{layout.path}, {row_name(before + len(rows), f'line {line}')}: {error}. Check its "
            "separators and quotes, or delete the line if it is not a row."
        ) from None
    columns = [pa.array(cells, pa.string()) for cells in islice(zip(*rows, strict=False), width)]
    return pa.table(dict(zip(layout.names, columns, strict=False))), np.array(lines), line
