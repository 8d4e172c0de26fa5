"""Write tables of results as NumPy arrays, one for each column."""

import shutil
import tempfile
import zipfile
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy

from ...errors import InputError
from ..read.arrow_values import cell_shape, decoded, innermost, is_text


def write_npz(file: IO[bytes], folder: Path, tables: Iterable[pa.Table]) -> None:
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
                array = _dense(name, decoded(column))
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
