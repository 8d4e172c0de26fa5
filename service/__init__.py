"""Serve bundles over HTTP, as a BentoML service."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from .settings import Limits

if TYPE_CHECKING:
    from .bento import create_service, save_bundle

os.environ.setdefault("BENTOML_DO_NOT_TRACK", "True")

__all__ = ["Limits", "create_service", "save_bundle"]


def __getattr__(name: str) -> Any:
    """Import BentoML on first use, so that `dropserve --help` does not wait for it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(".bento", __name__), name)
