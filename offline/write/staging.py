"""Write a file beside its place, so that a job that fails leaves an earlier result whole."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ...errors import InputError
from ...runtime.bundle.permissions import inherit


@contextmanager
def staged_file(destination: Path) -> Iterator[Path]:
    """Yield a path, whose file takes the place of `destination` if the block succeeds."""
    target = destination.resolve()
    if target.is_dir():
        raise InputError(f"{destination} is a folder. Name a file.")
    nearest = next(parent for parent in target.parents if parent.exists())
    try:
        with tempfile.TemporaryDirectory(prefix=".dropserve-", dir=nearest) as work:
            yield Path(work, "partial")
            target.parent.mkdir(parents=True, exist_ok=True)
            inherit(target, Path(work, "partial"))
            Path(work, "partial").replace(target)
    except OSError as error:
        raise InputError(f"{destination} cannot be written: {error.strerror or error}.") from None
