"""Read a CSV file, whose header is the line that names the model's columns."""

import csv
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import InputError
from .data import Chunk, Data, folded, row_name
from .lines import in_chunks, open_text

SEPARATORS = ",;\t|"
HEAD_LINES = 50
# Neither a leading zero nor a twentieth digit survives as a number, so such a column stays text.
_NUMBERS = {
    pa.int64(): r"^(-?(0|[1-9]\d{0,17}))?$",
    pa.float64(): r"^(-?(0|[1-9]\d{0,14})(\.\d+)?([eE][+-]?\d\d?)?)?$",
}
# 1,234 may be a thousand, so it proves nothing.
_DECIMAL_COMMA = re.compile(r"\s*-?(0,\d+|\d+,(\d\d?|\d{4,}))([eE][+-]?\d+)?\s*")

csv.field_size_limit(1 << 30)


@dataclass(frozen=True)
class _Layout:
    path: Path
    skipped: int
    separator: str
    names: list[str]


def open_csv(path: Path, wanted: Collection[str], *, typed: bool) -> Data:
    """Cells stay the text that they are, unless `typed`: then a column of numbers holds numbers."""
    layout = _find_header(path, {folded(name) for name in wanted})
    head = [cells for _, cells in islice(_records(layout), HEAD_LINES)]
    used = {folded(name) for name in wanted}
    columns = [k for k, name in enumerate(layout.names) if folded(name) in used]
    # In a file with commas between its cells, a comma within a number stays an error.
    commas = layout.separator != "," and any(
        _DECIMAL_COMMA.fullmatch(cells[k]) for cells in head for k in columns
    )
    decimal = "," if commas else "."

    empty: list[int] = []
    rows = last_line = 0
    for last_line, _ in _records(layout, empty):  # noqa: B007
        rows += 1
    gaps = [line for line in empty if line < last_line]
    notes = (f"Empty rows left out: {len(gaps):,}, the first at line {gaps[0]}.",) if gaps else ()
    kinds = _kinds(layout) if typed else {}
    return Data(path, layout.names, rows, partial(_read, layout, kinds), decimal, notes)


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


def _records(layout: _Layout, empty: list[int] | None = None) -> Iterator[tuple[int, list[str]]]:
    """Each row's first line and its cells. The lines of empty rows go to `empty`."""
    width, count = len(layout.names), 0
    with open_text(layout.path) as file:
        # Strict, since a quote that is never closed would swallow the rows after it.
        reader = csv.reader(
            islice(file, layout.skipped, None),
            delimiter=layout.separator,
            skipinitialspace=True,
            strict=True,
        )
        line = layout.skipped + 1
        try:
            for cells in reader:
                if cells and (cells[0].strip() or any(map(str.strip, cells))):
                    if len(cells) < width or any(cells[width:]):
                        raise csv.Error(f"it has {len(cells)} cells, and the header {width}")
                    yield line, cells if len(cells) == width else cells[:width]
                    count += 1
                elif empty is not None:
                    empty.append(line)
                line = layout.skipped + reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"{layout.path}, {row_name(count, f'line {line}')}: {error}. Check its separators "
                "and quotes, or delete the line if it is not a row."
            ) from None


def _read(layout: _Layout, kinds: dict[int, pa.DataType], size: int) -> Iterator[Chunk]:
    for lines, rows in in_chunks(_records(layout), lambda cells: len("".join(cells)) + 8):
        columns = [pa.array(cells, pa.string()) for cells in zip(*rows, strict=True)]
        for k, kind in kinds.items():
            columns[k] = pc.if_else(pc.equal(columns[k], ""), None, columns[k]).cast(kind)
        yield pa.Table.from_arrays(columns, layout.names), np.array(lines)


def _kinds(layout: _Layout) -> dict[int, pa.DataType]:
    """The type of each column that holds nothing but numbers."""
    possible = {k: list(_NUMBERS) for k in range(len(layout.names))}
    for table, _ in _read(layout, {}, 0):
        for k, kinds in possible.items():
            fits = [pc.all(pc.match_substring_regex(table[k], _NUMBERS[kind])) for kind in kinds]
            possible[k] = [kind for kind, fit in zip(kinds, fits, strict=True) if fit.as_py()]
    return {k: kinds[0] for k, kinds in possible.items() if kinds}
