"""Read `.npy` and `.npz` files a few rows at a time, however large they are."""

import math
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy

from ...errors import InputError
from ...runtime.bundle.manifest import Manifest
from .arrow_values import to_column
from .data import Data, TablePart, folded


@dataclass(frozen=True)
class _Stored:
    member: str | None
    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype
    # None for an input that all rows share.
    axis: int | None


def open_numpy(path: Path, manifest: Manifest) -> Data:
    first = next(spec for spec in manifest.inputs if spec.batch_axis is not None)
    axes = {folded(spec.name): spec.batch_axis for spec in manifest.inputs}
    members: dict[str, str | None] = {first.name: None}
    if path.suffix.lower() == ".npz":
        with zipfile.ZipFile(path) as archive:
            members = {member.removesuffix(".npy"): member for member in archive.namelist()}
    if not members:
        raise InputError(f"{path} holds no arrays.")
    stored = {}
    for name, member in members.items():
        with _opened(path, member) as (_, shape, fortran, dtype):
            axis = axes.get(folded(name), 0)
            if axis is not None and axis >= len(shape):
                axis = None
            stored[name] = _Stored(member, shape, fortran, dtype, axis)

    lengths = {name: a.shape[a.axis] for name, a in stored.items() if a.axis is not None}
    if not lengths:
        raise InputError(f"{path} holds no array with rows. The model takes {first}.")
    leader = max(lengths, key=lambda name: (folded(name) in axes, math.prod(stored[name].shape)))
    rows, notes = lengths[leader], []
    for name, array in list(stored.items()):
        problem = None
        if array.dtype.hasobject:
            problem = "it holds pickled objects, which are never loaded. Save numbers or strings"
        elif array.dtype.kind == "c" or 0 in array.shape[1:]:
            problem = f"it is {array.dtype} of shape {list(array.shape)}"
        elif lengths.get(name, rows if folded(name) in axes else 0) != rows:
            problem = f"its shape is {list(array.shape)}, and {leader!r} has {rows:,} rows"
        if problem and (name == leader or folded(name) in axes):
            raise InputError(f"The array {name!r} of {path} cannot be used: {problem}.")
        if problem:
            notes.append(f"The array {name!r} is left out: {problem}.")
            del stored[name]
    names = [field for name, array in stored.items() for field in array.dtype.names or [name]]
    return Data(path, names, rows, partial(_read, path, stored, rows), ".", (*notes,), arrays=True)


@contextmanager
def _opened(
    path: Path, member: str | None
) -> Iterator[tuple[IO[bytes], tuple[int, ...], bool, np.dtype]]:
    with ExitStack() as stack:
        file: IO[bytes] = stack.enter_context(path.open("rb"))
        if member is not None:
            file = stack.enter_context(stack.enter_context(zipfile.ZipFile(file)).open(member))
        old = npy.read_magic(file) == (1, 0)
        yield file, *(npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)


def _read(path: Path, stored: Mapping[str, _Stored], rows: int, size: int) -> Iterator[TablePart]:
    for parts in zip(*(_parts(path, array, rows, size) for array in stored.values()), strict=True):
        columns: dict[str, pa.Array] = {}
        for name, part in zip(stored, parts, strict=True):
            arrays = {field: part[field] for field in part.dtype.names or ()} or {name: part}
            columns |= {field: to_column(array) for field, array in arrays.items()}
        yield pa.table(columns), None


def _parts(path: Path, array: _Stored, rows: int, size: int) -> Iterator[np.ndarray]:
    spans = ((start, min(start + size, rows)) for start in range(0, rows, size))
    with _opened(path, array.member) as (file, *_):
        if array.axis == 0 and not array.fortran:
            for start, stop in spans:
                shape = (stop - start, *array.shape[1:])
                data = file.read(math.prod(shape) * array.dtype.itemsize)
                yield np.frombuffer(data, array.dtype, math.prod(shape)).reshape(shape)
            return
        # A row is scattered over the array, and an archive's member cannot be mapped.
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(file, copy)
            copy.flush()
            for start, stop in spans:
                order = "F" if array.fortran else "C"
                whole = np.memmap(copy, array.dtype, "r", 0, array.shape, order)  # type: ignore[call-overload]
                if array.axis is None:
                    yield np.repeat(np.array(whole)[None], stop - start, axis=0)
                else:
                    yield np.array(np.moveaxis(whole, array.axis, 0)[start:stop], order="C")
