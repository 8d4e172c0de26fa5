"""Move values between Arrow columns, whose cells may hold lists, and NumPy arrays."""

import json
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import InputError

# The decimal mark of a file that shows neither, or both. Each number must then speak for itself.
UNKNOWN_MARK = "?"
# A mark that the user names comes with the other as its separator of thousands.
NAMED_MARKS = {".": ".,", ",": ",."}
_NAME_THE_MARK = "Name the file's decimal mark with --decimal . or --decimal ,"
_GROUPED = r"^[+-]?[1-9]\d{{0,2}}([{1}]\d{{3}})+([{0}]\d*)?$"
_MISSING = ["", "na", "n/a", "#n/a", "<na>", "null", "none"]
_MAYBE_THOUSANDS = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def cell_shape(kind: pa.DataType) -> tuple[int, ...] | None:
    """The shape that every cell has, or None where cells may differ."""
    shape = []
    while isinstance(kind, pa.FixedSizeListType):
        shape.append(kind.list_size)
        kind = kind.value_type
    return None if pa.types.is_nested(kind) else tuple(shape)


def to_column(array: np.ndarray, *, fixed: bool = True) -> pa.Array:
    """A cell for each index of the first axis. Unless `fixed`, others may have other lengths."""
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder())
    if array.dtype.kind == "S":
        array = np.strings.decode(array, "utf-8", "replace")
    column = pa.array(array.ravel())
    for size in reversed(array.shape[1:]):
        if fixed:
            column = pa.FixedSizeListArray.from_arrays(column, size)
        else:
            column = pa.ListArray.from_arrays(np.arange(0, len(column) + 1, size or 1), column)
    return column


def innermost(column: pa.Array) -> tuple[pa.Array, list[int]]:
    """The values of a column of lists, end to end, and the shape that they fill."""
    shape = [len(column)]
    while is_list(column.type):
        lengths = pc.list_value_length(column).unique().to_pylist()
        if None in lengths:
            raise InputError("is empty")
        if len(lengths) > 1:
            raise InputError("holds lists of unequal length")
        shape.append(lengths[0] if lengths else 0)
        column = column.flatten()
    return column, shape


def decoded(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """The column in one piece, with categories spelled out."""
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def take(table: pa.Table, rows: np.ndarray) -> pa.Table:
    return table.slice(rows[0], len(rows)) if (np.diff(rows) == 1).all() else table.take(rows)


def numbers(table: pa.Table, name: str, decimal: str, *, finite: bool) -> np.ndarray:
    try:
        array = _to_numbers(decoded(table[name]), decimal)
    except InputError as error:
        raise InputError(f"{name!r} {error}.") from None
    if finite and array.dtype.kind == "f" and not np.isfinite(array).all():
        raise InputError(f"{name!r} is empty, or holds NaN or infinity.")
    return array


def to_values(column: pa.Array) -> list[Any]:
    if column.type == pa.json_():
        return [text and json.loads(text) for text in column.to_pylist()]
    return column.to_pylist()


def _to_numbers(column: pa.Array, decimal: str = ".") -> np.ndarray:
    """A column as an array, with NaN for an empty cell. An error continues "The column ..."."""
    if isinstance(column, pa.FixedShapeTensorArray):
        return column.to_numpy_ndarray()
    if column.type == pa.json_():
        return _from_json(column.storage)
    if is_text(column.type):
        return _from_text(column.cast(pa.string()), decimal)
    values, shape = innermost(column)
    if is_text(values.type):
        return _from_text(values, decimal).reshape(shape)
    whole = pa.types.is_integer(values.type) or pa.types.is_boolean(values.type)
    if not (whole or pa.types.is_floating(values.type)):
        if not (pa.types.is_decimal(values.type) or pa.types.is_null(values.type)):
            raise InputError(f"holds {values.type}, which is not a number")
        values = values.cast(pa.float64())
    elif whole and values.null_count:
        values = values.cast(pa.float64())
    return values.to_numpy(zero_copy_only=False).reshape(shape)


def _from_text(column: pa.Array, decimal: str) -> np.ndarray:
    if decimal == ".":
        try:
            numbers = column.cast(pa.float64()).to_numpy(zero_copy_only=False)
            if not (np.abs(numbers) >= 2**53).any():
                return numbers
        except pa.ArrowInvalid:
            pass
    text = _trimmed(column)
    if pc.any(pc.starts_with(text, "[")).as_py():
        return _from_json(text)
    text = with_points(text, decimal)
    text = pc.if_else(pc.is_in(pc.ascii_lower(text), pa.array(_MISSING)), None, text)
    for kind in (pa.int64(), pa.float64(), pa.bool_()):
        try:
            return _to_numbers(text.cast(kind))
        except pa.ArrowInvalid:
            continue
    advice = ""
    if decimal not in NAMED_MARKS.values() and _any(column, r"^\W*\d[\d.,]*[.,]\d+\s*$"):
        advice = f". {_NAME_THE_MARK} if it is one"
    raise InputError(f"holds {_shown(column)}, which is not a number{advice}")


def with_points[Cells: (pa.Array, pa.ChunkedArray)](cells: Cells, decimal: str) -> Cells:
    """Numbers as Arrow parses them: with a decimal point, and no separator of thousands."""
    if decimal == ".":
        return cells
    text, mark, named = _trimmed(cells), decimal[0], decimal in NAMED_MARKS.values()
    if named:
        grouped = pc.match_substring_regex(text, _GROUPED.format(*decimal))
        text = pc.if_else(grouped, pc.replace_substring(text, decimal[1], ""), text)
    if mark == "," and _any(text, r"\."):
        advice = "" if named else ". Pass --decimal , if its points mark thousands"
        raise InputError(f"holds {_shown(cells)}, but the file's decimal mark is a comma{advice}")
    if mark == UNKNOWN_MARK and _any(text, _MAYBE_THOUSANDS):
        raise InputError(
            f"holds {_shown(cells)}, whose point or comma may mark thousands, as the file's other "
            f"numbers do not settle it. {_NAME_THE_MARK} to say which"
        )
    return text if mark == "." else pc.replace_substring(text, ",", ".")


def _trimmed[Cells: (pa.Array, pa.ChunkedArray)](cells: Cells) -> Cells:
    return pc.replace_substring(pc.utf8_trim_whitespace(cells), "\N{MINUS SIGN}", "-")


def _any(cells: pa.Array | pa.ChunkedArray, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(cells, pattern)).as_py())


def _from_json(text: pa.Array) -> np.ndarray:
    try:
        column = pa.array([json.loads(cell or "null") for cell in text.to_pylist()])
    except ValueError, OverflowError, RecursionError, pa.ArrowException:
        raise InputError(f"holds {_shown(text)}, which is not a list of numbers") from None
    return _to_numbers(column)


def _shown(column: pa.Array) -> str:
    # A failed batch is split down to single rows, so the first cell is the one that is reported.
    return repr(str(column[0].as_py())[:60])
