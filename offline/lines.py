"""What the readers of text files share."""

import gzip
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO, TypeVar

from ..errors import InputError

CHUNK_CHARACTERS = 1 << 20

Row = TypeVar("Row")


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig", newline="") as file:
            yield file
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def in_chunks(
    records: Iterable[tuple[int, Row]], length: Callable[[Row], int]
) -> Iterator[tuple[list[int], list[Row]]]:
    """Group numbered rows into chunks of a bounded size: their numbers, and the rows."""
    lines, rows, total = [], [], 0
    for line, row in records:
        lines.append(line)
        rows.append(row)
        total += length(row)
        if total >= CHUNK_CHARACTERS:
            yield lines, rows
            lines, rows, total = [], [], 0
    if rows:
        yield lines, rows
