"""Tokenise text as the model's own tokenizer does, without torch or transformers."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from tokenizers import Encoding, Tokenizer

from ...errors import BundleError, InputError
from ..bundle.manifest import TensorSpec, TextPreprocessing
from .padding import padded

TOKENIZER = "tokenizer.json"
# Tokens are counted only after tokenising, whose cost this bounds.
MAX_CHARACTERS = 1_000_000
# The field of an encoding that feeds each input.
FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}


class TextPreprocessor:
    kind: Literal["text"] = "text"

    def __init__(
        self, record: TextPreprocessing, inputs: Sequence[TensorSpec], files: Mapping[str, bytes]
    ) -> None:
        self._record = record
        self._inputs = inputs
        # Truncation is a setting of the tokenizer, so threads that differ in it cannot share one.
        self._whole, self._cutting = _load(files), _load(files)
        if record.max_tokens:
            self._cutting.enable_truncation(record.max_tokens, direction=record.truncation_side)

    def __call__(self, items: Any, *, truncate: bool = False) -> dict[str, np.ndarray]:
        """A list is a batch. A tuple of two texts, or a list of two inside a batch, is a pair."""
        if not isinstance(items, list | tuple) or (isinstance(items, tuple) and len(items) == 2):
            items = [items]
        if not items:
            raise InputError("There is no text. Send at least one.")
        rows = []
        for index, item in enumerate(items):
            name = f"Text {index + 1} of {len(items)}" if len(items) > 1 else "The text"
            rows.append(self._encode(item, name, truncate))
        fixed = self._inputs[0].shape[-1]
        length = fixed if isinstance(fixed, int) else max(map(len, rows))
        # A fixed length is the same whatever the neighbours, and the network needs it filled.
        sizes = [[length if isinstance(fixed, int) else len(row)] for row in rows]
        for row in rows:
            row.pad(
                length,
                direction=self._record.padding_side,
                pad_id=self._record.pad_id,
                pad_type_id=self._record.pad_type_id,
            )
        arrays = {
            spec.name: np.array([getattr(row, FIELDS[spec.name]) for row in rows], spec.dtype)
            for spec in self._inputs
        }
        return padded(arrays, sizes, left=self._record.padding_side == "left")

    def _encode(self, item: object, name: str, truncate: bool) -> Encoding:
        texts: Sequence[Any] = item if isinstance(item, list | tuple) and len(item) == 2 else [item]
        if not all(isinstance(text, str) for text in texts):
            raise InputError(f"{name} is not a string or a pair of strings, as this model needs.")
        if sum(map(len, texts)) > MAX_CHARACTERS:
            raise InputError(
                f"{name} has more than the limit of {MAX_CHARACTERS:,} characters. Shorten it."
            )
        try:
            "".join(texts).encode()
        except UnicodeEncodeError:
            raise InputError(f"{name} is not valid Unicode: it holds a lone surrogate.") from None
        limit = self._record.max_tokens
        encoding = self._cut(texts, limit) if truncate and limit else self._whole.encode(*texts)
        if limit and len(encoding) > limit:
            raise InputError(
                f"{name} has {len(encoding):,} tokens, and the model takes {limit:,}. Shorten it, "
                "or have it cut with `truncate` (on the command line, --truncate)."
            )
        if not len(encoding):
            raise InputError(f"{name} has no tokens. Send some text.")
        return encoding

    def _cut(self, texts: Sequence[str], limit: int) -> Encoding:
        """Truncate without the overflow, whose pieces tokenizers would pair each with each."""
        parts = [self._whole.encode(text, add_special_tokens=False) for text in texts]
        shortest = min(map(len, parts))
        for part in parts:
            # The longer part must stay the longer, since an odd token left over goes to it.
            length = limit + (len(part) > shortest)
            # The second cut replaces the overflow of the first with a single token.
            part.truncate(length + 1, direction=self._record.truncation_side)
            part.truncate(length, direction=self._record.truncation_side)
        return self._cutting.post_process(parts[0], parts[1] if len(parts) == 2 else None)


def _load(files: Mapping[str, bytes]) -> Tokenizer:
    try:
        tokenizer = Tokenizer.from_buffer(files[TOKENIZER])
    except (KeyError, ValueError) as error:
        raise BundleError(f"The bundle's {TOKENIZER} cannot be read: {error}.") from None
    # A saved tokenizer keeps the padding and truncation of its last call.
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer
