"""Write tables of results, one after another, into one file."""

import base64
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import IO, Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.lib import format as npy

from ..errors import InputError
from .cells import cell_shape, innermost, is_text, plain

SUFFIXES = (".csv", ".tsv", ".parquet", ".jsonl", ".npz")
ROW_GROUP_BYTES = 16 << 20
# A cell of more values than this is written as one JSON list.
MAX_SPREAD = 4096
_FORMULA = r"(?s)^[=+\-@\t\r]."
_NUMBER = r"^[+-][0-9.,]+([eE][+-]?[0-9]+)?$"


@contextmanager
def staged_file(destination: Path) -> Iterator[Path]:
    """Yield a path, whose file takes the place of `destination` if the block succeeds."""
    target = destination.resolve()
    if target.is_dir():
        raise InputError(f"{destination} is a folder. Name a file.")
    nearest = next(parent for parent in target.parents if parent.exists())
    try:
        with tempfile.TemporaryDirectory(prefix=".dropserve-", dir=nearest) as work:
            yield Path(work, "partial")
            target.parent.mkdir(parents=True, exist_ok=True)
            Path(work, "partial").replace(target)
    except OSError as error:
        raise InputError(f"{destination} cannot be written: {error.strerror or error}.") from None


def write(
    path: Path, suffix: str, tables: Iterator[pa.Table], classes: Mapping[str, Sequence[str]]
) -> None:
    """`classes` names the values of a column of lists, and of the columns COLUMN.FIELD."""
    first = next(tables)
    every = chain([first], tables)
    with path.open("wb") as file:
        if suffix == ".parquet":
            _write_parquet(file, first.schema, every)
        elif suffix == ".npz":
            _write_npz(file, path.parent, every)
        elif suffix == ".jsonl":
            for table in every:
                rows = zip(*(_json_values(plain(column)) for column in table.columns), strict=True)
                names = table.column_names
                file.writelines(_json(dict(zip(names, row, strict=True))) + b"\n" for row in rows)
        else:
            separator = "\t" if suffix == ".tsv" else ","
            header = [name for field in first.schema for name in _headings(field, classes)]
            names = _csv_text(pa.array(header), separator).to_pylist()
            file.write(f"{separator.join(names)}\n".encode())
            for table in every:
                cells = [_csv_cells(plain(column), separator) for column in table.columns]
                lines = pc.binary_join_element_wise(*cells, separator, null_handling="replace")
                file.write("\n".join([*lines.to_pylist(), ""]).encode())


def _write_parquet(file: IO[bytes], schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    # A dictionary only slows columns of floats down.
    texts = [field.name for field in schema if is_text(field.type)]
    with pq.ParquetWriter(file, schema, use_dictionary=texts) as writer:
        group, size = [], 0
        for table in tables:
            group.append(table)
            size += table.nbytes + 1000 * table.num_columns
            if size >= ROW_GROUP_BYTES:
                writer.write_table(pa.concat_tables(group))
                group, size = [], 0
        if group:
            writer.write_table(pa.concat_tables(group))


def _write_npz(file: IO[bytes], folder: Path, tables: Iterable[pa.Table]) -> None:
    """An archive takes one array at a time, so the numbers wait on disk."""
    texts: dict[str, list[str]] = {}
    spools: dict[str, tuple[IO[bytes], np.dtype, tuple[int, ...]]] = {}
    rows = 0
    with ExitStack() as stack, zipfile.ZipFile(file, "w") as archive:
        for table in tables:
            rows += len(table)
            for name, column in zip(table.column_names, table.columns, strict=True):
                if is_text(column.type):
                    texts.setdefault(name, []).extend(column.fill_null("").to_pylist())
                    continue
                array = _dense(name, plain(column))
                if name not in spools:
                    spool = stack.enter_context(tempfile.TemporaryFile(dir=folder))
                    spools[name] = spool, array.dtype, array.shape[1:]
                if array.shape[1:] != spools[name][2]:
                    raise _ragged(name)
                spools[name][0].write(array.tobytes())
        for name, (numbers, dtype, shape) in spools.items():
            header = {"descr": dtype.str, "fortran_order": False, "shape": (rows, *shape)}
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array_header_1_0(member, header)
                numbers.seek(0)
                shutil.copyfileobj(numbers, member)
        for name, values in texts.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array(member, np.array(values))


def _dense(name: str, column: pa.Array) -> np.ndarray:
    """The column as an array, in which a bad row is NaN, or else zero."""
    good = column.drop_null() if column.null_count else column
    try:
        values, shape = innermost(good)
    except InputError:
        raise _ragged(name) from None
    cell = cell_shape(column.type) or shape[1:]
    array = values.to_numpy(zero_copy_only=False).reshape(len(good), *cell)
    if not column.null_count:
        return array
    whole = np.full((len(column), *cell), np.nan if array.dtype.kind == "f" else 0, array.dtype)
    whole[column.is_valid().to_numpy(zero_copy_only=False)] = array
    return whole


def _ragged(name: str) -> InputError:
    return InputError(
        f"The rows of {name!r} differ in shape, so they are no array. Write .parquet or .jsonl."
    )


def _json(value: object) -> bytes:
    def other(value: object) -> str:
        return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)

    return orjson.dumps(value, other, orjson.OPT_SERIALIZE_NUMPY)


