"""Give a text model its inputs, and its tokenizer in a form that needs no transformers."""

import inspect
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
import transformers
from torch import nn

from ...errors import ExportError
from ...runtime.bundle.manifest import BATCH, TensorSpec, TextPreprocessing
from ...runtime.inputs.text import FIELDS, TOKENIZER, TextPreprocessor
from .request import Source, explained, listed
from .vision import without_preprocessing

SEQUENCE = "sequence"
_EXAMPLE = [
    ["A short first text.", "Its pair."],
    ["The second text is longer, so", "one is padded."],
]
_PROBES = [
    "Hello,  World! It's 3.14\tnow.\n",
    " Ünïcödé café, 東京 🙂",
    "",
    ("One", "and its pair"),
]
# transformers says that a tokenizer has no limit with a huge one.
_NO_LIMIT = 10**9


def with_tokenizer(source: Source, location: str, *, chosen: bool) -> Source:
    """`chosen` says that the user named the tokenizer, so that it cannot be done without."""
    model: Any = source.model
    taken = _input_names(model)
    if "input_ids" not in taken:
        raise ExportError(
            f"--tokenizer fills {listed(FIELDS)}, but the model's inputs are {listed(taken)}."
        )
    positions = _positions(model)
    try:
        tokenizer = _load(location)
    except ExportError:
        if chosen:
            raise
        cause = f"{location} has no tokenizer (--tokenizer NAME_OR_PATH gives it one)"
        ids = np.random.default_rng(0).integers(_vocabulary(model) or 2, size=(2, 8))
        example = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        if getattr(model.config, "type_vocab_size", 1) > 1:
            example["token_type_ids"] = np.zeros_like(ids)
        example = {name: value for name, value in example.items() if name in taken}
        return without_preprocessing(_with_inputs(source, example, positions), cause)

    vocabulary = _vocabulary(model)
    if chosen and vocabulary and len(tokenizer) > vocabulary:
        raise ExportError(
            f"The tokenizer {location} has {len(tokenizer):,} tokens, and the model knows "
            f"{vocabulary:,}. Pass the tokenizer that it was trained with."
        )
    config = getattr(model, "config", None)
    given = set(tokenizer.model_input_names)
    # A bare tokenizer.json does not say whether its model reads segments.
    if isinstance(model, Path) or getattr(config, "type_vocab_size", 1) > 1:
        given.add("token_type_ids")
    names = [name for name in taken if name in FIELDS and name in given]
    limit = min(tokenizer.model_max_length, positions or _NO_LIMIT)
    # A decoder finds a row's last token by the padding id in its configuration.
    pad_ids = (getattr(config, "pad_token_id", None), tokenizer.pad_token_id, 0)
    record = TextPreprocessing(
        max_tokens=int(limit) if limit < _NO_LIMIT else None,
        pad_id=next(pad_id for pad_id in pad_ids if pad_id is not None and pad_id >= 0),
        pad_type_id=tokenizer.pad_token_type_id,
        # Padding on the left would move a row's positions, and so its answer, with its batch.
        padding_side="left" if getattr(config, "summary_type", None) == "last" else "right",
        truncation_side=tokenizer.truncation_side,
    )

    rows = [_encode(tokenizer, pair, max_length=record.max_tokens) for pair in _EXAMPLE]
    length = max(len(row["input_ids"]) for row in rows)
    example = {
        name: np.array(
            [
                row[name]
                + [record.pad_id if name == "input_ids" else 0] * (length - len(row[name]))
                for row in rows
            ]
        )
        for name in names
    }
    source = _with_inputs(source, example, positions)
    if not tokenizer.is_fast:
        return without_preprocessing(source, f"{type(tokenizer).__name__} runs only in Python")
    files = {TOKENIZER: tokenizer.backend_tokenizer.to_str().encode()}
    if not _agrees(TextPreprocessor(record, source.inputs, files), tokenizer, record):
        cause = f"{type(tokenizer).__name__} cannot be reproduced exactly"
        return without_preprocessing(source, cause)
    note = f"Preprocessing: the tokenizer of {location}, with {len(tokenizer):,} tokens"
    if vocabulary and vocabulary != len(tokenizer):
        note += f" (the model has {vocabulary:,})"
    if record.max_tokens:
        note += f"; at most {record.max_tokens:,} to a text"
    return replace(source, preprocessing=record, files=files, notes=(*source.notes, f"{note}."))


def _load(location: str) -> Any:
    with explained(f"The tokenizer {location} could not be loaded"):
        if Path(location).is_file():
            return transformers.PreTrainedTokenizerFast(tokenizer_file=location)
        tokenizer = transformers.AutoTokenizer.from_pretrained(location, trust_remote_code=False)
    # From a folder with no vocabulary, transformers makes a tokenizer that knows no word.
    if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
        raise ExportError(f"{location} has no tokenizer files.")
    return tokenizer


def _input_names(model: nn.Module | Path) -> list[str]:
    if isinstance(model, nn.Module):
        return list(inspect.signature(model.forward).parameters)
    with explained(f"{model} is not an ONNX model"):
        return [value.name for value in onnx.load(model, load_external_data=False).graph.input]


def _vocabulary(model: Any) -> int | None:
    return getattr(getattr(model, "config", None), "vocab_size", None)


def _positions(model: Any) -> int | None:
    """The most tokens that the model has positions for."""
    positions = getattr(getattr(model, "config", None), "max_position_embeddings", None)
    if not positions or positions < 0:
        return None
    # RoBERTa and its kin count positions from after their padding index.
    for name, module in model.named_modules():
        if name.endswith("position_embeddings") and getattr(module, "padding_idx", None):
            return positions - module.padding_idx - 1
    return positions


def _with_inputs(source: Source, example: dict[str, np.ndarray], positions: int | None) -> Source:
    return replace(
        source,
        example={name: torch.from_numpy(value) for name, value in example.items()},
        inputs=tuple(
            TensorSpec(name=name, dtype="int64", shape=(BATCH, SEQUENCE)) for name in example
        ),
        limits={SEQUENCE: positions} if positions else {},
    )


def _encode(tokenizer: Any, texts: Any, max_length: int | None) -> Any:
    return tokenizer(
        *texts,
        truncation=max_length is not None,
        max_length=max_length,
        return_attention_mask=True,
        return_token_type_ids=True,
    )


def _agrees(ours: TextPreprocessor, tokenizer: Any, record: TextPreprocessing) -> bool:
    for probe in _PROBES:
        theirs = _encode(tokenizer, [probe] if isinstance(probe, str) else probe, record.max_tokens)
        if theirs["input_ids"] and any(
            value[0].tolist() != theirs[name] for name, value in ours(probe, truncate=True).items()
        ):
            return False
    return True
