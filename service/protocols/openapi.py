"""The OpenAPI description of the models being served, and the page that shows it."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any
from urllib.parse import quote

from ..serving.served import Served
from ..settings import Settings
from . import schemas
from .schemas import Schema

# BentoML's own page loads a tracker, and Swagger would send our address to its validator.
SWAGGER_PAGE = b"""<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<title>dropserve</title>
<link rel="icon" href="data:,">
<link rel="stylesheet" href="./static_content/swagger-ui.css">
<div id="page"></div>
<script src="./static_content/swagger-ui-bundle.js"></script>
<script>
// Only the key's holder is told of the models, so the description is fetched again with it.
let key;
const authorize = (original, system) => (given) => {
  key = given.key.value;
  original(given);
  system.specActions.download("./docs.json");
};
SwaggerUIBundle({
  plugins: [() => ({statePlugins: {auth: {wrapActions: {authorize}}}})],
  requestInterceptor: (request) => {
    if (key && request.loadSpec) request.headers.Authorization = `Bearer ${key}`;
    return request;
  },
  url: "./docs.json", dom_id: "#page", validatorUrl: null, tryItOutEnabled: true,
  defaultModelsExpandDepth: -1, syntaxHighlight: false,
});
</script>
</html>
"""

_ERRORS = {
    400: "The request is wrong; the message says how.",
    401: "The API key is missing or wrong.",
    403: "The server has no API key, and was not called on loopback.",
    404: "There is no such model or version.",
    408: "The body did not arrive in time.",
    413: "The request or its reply is past a limit.",
    415: "The body's type or compression is not one that the server takes.",
    503: "The server is overloaded or not ready. See Retry-After.",
    504: "The request ran past the time limit.",
}


def describe(models: Sequence[Served], settings: Settings) -> dict[str, Any]:
    paths = {"/predict": _native("predict", models, settings)}
    if settings.uncertainty:
        paths["/uncertainty"] = _native("uncertainty", models, settings)
    for served in models:
        paths |= _v2(served, settings)
    paths["/v2"] = _page("v2", "The server's name, version and extensions", schemas.OBJECT)
    for path, summary in (("live", "Whether the server answers"), ("ready", "Loaded and warmed")):
        paths[f"/v2/health/{path}"] = _page("v2", summary, schemas.OBJECT, secured=False)
        paths[f"/{path}z"] = _page("operations", summary, None, secured=False)
    paths["/metrics"] = _page("operations", "Prometheus metrics", None)

    return _document("\n\n".join(map(_signature, models)), paths, settings)


def describe_locked(reason: str, settings: Settings) -> dict[str, Any]:
    """For a caller who may not use the models: nothing of them, and Swagger's box for the key."""
    advice = " Press Authorize to see the models." if settings.api_key else ""
    return _document(reason + advice, {}, settings)


def _document(about: str, paths: dict[str, Any], settings: Settings) -> dict[str, Any]:
    description: dict[str, Any] = {
        "openapi": "3.0.3",
        "info": {"title": "dropserve", "version": version("dropserve"), "description": about},
        "servers": [{"url": "."}],
        "paths": paths,
    }
    if settings.api_key:
        description["components"] = {
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}
        }
        description["security"] = [{"key": []}]
    return description


def _signature(served: Served) -> str:
    """An indented block, in which Markdown leaves the user's names as they are."""
    lines = [f"{served.name}, version {served.version}"]
    lines += [f"  takes {spec}" for spec in served.manifest.inputs]
    if table := served.manifest.table:
        lines.append(f"  encoded from records of {', '.join(column.name for column in table.used)}")
    if served.model.preprocessor:
        lines.append(f"  or {served.model.preprocessor.kind}s")
    lines += [f"  gives {spec}" for spec in served.manifest.outputs]
    return "\n".join("    " + " ".join(line.splitlines()) for line in lines)


def _native(route: str, models: Sequence[Served], settings: Settings) -> dict[str, Any]:
    sampled = route == "uncertainty"
    if sampled:
        models = [served for served in models if served.manifest.sampler] or models
    options = schemas.options(settings.limits, sampled=sampled)
    content = {
        "application/json": {
            "schema": schemas.either([schemas.request(served, options) for served in models]),
            "examples": {
                served.name: {"value": schemas.example(served, sampled=sampled)}
                for served in models
            },
        }
    }
    if raw := [served for served in models if served.model.preprocessor]:
        content["multipart/form-data"] = {"schema": schemas.form(raw, options)}
    summary = "Monte Carlo estimates" if sampled else "What the plain network returns"
    return {"post": _operation("inference", summary, schemas.REPLY, content)}


def _v2(served: Served, settings: Settings) -> dict[str, Any]:
    sampled = settings.uncertainty and served.manifest.sampler is not None
    body = {
        "schema": schemas.v2_request(served, schemas.options(settings.limits, sampled=sampled)),
        "example": schemas.v2_example(served),
    }
    summary = "Inference; the parameter samples asks for uncertainty"
    infer = _operation("v2", summary, schemas.V2_REPLY, {"application/json": body})
    infer["responses"]["200"]["content"]["application/octet-stream"] = {}
    path = f"/v2/models/{quote(served.name)}"
    return {
        f"{path}/infer": {"post": infer},
        path: _page("v2", "The model's inputs and outputs", schemas.OBJECT),
        f"{path}/ready": _page("v2", "Whether the model is ready", schemas.OBJECT),
    }


def _operation(tag: str, summary: str, reply: Schema, content: dict[str, Any]) -> dict[str, Any]:
    answers = {200: ("The answer.", reply)} | {s: (m, schemas.ERROR) for s, m in _ERRORS.items()}
    return {
        "tags": [tag],
        "summary": summary,
        "requestBody": {"required": True, "content": content},
        "responses": {
            str(status): {"description": meaning, "content": {"application/json": {"schema": s}}}
            for status, (meaning, s) in answers.items()
        },
    }


def _page(tag: str, summary: str, reply: Schema | None, *, secured: bool = True) -> dict[str, Any]:
    content = {"application/json": {"schema": reply}} if reply else {"text/plain": {}}
    responses: dict[str, Any] = {"200": {"description": summary, "content": content}}
    responses |= {str(s): {"description": _ERRORS[s]} for s in ((401, 503) if secured else (503,))}
    operation = {"tags": [tag], "summary": summary, "responses": responses}
    return {"get": operation if secured else {**operation, "security": []}}
