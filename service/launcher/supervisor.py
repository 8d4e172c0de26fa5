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

from ..settings import Settings, StartError
from ..startup import (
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
RETRY_SECONDS, MAX_RETRY_SECONDS = 1.0, 30.0

type StartWorker = Callable[[int, bool], Worker]


@dataclass
class Worker:
    process: BaseProcess
    reports: Connection
    ready: bool = False
    # Why it could not load.
    failure: str | None = None

    def has_ended(self) -> bool:
        """Take the worker's report, if it has one. Its pipe closes when it dies."""
        try:
            if self.reports.poll():
                self.failure = self.reports.recv()
                self.ready = self.failure is None
        except EOFError:
            self.process.join()
            self.reports.close()
            return True
        return False


@dataclass
class Slot:
    """The place of one worker, and of each that replaces it."""

    index: int
    worker: Worker | None = None
    # Of the workers that never became ready, in a row.
    failures: int = 0
    delay: float = 0.0
    due: float = 0.0

    @property
    def ready(self) -> bool:
        return self.worker is not None and self.worker.ready

    def tend(self, start: StartWorker, alone: bool) -> str | None:
        """Start a worker if one is due. Where one has failed, say how."""
        if (worker := self.worker) is None:
            try:
                self.worker = start(self.index, alone) if time.monotonic() >= self.due else None
            except OSError as error:
                self._vacate()
                return f"Worker {self.index} could not be started: {error.strerror}."
            return None
        if not worker.has_ended():
            return None
        self._vacate()
        ended = f"Worker {self.index} ended with status {worker.process.exitcode}"
        return worker.failure or ended + ("." if worker.ready else " while it was loading.")

    def _vacate(self) -> None:
        self.failures = 0 if self.ready else self.failures + 1
        longer = min(max(2 * self.delay, RETRY_SECONDS), MAX_RETRY_SECONDS)
        self.worker, self.delay = None, longer if self.failures else 0.0
        self.due = time.monotonic() + self.delay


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
    folders: Mapping[str, Path],
    settings: Settings,
    listener: socket.socket,
    index: int,
    accept_early: bool,
) -> Worker:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    arguments = (index, folders, settings, listener, accept_early, theirs)
    process = context.Process(target=work, args=arguments)
    with theirs:
        process.start()
    return Worker(process, ours)


def _supervise(start: StartWorker, count: int, listener: socket.socket, banner: str) -> None:
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _: signals.append(received))
    slots, serving = [Slot(index) for index in range(count)], False
    try:
        while not signals:
            for slot in slots:
                alone = not serving or not any(other.ready for other in slots)
                if (failure := slot.tend(start, alone)) and not signals:
                    if not serving and slot.failures:
                        raise StartError(failure)
                    when = f"in {slot.delay:g} s" if slot.delay else "now"
                    logger.error("%s Another worker starts %s.", failure, when)
            if not serving and all(slot.ready for slot in slots):
                serving = True
                print(banner, flush=True)
            wait([slot.worker.reports for slot in slots if slot.worker], POLL_SECONDS)
    finally:
        # New callers are refused at once, and not left waiting on a socket that nobody reads.
        listener.close()
        processes = [slot.worker.process for slot in slots if slot.worker]
        for process in processes:
            process.terminate()
        for process in processes:
            while process.is_alive():
                if signals.count(signal.SIGINT) > 1:
                    process.kill()
                process.join(POLL_SECONDS)
