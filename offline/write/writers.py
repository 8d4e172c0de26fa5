"""Write tables of results, one after another, into one file."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from ..read.arrow_values import is_text
from .csv_writer import write_csv
from .jsonl_writer import write_jsonl
from .npz_writer import write_npz

SUFFIXES = (".csv", ".tsv", ".parquet", ".jsonl", ".npz")
ROW_GROUP_BYTES = 16 << 20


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
            write_npz(file, path.parent, every)
        elif suffix == ".jsonl":
            write_jsonl(file, every)
        else:
            write_csv(file, first.schema, every, classes, "\t" if suffix == ".tsv" else ",")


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
