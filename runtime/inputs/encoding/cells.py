"""Read one column, however it is held: as numbers, or as the places of its categories."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from ....errors import InputError
from ...bundle.manifest import TableColumn

# How a file of text spells a missing value, in lower case.
MISSING_WORDS = ("", "na", "n/a", "#n/a", "<na>", "null", "none", "nan")
_PLAIN = {float, int, bool, type(None)}
_NUMBERS = (Real, Decimal, np.bool_)
# Below this many rows, finding a column's distinct values first takes longer than it saves.
_MANY_ROWS = 200


@dataclass(frozen=True)
class Written:
    """An Arrow column from a file such as CSV, whose every cell is text, a missing one too."""

    column: Any

    def __len__(self) -> int:
        return len(self.column)


def is_missing(cell: Any) -> bool:
    if type(cell) is float:
        return cell != cell
    if cell is None or type(cell).__name__ in ("NAType", "NaTType"):
        return True
    return isinstance(cell, _NUMBERS) and bool(cell != cell)


def as_list(column: Any) -> list[Any]:
    if hasattr(column, "to_pylist"):
        return column.to_pylist()
    return column if type(column) is list else np.asarray(column, object).tolist()


def wrong_cell(name: str, row: int, rows: int, problem: str) -> InputError:
    where = f" in row {row + 1} of {rows}" if rows > 1 else ""
    return InputError(f"The column {name!r}{where} {problem}.")


def shown(cell: Any) -> str:
    if isinstance(cell, int) and cell.bit_length() > 200:
        return "a huge number"
    return repr(cell.item() if isinstance(cell, np.generic) else cell)[:60]


def read_numbers(column: Any, name: str) -> np.ndarray | list[Any]:
    """Values that NumPy makes floats of, a missing one NaN, with no text parsed on the way."""
    if type(column) is not list:
        array = np.asarray(column)
        if array.dtype.kind in "fiub":
            return array
        # As objects, some of NumPy's dates would be integers.
        column = list(array) if array.dtype.kind in "mM" else as_list(column)
    if _PLAIN.issuperset(map(type, column)):
        return column
    for row, cell in enumerate(column):
        if not (_is_number(cell) or is_missing(cell)):
            raise wrong_cell(name, row, len(column), f"holds {shown(cell)}, which is not a number")
    return [None if is_missing(cell) else cell for cell in column]


def _is_number(cell: Any) -> bool:
    return isinstance(cell, _NUMBERS) and not isinstance(cell, np.timedelta64)


class Categories:
    """Gives each cell a slot: its category's index, then one for missing and one for unknown."""

    def __init__(self, column: TableColumn) -> None:
        self._column = column
        self.missing, self.unknown = len(column.categories), len(column.categories) + 1
        self._slots: dict[Any, int] = {name: k for k, name in enumerate(column.categories)}
        self._slots[None] = self.missing

    def __call__(self, column: Any) -> np.ndarray | list[int]:
        if type(column) is list:
            return self._look_up(column, written=False)
        written = isinstance(column, Written)
        column = column.column if written else column
        if len(column) >= _MANY_ROWS:
            # Where that fails, a cell is at fault, and the slow way names its row.
            with suppress(InputError, TypeError, NotImplementedError):
                if found := _distinct(column):
                    codes, values = found
                    return np.array(self._look_up([*values, None], written=written))[codes]
        return self._look_up(as_list(column), written=written)

    def _look_up(self, cells: list[Any], *, written: bool) -> list[int]:
        slots: list[Any]
        try:
            slots = list(map(self._slots.get, cells))
        except TypeError:
            slots = [self._slots.get(c) if isinstance(c, str | Real) else None for c in cells]
        if None in slots:
            for row in [row for row, slot in enumerate(slots) if slot is None]:
                try:
                    slots[row] = self._other(cells[row], written)
                except InputError as error:
                    problem = f"holds {shown(cells[row])}, {error}"
                    raise wrong_cell(self._column.name, row, len(cells), problem) from None
        return slots

    def _other(self, cell: Any, written: bool) -> int:
        """A cell of the wrong type is refused: as an unknown category it might pass unseen."""
        if is_missing(cell):
            return self.missing
        if self._column.kind != "text":
            if not _is_number(cell) or abs(cell) == np.inf:
                raise InputError("and its categories are numbers or booleans")
            # A fraction that was a float32 in training has other digits as a double.
            single = float(np.float32(cell)) if abs(cell) < 2**23 else 0
            return self._slots.get(single if single % 1 else cell, self.unknown)
        if isinstance(cell, bytes):
            try:
                # A binary tensor has no null.
                return self._slots.get(cell.decode(), self.unknown if cell else self.missing)
            except UnicodeDecodeError:
                raise InputError("which is not UTF-8") from None
        if isinstance(cell, str):
            if not written:
                return self.unknown
            gap = cell.strip().lower() in MISSING_WORDS
            return self._only(
                self._spellings.get(_bare(cell), [self.missing if gap else self.unknown])
            )
        if isinstance(cell, bool | np.bool_):
            return self._only(self._spellings.get(str(cell).lower(), ()))
        if _is_number(cell) and self._numerals:
            return self._only(self._numerals.get(cell, [self.unknown]))
        raise InputError("and its categories are text")

    def _only(self, slots: Sequence[int]) -> int:
        if len(slots) == 1:
            return slots[0]
        names = " or ".join(shown(self._column.categories[slot]) for slot in slots[:5])
        raise InputError(f"which may be {names}" if slots else "and its categories are text")

    @cached_property
    def _spellings(self) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}
        for slot, name in enumerate(self._column.categories):
            found.setdefault(_bare(str(name)), []).append(slot)
        return found

    @cached_property
    def _numerals(self) -> dict[Any, list[int]]:
        """The categories that spell a number, as codes do that were made text for training."""
        found: dict[Any, list[int]] = {}
        for slot, name in enumerate(map(str, self._column.categories)):
            with suppress(ValueError):
                found.setdefault(int(name) if name.isdecimal() else float(name), []).append(slot)
        return found


def _bare(text: str) -> str:
    """Without what a file may change: the spaces around a cell, and the case of a boolean."""
    text = text.strip()
    return text.lower() if text.lower() in ("true", "false") else text


def _distinct(column: Any) -> tuple[np.ndarray, list[Any]] | None:
    """Each cell's index among the distinct values, or -1, where pandas or Arrow can tell."""
    if hasattr(column, "factorize"):
        codes, values = column.factorize()
        return codes, values.tolist()
    if not hasattr(column, "dictionary_encode"):
        return None
    whole = column.combine_chunks() if hasattr(column, "chunks") else column
    coded = whole.dictionary_encode()
    return coded.indices.cast("int64").fill_null(-1).to_numpy(), coded.dictionary.to_pylist()
