"""Open a file or a folder of images as `Data`."""

import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from ...errors import DropserveError, InputError
from ...runtime.bundle.manifest import Manifest
from .arrow_values import NAMED_MARKS
from .csv_files import open_csv
from .data import Data, TablePart
from .image_folders import open_images
from .jsonl_files import open_jsonl
from .lines import TextFile
from .numpy_files import open_numpy


def open_data(
    path: Path,
    manifest: Manifest,
    wanted: Collection[str],
    encoding: str,
    decimal: str | None = None,
) -> Data:
    """`wanted` holds the names that a header may have."""
    if decimal not in (None, *NAMED_MARKS):
        raise InputError(f"The decimal mark must be '.' or ',', and not {decimal!r}.")
    marks = decimal and NAMED_MARKS[decimal]
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    with reading(path):
        path.stat()
        if path.is_dir():
            data = open_images(path, manifest)
        elif suffix in (".csv", ".tsv", ".txt"):
            data = open_csv(TextFile(path, encoding), wanted, marks)
        elif suffix in (".jsonl", ".ndjson"):
            data = open_jsonl(TextFile(path, encoding))
        elif suffix in (".npy", ".npz"):
            data = open_numpy(path, manifest)
        elif suffix in (".parquet", ".pq"):
            with pq.ParquetFile(path) as file:
                schema, rows = file.schema_arrow, file.metadata.num_rows
            index = _counted_index(schema, rows)
            data = Data(path, [*index, *schema.names], rows, partial(_read_parquet, path, index))
        else:
            raise InputError(
                f"{path} is not a .csv, .tsv, .parquet, .jsonl, .npy or .npz file, nor a folder "
                "of images. Save it as one of those."
            )
    if not data.rows:
        raise InputError(f"{path} has no rows.")
    return replace(data, decimal=marks) if marks else data


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Name the file in whatever a parser says of it."""
    try:
        yield
    except DropserveError:
        raise
    except (OSError, ValueError, EOFError, pa.ArrowException, zipfile.error, zlib.error) as error:
        cause = getattr(error, "strerror", None) or f"it is damaged or of another kind ({error})"
        raise InputError(f"{path} cannot be read: {cause}.") from None


def _counted_index(schema: pa.Schema, rows: int) -> dict[str, range]:
    """pandas saves evenly spaced ids as a range in the metadata, and not as a column."""
    saved = (schema.pandas_metadata or {}).get("index_columns", ())
    ranges = {
        str(one["name"]): range(one["start"], one["stop"], one["step"])
        for one in saved
        if isinstance(one, dict) and one["name"] not in (None, *schema.names)
    }
    return {name: ids for name, ids in ranges.items() if len(ids) == rows}


def _read_parquet(path: Path, index: dict[str, range], size: int) -> Iterator[TablePart]:
    first = 0
    # Without a buffer, a whole row group is held at once.
    with pq.ParquetFile(path, buffer_size=1 << 16, pre_buffer=False) as file:
        for batch in file.iter_batches(size, use_threads=False):
            table = pa.table(batch).replace_schema_metadata()
            for name, ids in index.items():
                table = table.add_column(0, name, pa.array(ids[first : first + len(table)]))
            first += len(table)
            yield table, None
