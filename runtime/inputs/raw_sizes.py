"""What images, texts or records will take, judged before any of them is decoded."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..bundle.manifest import BATCH, ImagePreprocessing, Preprocessing, TextPreprocessing
from ..rows import Arrays
from .encoding.encoder import TableEncoder

# Pillow holds four bytes a pixel, and turning or converting an image makes copies.
_PIXEL_BYTES = 12
# What the tokenizer holds for each byte of a text while it works, and then for each token.
_TOKENISING_BYTES, _TOKEN_BYTES = 400, 160


@dataclass(frozen=True)
class Foreseen:
    # The most bytes that preparing them holds at once.
    memory: int
    # Stand-ins for the model's inputs, which have their shapes and take no memory, if known.
    arrays: Arrays | None = None


def foresee(record: Preprocessing, items: Sequence[Any]) -> Foreseen:
    return _images(record, items) if record.kind == "image" else _texts(record, items)


def most_records(given: Any, depth: int = 2) -> int:
    """At least as many as a parsed request holds, and found at a glance."""
    if isinstance(given, dict) and depth:
        return max([most_records(one, depth - 1) for one in given.values()], default=1)
    return len(given) if isinstance(given, list) or getattr(given, "ndim", False) else 1


def foresee_records(encoder: TableEncoder, given: Any) -> Foreseen:
    """One short cell may become thousands of features."""
    if (columns := encoder.forms.columns(given)) is None:
        return Foreseen(0)
    rows = len(columns[0])
    arrays = {
        spec.name: np.broadcast_to(
            np.zeros((), spec.dtype), [rows if axis == BATCH else int(axis) for axis in spec.shape]
        )
        for spec in encoder.inputs
    }
    return Foreseen(encoder.memory(rows), arrays)


def _images(record: ImagePreprocessing, items: Sequence[Any]) -> Foreseen:
    from .images import header_sizes

    sides, decoding = [], 0
    for item in items:
        # Decoding stops at this one, and names its fault.
        if (sizes := header_sizes(item, record)) is None:
            break
        source, resized = sizes
        decoding = max(decoding, _PIXEL_BYTES * math.prod(source) + 4 * math.prod(resized))
        sides.append(record.crop or resized)
    if not sides:
        return Foreseen(0)
    plane = max(sides, key=math.prod) if record.mask is None else np.max(sides, axis=0)
    arrays: Arrays = {
        record.input: np.broadcast_to(np.float32(0), (len(sides), len(record.mean), *plane))
    }
    if record.mask:
        arrays[record.mask] = np.broadcast_to(np.int64(1), (len(sides), *plane))
    # The rows, and then their batch.
    return Foreseen(decoding + 2 * sum(array.nbytes for array in arrays.values()), arrays)


def _texts(record: TextPreprocessing, items: Sequence[Any]) -> Foreseen:
    """Tokens are known only once they are made, but there is about one to a byte at most."""
    from .text import MAX_CHARACTERS

    def most_bytes(item: Any) -> int:
        texts = [t for t in (item if isinstance(item, list | tuple) else [item]) if type(t) is str]
        too_long = sum(map(len, texts)) > MAX_CHARACTERS
        return 0 if too_long else sum(len(t) * (1 if t.isascii() else 2) for t in texts)

    longest = max(map(most_bytes, items), default=0)
    tokens = len(items) * min(longest, record.max_tokens or longest)
    return Foreseen(_TOKENISING_BYTES * longest + _TOKEN_BYTES * tokens)
