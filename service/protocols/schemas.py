"""JSON schemas of a served model's requests and replies, with examples that run."""

import base64
import io
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...runtime.answers.estimate import FIELDS
from ...runtime.answers.options import MAX_SEED, options_for
from ...runtime.bundle.manifest import TableColumn, TableEncoding, TensorSpec
from ..serving.served import Served
from ..settings import Limits
from .calls import ENSEMBLE_OPTIONS
from .tensors import BYTES, DATATYPES, DTYPES, column_tensors

type Schema = dict[str, Any]

OBJECT: Schema = {"type": "object"}
_TEXT: Schema = {"type": "string"}
_FLAG: Schema = {"type": "boolean"}
_COUNT: Schema = {"type": "integer", "minimum": 1}
# More categories than this would swamp the page.
_MOST_LISTED = 100


def _list(items: Schema, **more: Any) -> Schema:
    return {"type": "array", "items": items, **more}


def _object(required: Schema, optional: Schema | None = None) -> Schema:
    properties = required | {name: _or_null(one) for name, one in (optional or {}).items()}
    schema = {**OBJECT, "properties": properties, "additionalProperties": False}
    return {**schema, "required": list(required)} if required else schema


def _or_null(schema: Schema) -> Schema:
    """A null is the same as a key left out."""
    if "anyOf" in schema:
        return {"anyOf": [*map(_or_null, schema["anyOf"])]}
    choices = {"enum": [*schema["enum"], None]} if "enum" in schema else {}
    return {**schema, **choices, "nullable": True} if schema else schema


def either(choices: Sequence[Schema]) -> Schema:
    return choices[0] if len(choices) == 1 else {"anyOf": list(choices)}


ERROR = _object({"error": _TEXT})
REPLY = _object(
    {
        "outputs": {**OBJECT, "description": "By name: an array, or arrays by field."},
        "model": _TEXT,
        "version": _TEXT,
    },
    {"samples": _COUNT, "seed": {"type": "integer"}},
)
_V2_TENSOR = {"name": _TEXT, "datatype": _TEXT, "shape": _list({"type": "integer"})}
V2_REPLY = _object(
    {
        "model_name": _TEXT,
        "model_version": _TEXT,
        "outputs": _list(_object(_V2_TENSOR, {"data": _list({}), "parameters": OBJECT})),
    },
    {"id": _TEXT, "parameters": OBJECT},
)


def options(limits: Limits, *, sampled: bool) -> Schema:
    ensemble = {
        "samples": {**_COUNT, "minimum": 2, "maximum": limits.samples},
        "seed": {"type": "integer", "minimum": 0, "maximum": MAX_SEED},
        "tolerance": {"type": "number", "minimum": 0, "exclusiveMinimum": True},
        "return_samples": _FLAG,
        "coverage": {"type": "number", "minimum": 0, "maximum": 1},
        "fields": either([_list({**_TEXT, "enum": list(FIELDS)}, minItems=1), _TEXT]),
    }
    known = {name: ensemble.get(name, {}) for name in ENSEMBLE_OPTIONS if sampled}
    return known | {
        "top": {**_COUNT, "description": "Give this many of the likeliest labels."},
        "truncate": {**_FLAG, "description": "Cut a text that is too long."},
    }


def request(served: Served, known: Schema) -> Schema:
    specs = served.manifest.inputs
    forms = [_object({spec.name: _array(spec) for spec in specs})]
    if len(specs) == 1:
        forms.append(_array(specs[0]))
    if served.manifest.table:
        forms = _records(served.manifest.table) + forms
    elif served.manifest.takes_one_table:
        table = {**OBJECT, "required": list(sum(served.manifest.table_columns.values(), ()))}
        forms += table, _list(table, minItems=1)
    if preprocessor := served.model.preprocessor:
        item = {**_TEXT, "format": "byte"} if preprocessor.kind == "image" else _TEXT
        pair = [_list(item, minItems=2, maxItems=2)] if preprocessor.kind == "text" else []
        forms += item, _list(either([item, *pair]), minItems=1)
    schema = _object({"inputs": either(forms)}, {"model": _one_of([served.name]), **known})
    return {"title": served.name, **schema}


