"""A data set, whatever its format: named columns, read in order, a chunk of rows at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

# The rows, and in a text file the line of each.
type Chunk = tuple[pa.Table, np.ndarray | None]


@dataclass(frozen=True)
class Data:
    path: Path
    names: list[str]
    rows: int
    # Takes the number of rows that suits the caller. A chunk may hold more or fewer.
    read: Callable[[int], Iterator[Chunk]]
    decimal: str = "."
    # What the user should know about how the file was read.
    notes: tuple[str, ...] = ()
    # Whether the columns are the arrays of a NumPy file.
    arrays: bool = False


def folded(name: str) -> str:
    """A name as it is compared where no column has the exact one."""
    return " ".join(name.replace("_", " ").split()).casefold()


def row_name(index: int, place: object = None) -> str:
    """Rows count from one, without the header."""
    return f"row {index + 1}" + (f" ({place})" if place else "")
