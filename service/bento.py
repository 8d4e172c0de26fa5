"""The BentoML service, for `dropserve serve` and for a team's own `service.py`."""

import asyncio
import gc
import logging
import os
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import replace
from functools import cache, partial
from http import HTTPStatus
from pathlib import Path
from typing import Any

import bentoml
from bentoml.exceptions import BentoMLException
from bentoml.models import BentoModel
from pydantic import ConfigDict, create_model
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.types import Message

from ..runtime.bundle.folder import copy_bundle, read_bundle
from ..runtime.engine.device import DeviceChoice
from .handler import Handler
from .http.access import Access
from .http.bodies import parse_object, to_json
from .protocols import native
from .routes import Routes
from .serving.catalog import Catalog
from .serving.retiring import retire
from .settings import Limits, Settings, StartError, api_key_from_environment, by_name, name_of
from .startup import require_servable, worker_device

logger = logging.getLogger("dropserve")

# A string is a tag in BentoML's model store, and a path is a bundle's folder.
type BundleLocation = str | BentoModel | os.PathLike[str]

# These label metrics by raw path, and keep a timer for a minute after every request. Our own
# metrics and time limit take their place.
_REPLACED_MIDDLEWARE = {"RunnerTrafficMetricsMiddleware", "TimeoutMiddleware"}


def create_service(
    *bundles: BundleLocation | Mapping[str, BundleLocation],
    name: str = "dropserve",
    device: str = "auto",
    gpu_memory: float | None = None,
    capture_graphs: bool = False,
    threads: int | None = None,
    uncertainty: bool = True,
    limits: Limits | None = None,
    api_key: str | None = None,
    allow_unauthenticated: bool = False,
    **config: Any,
) -> Service:
    """Build the service. A mapping names its bundles; `config` goes to `bentoml.service`."""
    if "path_prefix" in config:
        raise StartError("path_prefix is not supported: let a proxy add the prefix.")
    named: list[tuple[str, BundleLocation]] = []
    for bundle in bundles:
        named += bundle.items() if isinstance(bundle, Mapping) else [(_name(bundle), bundle)]
    sources = {
        model: BentoModel(source) if isinstance(source, str) else source
        for model, source in by_name(named).items()
    }
    key = api_key_from_environment() if api_key is None else api_key
    choice = DeviceChoice(device, gpu_memory, capture_graphs)
    settings = Settings(choice, threads, uncertainty, limits or Limits(), key)
    return build_service(sources, settings, Access(key, allow_unauthenticated), name=name, **config)


def save_bundle(folder: str | os.PathLike[str], name: str | None = None) -> bentoml.Tag:
    """Copy a bundle into BentoML's model store."""
    manifest = read_bundle(folder).manifest
    with bentoml.models.create(name or name_of(folder)) as stored:
        copy_bundle(folder, manifest, Path(stored.path))
    return stored.tag


def _name(source: BundleLocation) -> str:
    if isinstance(source, os.PathLike):
        return name_of(source)
    return (BentoModel(source) if isinstance(source, str) else source).tag.name


class Service(bentoml.Service):
    """BentoML's service, with our routes in front of its router and behind a team's middleware.

    BentoML's own handling of an API call takes several times as long as our whole request.
    """

    handler: Handler
    settings: Settings
    access: Access
    # Begins to load the models, unless that has begun.
    load: Callable[[], None]

    def to_asgi(self, is_main: bool = True) -> Starlette:
        app = super().to_asgi(is_main)
        assert isinstance(app, Starlette)
        unused = set() if "tracing" in self.config else {"OpenTelemetryMiddleware"}
        unused |= _REPLACED_MIDDLEWARE
        kept = [m for m in app.user_middleware if getattr(m.cls, "__name__", "") not in unused]
        # The last makes BentoML's request context, which our routes do not use.
        app.user_middleware = [
            *kept[:-1],
            Middleware(Routes, self.handler, self.settings, self.access),
            kept[-1],
        ]
        # No spelling of a path may reach an API around our limits.
        app.router.routes = [r for r in app.routes if getattr(r, "name", "") not in self.apis]
        return app

    def schema(self) -> dict[str, Any]:
        """BentoML's client reads this, and turns what is marked as a tensor into lists."""
        schema = super().schema()
        manifests = [served.manifest for served in self.handler.catalog.models.values()]
        inputs: dict[str, Any] = {"type": "tensor", "format": "numpy-array"}
        if manifests and all(
            len(m.inputs) > 1 and not (m.preprocessing or m.table) for m in manifests
        ):
            names = [spec.name for manifest in manifests for spec in manifest.inputs]
            inputs = {"type": "object", "properties": dict.fromkeys(names, inputs)}
        for route in schema["routes"]:
            route["input"]["properties"]["inputs"] = inputs
        return schema


