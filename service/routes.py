"""Our routes, as ASGI middleware: what is not ours goes on to BentoML's own application."""

import asyncio
import re
from functools import partial
from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.types import ASGIApp, Receive, Scope, Send

from . import metrics
from .errors import Reason, Refusal
from .handler import Handler, error_reply
from .http.access import Access
from .http.bodies import to_json
from .http.exchange import PIECE_BYTES
from .protocols import native, v2
from .protocols.calls import Reply
from .protocols.decoding import Decode
from .protocols.openapi import SWAGGER_PAGE, describe, describe_locked
from .settings import Settings

_MODEL = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?(?:/(infer|ready|config))?")
# Probes cannot send a key, and Swagger must load before one can be typed into it.
_OPEN = re.compile(r"/(|livez|readyz|healthz|v2/health/(live|ready)|static_content/[\w.-]+)")
_PAGES = ("/", "/docs.json", "/metrics", "/v2", "/v2/health/live", "/v2/health/ready")


class Routes:
    def __init__(self, app: ASGIApp, handler: Handler, settings: Settings, access: Access) -> None:
        self._access = access
        self._app, self._handler, self._settings = app, handler, settings
        self._catalog = catalog = handler.catalog
        self._native: dict[str, Decode] = {"/predict": partial(native.decode, catalog, False)}
        if settings.uncertainty:
            self._native["/uncertainty"] = partial(native.decode, catalog, True)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            reply = await self._route(scope, receive) if scope["type"] == "http" else None
        except Exception as error:
            reply = error_reply(error)
        if reply is None:
            return await self._app(scope, receive, send)
        headers = [
            (b"content-type", reply.content_type),
            (b"content-length", b"%d" % len(reply.body)),
            *reply.headers,
        ]
        start = {"type": "http.response.start", "status": reply.status, "headers": headers}
        if len(reply.body) > PIECE_BYTES:
            return await self._handler.deliver(start, reply.body, send)
        await send(start)
        await send({"type": "http.response.body", "body": reply.body})

    async def _route(self, scope: Scope, receive: Receive) -> Reply | None:
        path = scope["path"]
        model = _MODEL.fullmatch(path)
        if decode := self._native.get(path):
            route = path[1:]
        elif model and model[3] == "infer":
            route, decode = "v2", partial(v2.decode, self._catalog, model[1], model[2])
        else:
            route = ""
        if refusal := self._access.refusal(scope):
            if path == "/docs.json":
                _require_method(scope, "GET", "HEAD")
                return _json(describe_locked(str(refusal), self._settings))
            if not _OPEN.fullmatch(path):
                if route:
                    metrics.count_request("", route, refusal.status, 0.0)
                raise refusal
        if decode:
            _require_method(scope, "POST")
            return await self._handler.answer(route, decode, scope, receive)
        if model or path in _PAGES:
            _require_method(scope, "GET", "HEAD")
            return await (self._model_page(*model.groups()) if model else self._page(path))
        if path == "/v2/repository/index":
            _require_method(scope, "POST")
            await self._handler.until_loaded()
            models = self._catalog.models.values()
            return _json([{"name": m.name, "version": m.version, "state": "READY"} for m in models])
        if path == "/uncertainty":
            raise Refusal(
                Reason.UNKNOWN, "There is no /uncertainty: this server runs with --no-uncertainty."
            )
        if path.startswith("/v2/"):
            raise Refusal(Reason.UNKNOWN, "There is no such route. GET /docs.json lists them.")
        return None

    async def _page(self, path: str) -> Reply:
        if path == "/":
            return Reply(SWAGGER_PAGE, content_type=b"text/html; charset=utf-8")
        if path == "/metrics":
            text = await asyncio.to_thread(metrics.exposition)
            return Reply(text, content_type=CONTENT_TYPE_PLAIN_0_0_4.encode())
        if path == "/docs.json":
            await self._handler.until_loaded()
            return _json(describe(list(self._catalog.models.values()), self._settings))
        if path == "/v2":
            return _json(v2.server_metadata())
        if path == "/v2/health/live":
            return Reply(
                to_json({"live": self._catalog.alive}), 200 if self._catalog.alive else 503
            )
        return self._readiness({"live": self._catalog.alive})

    async def _model_page(self, name: str, version: str | None, page: str | None) -> Reply:
        if page == "ready":
            if self._catalog.ready:
                self._catalog.find(name, version)
            return self._readiness({"name": name})
        await self._handler.until_loaded()
        served = self._catalog.find(name, version)
        return _json(v2.model_config(served) if page else v2.model_metadata(served))

    def _readiness(self, fields: dict[str, Any]) -> Reply:
        ready = self._catalog.ready
        return Reply(to_json({**fields, "ready": ready}), 200 if ready else 503)


def _json(value: Any) -> Reply:
    return Reply(to_json(value))


def _require_method(scope: Scope, *methods: str) -> None:
    if scope["method"] not in methods:
        raise Refusal(
            Reason.WRONG_METHOD, f"This route takes {methods[0]}.", allow=", ".join(methods)
        )
