"""One worker process: the BentoML service under uvicorn, on the supervisor's socket."""

import gc
import logging
import math
import multiprocessing
import os
import signal
import socket
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from multiprocessing.connection import Connection
from pathlib import Path

from ..settings import Settings
from ..startup import BACKLOG

# Longer than a load balancer's usual minute, so that it never reuses a connection as we close it.
KEEP_ALIVE_SECONDS = 75


def configure_logging() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("dropserve").setLevel(logging.INFO)
    # Its warnings quote the bytes of a damaged form.
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)


def work(
    index: int,
    folders: Mapping[str, Path],
    settings: Settings,
    listener: socket.socket,
    accept_early: bool,
    supervisor: Connection,
) -> None:
    """Serve until told to stop. The supervisor is sent None once ready, or why loading failed.

    With `accept_early` it answers probes while it loads. Without, it leaves callers to the others.
    """
    # Ctrl-C reaches the whole process group, and the supervisor passes it on.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    configure_logging()
    # Pillow then keeps that many freed blocks of 16 MiB, which a large photograph can use again.
    os.environ.setdefault("PILLOW_BLOCKS_MAX", "8")

    import bentoml
    import uvicorn

    from ..bento import build_service, logger
    from ..http.access import Access
    from ..http.connection import HttpConnection

    def report(loaded: Future[None]) -> None:
        error = loaded.exception()
        # The supervisor says it, once.
        logger.disabled = error is not None
        supervisor.send(error and (str(error) or repr(error)))

    bentoml.server_context.worker_index = index + 1
    # The supervisor has refused any address that needs a key and has none.
    access = Access(settings.api_key, allow_unauthenticated=True)
    service = build_service(folders, settings, access, supervised=True, name="dropserve")
    catalog = service.handler.catalog
    catalog.loaded.add_done_callback(report)
    config = uvicorn.Config(
        service.to_asgi(),
        http=HttpConnection,
        ws="none",
        lifespan="on",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=BACKLOG,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=math.ceil(settings.limits.seconds) + 5,
    )
    # Requests in flight are enough young objects to set off the default threshold again and again.
    gc.set_threshold(10_000)
    threading.Thread(target=_follow_supervisor, daemon=True).start()
    if not accept_early:
        service.load()
        if catalog.loaded.exception():
            return catalog.stop()
    uvicorn.Server(config).run([listener])


def _follow_supervisor() -> None:
    """A worker whose supervisor was killed must not keep the port."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)
