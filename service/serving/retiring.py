"""End a worker that cannot serve, so that its launcher starts another."""

import logging
import os
import signal
import threading

from bentoml.serving import running_inside_container

logger = logging.getLogger("dropserve")

# Time for the last replies to leave. A thread that is stuck on a lost device may never return.
GRACE_SECONDS = 5.0


def retire(*, supervised: bool) -> None:
    """On any thread. `supervised` is under `dropserve serve`, as opposed to BentoML's launcher."""
    deadline = threading.Timer(GRACE_SECONDS, os._exit, [1])
    deadline.daemon = True
    deadline.start()
    if not supervised and running_inside_container():
        logger.error("BentoML replaces no worker in a container, so the whole server stops.")
        os.kill(os.getppid(), signal.SIGTERM)
    # uvicorn then stops accepting, which leaves new callers to the other workers.
    signal.raise_signal(signal.SIGTERM)
