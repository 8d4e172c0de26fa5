"""What a server is told at start-up. Settings that cannot work are refused here."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from ..errors import DropserveError
from ..runtime.engine.device import DeviceChoice

API_KEY_VARIABLE = "DROPSERVE_API_KEY"
MIB = 1 << 20


class StartError(DropserveError):
    """The server cannot start as it was told to."""


def _limit(default: float, meaning: str) -> Any:
    return field(default=default, metadata={"meaning": meaning})


@dataclass(frozen=True)
class Limits:
    """Each is also a flag of `dropserve serve`: `rows` is `--max-rows`."""

    body_mib: int = _limit(64, "MiB in a request's body, before and after decompression")
    rows: int = _limit(65_536, "rows in a request")
    items: int = _limit(512, "images or texts in a request")
    samples: int = _limit(65_536, "samples in a request")
    reply_values: int = _limit(1 << 25, "numbers in a reply")
    queue: int = _limit(1024, "requests that one worker holds")
    queue_mib: int = _limit(512, "MiB of bodies, tensors and replies that one worker holds")
    run_mib: int = _limit(1024, "MiB in which one worker decodes, runs and encodes large requests")
    seconds: float = _limit(60.0, "seconds from a request's headers to its reply")

    def __post_init__(self) -> None:
        for limit in fields(self):
            if not 0 < getattr(self, limit.name) < 1e18:
                raise StartError(f"The limit on {limit.metadata['meaning']} must be above zero.")


@dataclass(frozen=True)
class Settings:
    device: DeviceChoice = field(default_factory=DeviceChoice)
    threads: int | None = None
    uncertainty: bool = True
    limits: Limits = field(default_factory=Limits)
    api_key: str | None = field(default=None, repr=False)
    # Where a copy of each good bundle is kept, for a worker that starts after a bad replacement.
    spares: Path | None = None

    def __post_init__(self) -> None:
        if self.threads is not None and self.threads < 1:
            raise StartError("The number of threads must be above zero.")
        key = self.api_key
        if key is not None and not (key and key.isascii() and key.isprintable()):
            raise StartError("The API key must be one line of ASCII, and not empty.")


def api_key_from_environment() -> str | None:
    key = os.environ.get(API_KEY_VARIABLE)
    return None if key is None else key.strip()


def by_name[Source](named: Iterable[tuple[str, Source]]) -> dict[str, Source]:
    bundles: dict[str, Source] = {}
    for name, source in named:
        if name in ("", ".", "..") or "/" in name or not name.isprintable():
            raise StartError(f"{name!r} cannot be a model's name, which is part of its URL.")
        if name in bundles:
            raise StartError(f"Two bundles are both named {name!r}: name one, as in NAME=DIR.")
        bundles[name] = source
    if not bundles:
        raise StartError("There is no bundle to serve.")
    return bundles


def name_of(folder: str | os.PathLike[str]) -> str:
    # A link keeps its own name: pointing it elsewhere is a way to replace a bundle.
    return Path(os.path.abspath(folder)).name
