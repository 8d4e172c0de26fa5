"""What must hold before a server starts, and how its workers share the machine."""

import ipaddress
import os
import socket
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ..errors import BundleError
from ..runtime.bundle.folder import read_manifest
from ..runtime.check.graph_check import check
from ..runtime.engine.backends import choose_device
from ..runtime.engine.backends.cuda import gpu_count
from ..runtime.engine.device import DeviceChoice
from .settings import API_KEY_VARIABLE, StartError

BACKLOG = 2048


def require_servable(folders: Iterable[Path], device: DeviceChoice) -> None:
    choose_device(device)
    for folder in folders:
        read_manifest(folder)
        if not check(folder).clean:
            raise BundleError(
                f"{folder} fails the stochastic-op check: `dropserve check` on it says where."
            )


def listen(host: str, port: int, *, may_be_public: bool) -> socket.socket:
    if not 0 <= port < 1 << 16:
        raise StartError("The port must be from 0 to 65535.")
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not may_be_public and not ipaddress.ip_address(address[0]).is_loopback:
            raise StartError(
                f"{host} can be reached from other machines, so set {API_KEY_VARIABLE} or "
                "--api-key-file, or pass --allow-unauthenticated."
            )
        return socket.create_server(address, family=family, backlog=BACKLOG)
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None) or 0
        cause = os.strerror(number).lower() if number > 0 else "the host is not known"
        raise StartError(
            f"Cannot listen on {host}:{port} ({cause}): choose another --port or --host."
        ) from None


def allow_many_connections() -> None:
    """A shell's usual 1,024 files would reset callers before the queue could answer them 503."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _shares_gpus(device: DeviceChoice) -> bool:
    return device.name in ("auto", "cuda") and gpu_count() > 1


def default_workers(device: DeviceChoice) -> int:
    return gpu_count() if _shares_gpus(device) else 1


def worker_device(device: DeviceChoice, index: int) -> DeviceChoice:
    return replace(device, name=f"cuda:{index % gpu_count()}") if _shares_gpus(device) else device


def default_threads(workers: int) -> int | None:
    """Each worker's share of the cores. A lone worker leaves the choice to ONNX Runtime."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, (cores or 1) // workers) if workers > 1 else None
