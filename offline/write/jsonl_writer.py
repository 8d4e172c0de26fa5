"""Write tables of results as JSON Lines."""

import base64
from collections.abc import Iterable
from typing import IO, Any

import orjson
import pyarrow as pa

from ..read.arrow_values import cell_shape, decoded, innermost


def write_jsonl(file: IO[bytes], tables: Iterable[pa.Table]) -> None:
    for table in tables:
        rows = zip(*(json_values(decoded(column)) for column in table.columns), strict=True)
        names = table.column_names
        file.writelines(to_json(dict(zip(names, row, strict=True))) + b"\n" for row in rows)


def to_json(value: object) -> bytes:
    def other(value: object) -> str:
        return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)

    return orjson.dumps(value, other, orjson.OPT_SERIALIZE_NUMPY)


def json_values(column: pa.Array) -> Iterable[Any]:
    if column.type == pa.json_():
        return [text and orjson.Fragment(text) for text in column.to_pylist()]
    if cell_shape(column.type) is not None and not column.null_count:
        values, shape = innermost(column)
        # As NumPy's, a float32 is written with the digits that it has, and no more.
        if pa.types.is_floating(values.type):
            return values.to_numpy(zero_copy_only=False).reshape(shape)
    return column.to_pylist()