def _json_values(column: pa.Array) -> Iterable[Any]:
    if column.type == pa.json_():
        return [text and orjson.Fragment(text) for text in column.to_pylist()]
    if cell_shape(column.type) is not None and not column.null_count:
        values, shape = innermost(column)
        # As NumPy's, a float32 is written with the digits that it has, and no more.
        if pa.types.is_floating(values.type):
            return values.to_numpy(zero_copy_only=False).reshape(shape)
    return column.to_pylist()


def _spread(kind: pa.DataType) -> tuple[int, ...] | None:
    """The shape of a cell that gets a CSV column for each of its values."""
    shape = cell_shape(kind)
    return shape if shape and 0 < np.prod(shape) <= MAX_SPREAD else None


def _headings(field: pa.Field, classes: Mapping[str, Sequence[str]]) -> list[str]:
    shape = _spread(field.type)
    if shape is None or np.prod(shape) == 1:
        return [field.name]
    names = classes.get(field.name) or classes.get(field.name.rpartition(".")[0]) or ()
    if shape != (len(names),):
        names = [".".join(map(str, index)) for index in np.ndindex(shape)]
    return [f"{field.name}.{name}" for name in names]


def _csv_cells(column: pa.Array, separator: str) -> pa.Array:
    kind = column.type
    if shape := _spread(kind):
        size = int(np.prod(shape))
        texts = _csv_cells(innermost(column.drop_null())[0], separator).fill_null("")
        lists = pa.ListArray.from_arrays(np.arange(0, len(texts) + 1, size), texts)
        gaps = pa.repeat(separator * (size - 1), len(column))
        return pc.replace_with_mask(gaps, column.is_valid(), pc.binary_join(lists, separator))
    if pa.types.is_primitive(kind) or pa.types.is_decimal(kind):
        return column.cast(pa.string())
    if not is_text(kind):
        values = column.to_pylist() if kind == pa.json_() else _json_values(column)
        column = pa.array([v if v is None or type(v) is str else _json(v).decode() for v in values])
    return _csv_text(column.cast(pa.string()), separator)


def _csv_text(text: pa.Array, separator: str) -> pa.Array:
    """Marked as text where a spreadsheet would run it, and quoted where it must be."""
    formula = pc.match_substring_regex(text, _FORMULA)
    if formula.true_count:
        formula = pc.and_not(formula, pc.match_substring_regex(text, _NUMBER))
    if formula.true_count:
        text = pc.if_else(formula, pc.binary_join_element_wise("'", text, ""), text)
    special = pc.match_substring_regex(text, f'["\r\n{separator}]')
    if special.true_count:
        quoted = pc.binary_join_element_wise('"', pc.replace_substring(text, '"', '""'), '"', "")
        text = pc.if_else(special, quoted, text)
    return text
