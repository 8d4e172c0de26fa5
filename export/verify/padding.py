"""Find out whether a text or an image may be padded to the size of its neighbours."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from onnx import TensorProto
from PIL import Image

from ...errors import InputError
from ...runtime.answers.options import Options
from ...runtime.bundle.folder import PLAIN, Bundle
from ...runtime.bundle.manifest import Manifest, TensorSpec
from ...runtime.bundle.onnx_file import parse_model
from ...runtime.engine.device import CPU
from ...runtime.inputs.padding import real_part
from ...runtime.model import Model
from ...runtime.rows import Arrays
from ..draft import Draft
from ..reference.comparison import Comparison

# The shortest come first, since padding weighs most beside them.
_TEXTS = ("a", "Dull.", ("Is it far?", "No."), "The quick brown fox jumps over 2 lazy dogs, twice!")
_IMAGES = ((64, 48, 3), (48, 64, 3))
# By one, since a stride or a window may hide an even amount; and far past the row's own size.
MORE = (1, 8, 45)
_LONGEST_TEXT = 512
# The fewest in which something drops.
_SAMPLES = (4, 32, 256)
_PICKING = {"ReduceMax", "ReduceMin", "ArgMax", "ArgMin", "TopK", "MaxPool", "GlobalMaxPool"}
# Lengths and masks, whose maximum is bookkeeping.
_WHOLE_NUMBERS = {TensorProto.INT32, TensorProto.INT64, TensorProto.BOOL}


def add_padding_proof(draft: Draft) -> Draft:
    """Set `paddable` if the finished graphs give a padded row the answer that it gets alone.

    That must hold whatever lies under the mask.
    """
    manifest = draft.manifest
    record = manifest.preprocessing
    if record is None:
        return draft
    name = "attention_mask" if record.kind == "text" else record.mask
    mask = next((spec for spec in manifest.inputs if spec.name == name), None)
    if mask is None or not all(isinstance(axis, str) for axis in mask.shape):
        return draft
    if picks_values(draft):
        return draft
    model = Model(Bundle(manifest.as_raw(), dict(draft.files), version=""), CPU)
    try:
        proved = _ignores_padding(model, mask)
    except InputError:
        proved = False
    return draft.with_fields(paddable=proved)


def picks_values(draft: Draft) -> bool:
    """Whether the network takes a maximum or the like, which padding may win only on rare rows.

    No trial can show that it never does. A sum that takes in the padding shows on any row.
    """
    graph = parse_model(draft.files[PLAIN], PLAIN).graph
    whole = {
        value.name
        for value in (*graph.input, *graph.value_info)
        if value.type.tensor_type.elem_type in _WHOLE_NUMBERS
    }
    return any(node.op_type in _PICKING and node.input[0] not in whole for node in graph.node)


def _ignores_padding(model: Model, mask: TensorSpec) -> bool:
    record, random = model.manifest.preprocessing, np.random.default_rng(0)
    assert record is not None
    if record.kind == "text":
        items: list[Any] = list(_TEXTS)
    else:
        items = [Image.fromarray(random.integers(256, size=s, dtype=np.uint8)) for s in _IMAGES]
    rows = [model.prepare([item], truncate=True) for item in items]
    far = (record.max_tokens or _LONGEST_TEXT) if record.kind == "text" else 0
    amounts = [(*MORE, min(far, _LONGEST_TEXT)), *[MORE] * (len(rows) - 1)]
    if not _holds(model.run, rows, amounts, model.manifest, mask):
        return False
    if model.manifest.sampler is None:
        return True
    # Noise goes by position, so padding on the left fails here even where it passed above.
    return _holds(sampled_means(model), rows[1:2], [MORE[1:2]], model.manifest, mask)


def sampled_means(model: Model) -> Callable[[Arrays], Arrays]:
    for samples in _SAMPLES:
        with suppress(InputError):
            model.monte_carlo().check(options := Options(samples=samples))
            break

    def means(arrays: Arrays) -> Arrays:
        return {name: e.arrays()["mean"] for name, e in model.sample(arrays, options).items()}

    return means


def _holds(
    run: Callable[[Arrays], Arrays],
    rows: Sequence[Arrays],
    amounts: Sequence[Sequence[int]],
    manifest: Manifest,
    mask: TensorSpec,
) -> bool:
    alone = [run(row) for row in rows]
    comparison, tried = Comparison(alone), False
    for row, expected, more in zip(rows, alone, amounts, strict=True):
        sizes = dict(zip(mask.shape[1:], row[mask.name].shape[1:], strict=True))
        for arrays in _paddings(row, more, manifest, mask):
            if comparison.mismatch(trimmed(run(arrays), sizes, manifest), expected):
                return False
            tried = True
    return tried


def _paddings(
    row: Arrays, amounts: Sequence[int], manifest: Manifest, mask: TensorSpec
) -> Iterator[Arrays]:
    """The row padded by each amount as a preprocessor would, and once with other values."""
    record, random = manifest.preprocessing, np.random.default_rng(0)
    assert record is not None
    sizes = row[mask.name].shape[1:]
    limits = [manifest.limits.get(str(axis), 1 << 30) for axis in mask.shape[1:]]
    fills, content = {}, record.input if record.kind == "image" else "input_ids"
    if record.kind == "text":
        fills = {content: record.pad_id, "token_type_ids": record.pad_type_id}
    arrays = None
    for amount in amounts:
        gaps = [min(amount, limit - size) for size, limit in zip(sizes, limits, strict=True)]
        if any(gaps):
            edges = [(gap, 0) if _pads_left(manifest) else (0, gap) for gap in gaps]
            arrays = {
                name: np.pad(
                    a, [(0, 0)] * (a.ndim - len(edges)) + edges, constant_values=fills.get(name, 0)
                )
                for name, a in row.items()
            }
            yield arrays
    if arrays is not None:
        others = random.choice(row[content].ravel(), arrays[content].shape)
        yield arrays | {content: np.where(arrays[mask.name], arrays[content], others)}


def trimmed(answer: Arrays, sizes: dict[int | str, int], manifest: Manifest) -> Arrays:
    real = {axis: real_part(size, left=_pads_left(manifest)) for axis, size in sizes.items()}
    return {
        output.name: answer[output.name][*(real.get(axis, slice(None)) for axis in output.shape)]
        for output in manifest.outputs
        if output.name in answer
    }


def _pads_left(manifest: Manifest) -> bool:
    record = manifest.preprocessing
    return record is not None and record.kind == "text" and record.padding_side == "left"
