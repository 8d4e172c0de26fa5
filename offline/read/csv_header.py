"""Find a CSV file's separator and its header, which is the line that names the model's columns."""

import csv
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Any

from ...errors import InputError
from .data import folded
from .lines import MAX_LINE_CHARACTERS, TextFile

SEPARATORS = ",;\t|"
HEAD_LINES = 50
# Room for a flattened image of 3 x 256 x 256. Each column costs kilobytes, however short its cells.
MAX_COLUMNS = 200_000

csv.field_size_limit(MAX_LINE_CHARACTERS)


@dataclass(frozen=True)
class CsvLayout:
    file: TextFile
    # The lines above the first row.
    skipped: int
    separator: str
    names: list[str]


def cell_reader(lines: Iterable[str], separator: str, *, strict: bool = True) -> Any:
    """The dialect. Unless it is strict, a quote that is never closed swallows the rows after it."""
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def find_layout(file: TextFile, wanted: Collection[str]) -> CsvLayout:
    known, lines = set(map(folded, wanted)), []
    with file.open() as stream:
        room = MAX_LINE_CHARACTERS // 8
        for line in islice(file.lines(stream), HEAD_LINES):
            lines.append(line)
            if (room := room - len(line)) < 0:
                break

    def rank(choice: tuple[int, str]) -> tuple[int, int, int]:
        cells, _ = _first_row(lines[choice[0] :], choice[1])
        return len(known & set(map(folded, set(cells)))), -choice[0], len(cells)

    choices = [(k, one) for k, line in enumerate(lines) if line.strip() for one in SEPARATORS]
    if not choices:
        raise InputError(f"{file.path} is empty.")
    index, separator = max(choices, key=rank)
    cells, height = _first_row(lines[index:], separator)
    if len(cells) > MAX_COLUMNS:
        raise InputError(
            f"{file.path} has more than {MAX_COLUMNS:,} columns. Save it as .npz or .parquet."
        )
    return CsvLayout(file, index + height, separator, _distinct(cells, known, file))


def _first_row(lines: list[str], separator: str) -> tuple[list[str], int]:
    """Its cells, and how many lines they fill: a spreadsheet's heading may be wrapped."""
    try:
        reader = cell_reader(lines, separator)
        return next(reader), reader.line_num
    except csv.Error:  # A title need not close its quotes.
        return next(cell_reader(lines[:1], separator, strict=False)), 1


def _distinct(cells: list[str], known: set[str], file: TextFile) -> list[str]:
    names: dict[str, None] = {}
    for column, name in enumerate(cells, 1):
        if name in names and folded(name) in known:
            raise InputError(f"{file.path} has two columns named {name!r}. Rename or delete one.")
        while name in names:
            name = f"{name} (column {column})".strip()
        names[name] = None
    return list(names)