def form(models: Sequence[Served], known: Schema) -> Schema:
    files = _list({**_TEXT, "format": "binary"}, minItems=1)
    # Swagger fills each field that it shows with a made-up value, unless it has a default.
    defaults = {**options_for(models[0].manifest).ensemble, "top": 5, "truncate": False}
    if not all(served.manifest.has_probabilities for served in models):
        del defaults["top"]
    shown = {name: {**known[name], "default": v} for name, v in defaults.items() if name in known}
    names = {**_one_of([served.name for served in models]), "default": models[0].name}
    properties = {"inputs": files, "model": names, **shown}
    return {**OBJECT, "required": ["inputs"], "properties": properties}


def v2_request(served: Served, known: Schema) -> Schema:
    table = served.manifest.table
    takes = [column.name for column in table.used] if table else map(str, served.manifest.inputs)
    tensor = _object(
        {
            "name": {**_TEXT, "description": ", ".join(takes)},
            "shape": _list(_COUNT),
            "datatype": _one_of([*DTYPES, BYTES]),
            "data": _list({}),
        },
        {"parameters": OBJECT},
    )
    how = _object({}, {"binary_data": _FLAG, "classification": _COUNT, "content_type": _TEXT})
    whole = {**_COUNT, "minimum": 0}
    more = {"binary_data_output": _FLAG, "timeout": whole, "priority": whole, "content_type": _TEXT}
    return _object(
        {"inputs": _list(tensor, minItems=1)},
        {
            "id": _TEXT,
            "model_name": _one_of([served.name]),
            "parameters": _object({}, known | more),
            "outputs": _list(_object({"name": _TEXT}, {"parameters": how})),
        },
    )


def example(served: Served, *, sampled: bool) -> dict[str, Any]:
    fields = {"model": served.name, **(options_for(served.manifest).ensemble if sampled else {})}
    if table := served.manifest.table:
        return {**fields, "inputs": [{column.name: column.example for column in table.used}]}
    if (item := _example_item(served)) is None:
        return {**fields, "inputs": served.trial.inputs}
    top = {"top": 5} if served.manifest.has_probabilities else {}
    return {**fields, **top, "inputs": [item]}


def v2_example(served: Served) -> dict[str, Any]:
    if table := served.manifest.table:
        pairs = zip(column_tensors(table), table.used, strict=True)
        return {"inputs": [{**one, "shape": [1], "data": [c.example]} for one, c in pairs]}
    if item := _example_item(served):
        name = served.model.preprocessor and served.model.preprocessor.kind
        return {"inputs": [{"name": name, "shape": [1], "datatype": BYTES, "data": [item]}]}
    return {
        "inputs": [
            {"name": name, "shape": a.shape, "datatype": DATATYPES[a.dtype], "data": a.ravel()}
            for name, a in served.trial.inputs.items()
        ]
    }


def _example_item(served: Served) -> str | None:
    if (preprocessor := served.model.preprocessor) is None:
        return None
    if preprocessor.kind == "text":
        return "An example."
    from PIL import Image

    Image.new("RGB", (8, 8), "grey").save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def _one_of(names: list[str]) -> Schema:
    return {**_TEXT, "enum": names}


def _records(table: TableEncoding) -> list[Schema]:
    """A list of records, one record, or a list for each column. Other keys are ignored."""
    cells = {column.name: _cell(column) for column in table.used}
    record = {**OBJECT, "properties": cells, "required": list(cells)}
    columns = {name: _list(cell, minItems=1) for name, cell in cells.items()}
    return [_list(record, minItems=1), record, {**record, "properties": columns}]


def _cell(column: TableColumn) -> Schema:
    schema: Schema = {"type": "string" if column.kind == "text" else column.kind}
    missing = len(column.categories)
    if missing + 1 in column.refused and 0 < missing <= _MOST_LISTED:
        schema["enum"] = [c for k, c in enumerate(column.categories) if k not in column.refused]
    return schema if missing in column.refused else _or_null(schema)


def _array(spec: TensorSpec) -> Schema:
    kind = np.dtype(spec.dtype).kind
    schema: Schema = {"type": {"f": "number", "b": "boolean"}.get(kind, "integer")}
    if not spec.finite:
        schema |= {"nullable": True}
    if spec.vocabulary:
        schema |= {"minimum": 0, "maximum": spec.vocabulary - 1}
    for axis in reversed(spec.shape):
        sizes = {"minItems": axis, "maxItems": axis} if isinstance(axis, int) else {"minItems": 1}
        schema = _list(schema, **sizes)
    return {**schema, "description": str(spec)}
