"""The first rows of a table's file, as the raw example of an export."""

from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from ...errors import InputError
from ...runtime.bundle.manifest import BATCH, Manifest, TableEncoding, TensorSpec
from .batches import MAX_RUN_ROWS, open_source
from .inputs import raw_columns

MOST_BATCHES = 8


def first_rows(path: Path, encoding: TableEncoding) -> dict[str, Any]:
    spec = TensorSpec(name="", dtype="float32", shape=(BATCH, len(encoding.blank)))
    manifest = Manifest(inputs=(spec,), outputs=(), table=encoding)
    source = open_source(path, manifest, batch_size=MAX_RUN_ROWS)
    table = pa.concat_tables(batch.table for batch in islice(source.batches(), MOST_BATCHES))
    try:
        return raw_columns(encoding, source.plan, table)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
