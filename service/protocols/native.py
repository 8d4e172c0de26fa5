"""The protocol of `/predict` and `/uncertainty`: JSON, a form with files, or a bare image."""

from collections.abc import Iterable
from typing import Any
from urllib.parse import parse_qsl

import orjson

from ...errors import InputError
from ..errors import require_known
from ..http.bodies import parse_form, parse_object, to_json
from ..http.exchange import Exchange
from ..serving.catalog import Catalog
from ..serving.merging import Answer
from .calls import ENSEMBLE_OPTIONS, PLAIN_OPTIONS, InferenceRequest, Reply, make_call

PREDICT_FIELDS = ("inputs", "model", *PLAIN_OPTIONS)
UNCERTAINTY_FIELDS = ("inputs", *ENSEMBLE_OPTIONS, *PREDICT_FIELDS[1:])


def decode(catalog: Catalog, sampled: bool, exchange: Exchange, body: bytes) -> InferenceRequest:
    kind = exchange.content_type.lower()
    if kind.startswith(b"multipart/form-data"):
        given = _from_text(parse_form(body, exchange.content_type, exchange.limits), {})
    elif kind.startswith(b"image/"):
        given = {"inputs": [body]}
    else:
        given = parse_object(body)
    if query := exchange.scope["query_string"]:
        given = _from_text(parse_qsl(query.decode("latin-1"), keep_blank_values=True), given)
    served = catalog.find(given.get("model"))
    exchange.model = served.name
    require_known(given, UNCERTAINTY_FIELDS if sampled else PREDICT_FIELDS, "option")
    if given.get("inputs") is None:
        takes = ", ".join(map(str, served.manifest.inputs))
        raise InputError(f"The request has no inputs. The model takes {takes}.")
    return make_call(served, given["inputs"], given, encode, sampled=sampled)


def encode(call: InferenceRequest, answer: Answer) -> Reply:
    origin = {"model": call.served.name, "version": call.served.version}
    return Reply(to_json({"outputs": call.results(answer), **call.ensemble(), **origin}))


def _from_text(parts: Iterable[tuple[str, str | bytes]], given: dict[str, Any]) -> dict[str, Any]:
    """Add a form's or a query's fields. Every file is an input, whatever its field is called."""
    items = []
    for name, value in parts:
        if isinstance(value, bytes) or (name == "inputs" and name not in given):
            items.append(value)
        elif name in given:
            raise InputError(f"{name[:100]!r} is given twice.")
        else:
            given[name] = value if name == "model" else _literal(value)
    return {**given, "inputs": items} if items else given


def _literal(text: str) -> Any:
    try:
        return orjson.loads({"True": "true", "False": "false"}.get(text, text))
    except orjson.JSONDecodeError:
        return text
