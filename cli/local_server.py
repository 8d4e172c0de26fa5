"""Run `dropserve serve` as a child process, for the demo, tests and benchmarks."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ..service.settings import StartError

_MAIN = "from dropserve.cli.main import main; raise SystemExit(main())"
COMMAND = (sys.executable, "-P", "-c", _MAIN)


@dataclass(frozen=True)
class LocalServer:
    url: str
    process: subprocess.Popen[str]


@contextmanager
def local_server(*arguments: str | os.PathLike[str], **popen: Any) -> Iterator[LocalServer]:
    """Yield a ready server on a free port of loopback, and stop it afterwards."""
    command = [*COMMAND, "serve", "--port", "0", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **popen) as process:
        try:
            assert process.stdout is not None
            if not (banner := process.stdout.readline()):
                raise StartError("The server did not start.")
            yield LocalServer(banner.split()[-1], process)
        finally:
            process.terminate()
