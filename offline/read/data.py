"""A data set, whatever its format: named columns, read in order, a chunk of rows at a time."""

import os
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

PATH, LABEL = "path", "label"

# The rows, and in a text file the line of each.
type TablePart = tuple[pa.Table, np.ndarray | None]


@dataclass(frozen=True)
class Data:
    path: Path
    names: list[str]
    rows: int
    # Takes the number of rows that suits the caller. A chunk may hold more or fewer.
    read: Callable[[int], Iterator[TablePart]]
    decimal: str = "."
    # What the user should know about how the file was read.
    notes: tuple[str, ...] = ()
    # Whether the columns are the arrays of a NumPy file.
    arrays: bool = False
    # In a folder, each row's file. Its name need not be text, as that in the column is.
    files: Sequence[str] = ()
    # Where every cell is text: takes the columns that are read as numbers, and those of them that
    # are to hold numbers in the chunks too. Gives the data that reads them so.
    with_numbers: Callable[[Sequence[str], Sequence[str]], Data] | None = None


def shown(name: str | os.PathLike[str]) -> str:
    r"""A file's name as text, with \xe9 for a byte that is not UTF-8."""
    return os.fsencode(name).decode("utf-8", "backslashreplace")


def folded(name: str) -> str:
    """A name as it is compared where no column has the exact one."""
    return " ".join(unicodedata.normalize("NFC", name).replace("_", " ").split()).casefold()


def row_name(index: int, place: object = None) -> str:
    """Rows count from one, without the header."""
    return f"row {index + 1}" + (f" ({place})" if place else "")
