"""Turn what callers have, images or text, into the arrays that a bundle's model takes."""

import os
import sys
from collections.abc import Mapping
from typing import Any, Literal, Protocol

import numpy as np

from ..bundle.manifest import Manifest


class Preprocessor(Protocol):
    """Safe to share between threads. It takes one item or a list, and gives a row for each."""

    @property
    def kind(self) -> Literal["image", "text"]: ...

    def __call__(self, items: Any, *, truncate: bool = False) -> dict[str, np.ndarray]: ...


def preprocessor(manifest: Manifest, files: Mapping[str, bytes]) -> Preprocessor | None:
    """The bundle's preprocessor, if it has one. Pillow and tokenizers load only when needed."""
    record = manifest.preprocessing
    if record is None:
        return None
    if record.kind == "image":
        from .images import ImagePreprocessor

        return ImagePreprocessor(record)
    from .text import TextPreprocessor

    return TextPreprocessor(record, manifest.inputs, files)


def is_raw(inputs: object) -> bool:
    """Whether `inputs` are images or texts, as opposed to the model's own arrays."""
    for _ in ("list of items", "text pair"):
        if isinstance(inputs, list | tuple) and inputs:
            inputs = inputs[0]
    # Nobody holds a Pillow image unless Pillow has been imported.
    pillow = sys.modules.get("PIL.Image")
    return isinstance(inputs, str | bytes | bytearray | memoryview | os.PathLike) or (
        pillow is not None and isinstance(inputs, pillow.Image)
    )
