"""Start the workers, bring back one that dies, and let them finish when told to stop.

BentoML's own launcher takes ten seconds to notice a dead worker, leaves it dead in a container,
retries a failed load for ever, and opens a control port that has no password.
"""

import logging
import multiprocessing
import os
import signal
import socket
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path

from .settings import Settings, StartError
from .startup import (
    allow_many_connections,
    default_threads,
    default_workers,
    listen,
    require_servable,
)
from .worker import configure_logging, work

logger = logging.getLogger("dropserve")

POLL_SECONDS = 0.1
# A worker that dies before it is ready would otherwise be started again at full speed.
RETRY_SECONDS = 1.0


@dataclass
class Worker:
    process: BaseProcess
    reports: Connection
    ready: bool = False


def serve(
    folders: Mapping[str, Path],
    settings: Settings,
    *,
    host: str,
    port: int,
    workers: int | None = None,
    allow_unauthenticated: bool = False,
) -> None:
    """Serve until SIGTERM or SIGINT."""
    if workers is not None and workers < 1:
        raise StartError("The number of workers must be above zero.")
    may_be_public = allow_unauthenticated or settings.api_key is not None
    with (
        listen(host, port, may_be_public=may_be_public) as listener,
        tempfile.TemporaryDirectory(prefix="dropserve-") as scratch,
    ):
        require_servable(folders.values(), settings.device)
        configure_logging()
        allow_many_connections()
        count = workers or default_workers(settings.device)
        threads = settings.threads or default_threads(count)
        settings = replace(settings, threads=threads, spares=Path(scratch, "spares"))
        os.environ.update(
            BENTOML_DO_NOT_TRACK="True",
            BENTOML_HOME=os.path.join(scratch, "bentoml"),
            PROMETHEUS_MULTIPROC_DIR=scratch,
        )
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        banner = f"Serving {', '.join(folders)} at {url}"
        _supervise(partial(_start, folders, settings, listener), count, listener, banner)


def _start(
    folders: Mapping[str, Path], settings: Settings, listener: socket.socket, index: int
) -> Worker:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=work, args=(index, folders, settings, listener, theirs))
    process.start()
    theirs.close()
    return Worker(process, ours)


def _supervise(
    start: Callable[[int], Worker], count: int, listener: socket.socket, banner: str
) -> None:
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _: signals.append(received))
    workers, serving = [start(index) for index in range(count)], False
    try:
        while not signals:
            for index, worker in enumerate(workers):
                if _alive(worker) or signals:
                    continue
                code = worker.process.exitcode
                if not serving and not worker.ready:
                    raise StartError(f"A worker ended with status {code} while it was loading.")
                logger.error("Worker %d ended with status %s; starting another.", index, code)
                time.sleep(0 if worker.ready else RETRY_SECONDS)
                workers[index] = start(index)
            if not serving and all(worker.ready for worker in workers):
                serving = True
                print(banner, flush=True)
            wait([worker.reports for worker in workers], POLL_SECONDS)
    finally:
        # New callers are refused at once, and not left waiting on a socket that nobody reads.
        listener.close()
        for worker in workers:
            worker.process.terminate()
        for worker in workers:
            while worker.process.is_alive():
                if signals.count(signal.SIGINT) > 1:
                    worker.process.kill()
                worker.process.join(POLL_SECONDS)


def _alive(worker: Worker) -> bool:
    """Take the worker's report, if it has one. Its pipe closes when it dies."""
    try:
        if worker.reports.poll():
            if failure := worker.reports.recv():
                raise StartError(failure)
            worker.ready = True
    except EOFError:
        worker.process.join()
        return False
    return True