def build_service(
    sources: Mapping[str, BentoModel | os.PathLike[str]],
    settings: Settings,
    access: Access,
    *,
    supervised: bool = False,
    **config: Any,
) -> Service:
    catalog = Catalog()
    handler = Handler(catalog, settings.limits)

    def folders() -> dict[str, Path]:
        return {
            name: Path(s.resolve().path if isinstance(s, BentoModel) else os.path.abspath(s))
            for name, s in sources.items()
        }

    def leave(message: str) -> None:
        logger.error("%s", message)
        # Without an index no launcher began this process, and it is not ours to end.
        if bentoml.server_context.worker_index is not None:
            retire(supervised=supervised)

    def after_loading(loaded: Future[None]) -> None:
        if error := loaded.exception():
            leave(str(error))

    @cache
    def load() -> None:
        # Collections then skip the libraries' objects, which shortens the slowest replies.
        gc.freeze()
        device = worker_device(settings.device, (bentoml.server_context.worker_index or 1) - 1)
        catalog.loaded.add_done_callback(after_loading)
        catalog.lost.add_done_callback(lambda lost: leave(f"The device is lost. {lost.result()}"))
        catalog.start(folders(), replace(settings, device=device))

    class Dropserve:
        """Predictions and their uncertainty, from checked ONNX bundles."""

        @bentoml.on_deployment
        def check_bundles() -> None:
            # BentoML would retry a worker's failure for ever.
            require_servable(folders().values(), settings.device)

        def __init__(self) -> None:
            load()

        @bentoml.on_shutdown
        def unload(self) -> None:
            catalog.stop()

        async def __is_ready__(self) -> bool:
            return catalog.ready

        async def __is_alive__(self) -> bool:
            return catalog.alive

        predict = _api(handler, "predict", native.PREDICT_FIELDS)
        if settings.uncertainty:
            uncertainty = _api(handler, "uncertainty", native.UNCERTAINTY_FIELDS)

    config.setdefault("logging", {"access": {"enabled": False}})
    service = bentoml.service(service_class=Service, **config)(Dropserve)
    service.handler, service.settings = handler, settings
    service.access, service.load = access, load
    service.models += [source for source in sources.values() if isinstance(source, BentoModel)]
    return service


def _api(handler: Handler, name: str, fields: tuple[str, ...]) -> Any:
    """An API for BentoML's schema and for calls in process. Over HTTP, `Routes` answers it."""
    decode = partial(native.decode, handler.catalog, name == "uncertainty")

    async def method(self: Any, **given: Any) -> dict[str, Any]:
        messages: asyncio.Queue[Message] = asyncio.Queue()
        messages.put_nowait({"type": "http.request", "body": to_json(given)})
        scope = {"headers": [], "query_string": b""}
        reply = await handler.answer(name, decode, scope, messages.get)
        if reply.status != HTTPStatus.OK:
            message = parse_object(reply.body)["error"]
            raise BentoMLException(message, error_code=HTTPStatus(reply.status))
        return parse_object(reply.body)

    method.__name__ = name
    definitions: dict[str, Any] = {f: (Any, ... if f == "inputs" else None) for f in fields}
    spec = create_model(name, __config__=ConfigDict(extra="forbid"), **definitions)
    return bentoml.api(input_spec=spec)(method)
