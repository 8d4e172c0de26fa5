"""Cut a CSV file into blocks of rows, whose cells are text.

Python's reader defines the dialect. Arrow's is several times faster, but counts no lines and lets a
stray quote swallow rows, so it gets only blocks in which each line is plainly one whole row.
"""

import csv
import io
import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ...errors import InputError
from .csv_header import CsvLayout, cell_reader
from .data import row_name
from .lines import CHUNK_CHARACTERS


@dataclass(frozen=True)
class CsvBlock:
    layout: CsvLayout
    # The line on which each row begins, and the lines of the empty rows among them.
    lines: np.ndarray
    empty: list[int]
    # Tidy lines wait as UTF-8 until their cells are needed, which to count them they are not.
    content: bytes | pa.Table

    def may_hold(self, character: bytes) -> bool:
        return not isinstance(self.content, bytes) or character in self.content

    def table(self) -> pa.Table:
        if not isinstance(self.content, bytes):
            return self.content
        names = self.layout.names
        return pyarrow.csv.read_csv(
            pa.BufferReader(self.content),
            pyarrow.csv.ReadOptions(
                column_names=names, use_threads=False, block_size=len(self.content) + 1
            ),
            pyarrow.csv.ParseOptions(delimiter=self.layout.separator),
            # Arrow builds a table of the spellings of null for each column, at many kilobytes.
            pyarrow.csv.ConvertOptions(
                check_utf8=False, null_values=[], column_types=dict.fromkeys(names, pa.string())
            ),
        )


def blocks(layout: CsvLayout) -> Iterator[CsvBlock]:
    line, rows = layout.skipped + 1, 0
    with layout.file.open() as file:
        rest = layout.file.lines(file)
        deque(islice(rest, layout.skipped), 0)
        while text := file.read(CHUNK_CHARACTERS):
            text += next(rest, "")
            content = text.encode()
            if count := _tidy_lines(content, layout):
                block, line = (
                    CsvBlock(layout, np.arange(line, line + count), [], content),
                    line + count,
                )
            else:
                block, line = _any_rows(text, rest, layout, line, rows)
            rows += len(block.lines)
            yield block


def _tidy_lines(content: bytes, layout: CsvLayout) -> int:
    """How many lines there are, if each is one full row with no space before a cell; or else 0."""
    codes, width = np.frombuffer(content, np.uint8), len(layout.names)
    starts = np.concatenate([[0], np.flatnonzero(codes[:-1] == ord("\n")) + 1, [len(codes)]])
    lines = pa.LargeStringArray.from_buffers(
        len(starts) - 1, pa.py_buffer(starts), pa.py_buffer(content)
    )
    if b"\r" in content and (codes[1:][codes[:-1] == ord("\r")] != ord("\n")).any():
        return 0
    if content.startswith("\ufeff".encode()):  # Arrow would drop it.
        return 0
    separator = re.escape(layout.separator)
    if pc.match_substring_regex(lines, "[0-9A-Za-z]").false_count:
        return 0
    if b'"' in content or b" " in content:
        cell = rf'("([^"]|"")*"|[^" {separator}][^{separator}]*|)'
        if pc.match_substring_regex(lines, rf"^{cell}({separator}{cell})*\r?\n?$").false_count:
            return 0
    between = np.flatnonzero(codes == ord(layout.separator))
    if b'"' in content:
        quotes = np.flatnonzero(codes == ord('"'))
        # Quotes pair up unless one stands within a bare cell, as in 5" disk.
        opening = quotes[::2][quotes[::2] > 0]
        if not np.isin(codes[opening - 1], list(f'{layout.separator}\n"'.encode())).all():
            return 0
        between = between[quotes.searchsorted(between) % 2 == 0]
    return len(lines) if (np.diff(between.searchsorted(starts)) == width - 1).all() else 0


def _any_rows(
    text: str, rest: Iterable[str], layout: CsvLayout, first: int, before: int
) -> tuple[CsvBlock, int]:
    """The rows that begin in `text`, and the line that follows the last of them."""
    texts = io.StringIO(text, newline="").readlines()
    width, rows, lines, empty, line = len(layout.names), [], [], [], first
    reader = cell_reader(chain(texts, rest), layout.separator)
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
            f"{layout.file.path}, {row_name(before + len(rows), f'line {line}')}: {error}. Check "
            "its separators and quotes, or delete the line if it is not a row."
        ) from None
    columns = [pa.array(cells, pa.string()) for cells in islice(zip(*rows, strict=False), width)]
    table = pa.table(dict(zip(layout.names, columns, strict=False)))
    return CsvBlock(layout, np.array(lines), empty, table), line
