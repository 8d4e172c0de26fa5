"""Lay the user's --input, --example, --task and --labels over what a source declares."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from ...errors import ExportError
from ...runtime.bundle.manifest import TensorSpec
from ..interface.specs import as_specs, example_for
from .files import read_labels, read_tensors
from .request import Request, Source
from .vision import without_preprocessing


def with_interface(source: Source, request: Request) -> Source:
    specs = tuple(as_specs(request.inputs))
    if len(specs) == len(source.inputs) == 1:
        source = _renamed(source, specs[0].name)
    declared = source.inputs
    if request.example:
        example = _read_example(request.example, request, source, specs or declared)
        if not specs and isinstance(example, dict):
            specs = tuple(one for one in declared if _fits(one, example.get(one.name)))
        source = replace(source, example=example, inputs=specs)
    elif request.encoded:
        source = replace(source, inputs=specs or declared)
    elif specs:
        source = replace(source, example=_example_like(source, specs), inputs=specs)
    elif source.example is None and isinstance(source.model, nn.Module):
        raise ExportError(
            f"{request.source} does not say what it takes. Describe each input, as in --input "
            "'x:float32[batch,3,224,224]', or pass real ones with --example FILE."
        )
    if source.inputs != declared:
        source = _reconciled(source, declared)

    task = request.task or source.task
    labels = read_labels(request.labels) if request.labels else source.labels
    class_axis = source.class_axis if request.class_axis is None else request.class_axis
    if task == "regression":
        labels, class_axis = labels if request.labels else None, request.class_axis
    return replace(source, task=task, labels=labels, class_axis=class_axis)


def _renamed(source: Source, name: str) -> Source:
    """The source with another name for its only input."""
    (spec,), record = source.inputs, source.preprocessing
    if record and record.kind == "text":
        return source
    return replace(
        source,
        example={name: source.example[spec.name]},
        inputs=(spec.model_copy(update={"name": name}),),
        preprocessing=record and record.model_copy(update={"input": name}),
    )


def _read_example(
    path: Path, request: Request, source: Source, specs: tuple[TensorSpec, ...]
) -> Any:
    saved = read_tensors(path, trust_pickle=request.trust_pickle)
    if isinstance(saved, np.ndarray | torch.Tensor):
        saved = [saved]
    # np.savez names its positional arrays so.
    if isinstance(saved, Mapping) and all(re.fullmatch(r"arr_\d+", str(key)) for key in saved):
        saved = list(saved.values())
    if not isinstance(saved, Mapping | list | tuple) or not saved:
        raise ExportError(
            f"{path} must hold an array, a tuple of arrays or a dict of them by name."
        )
    if isinstance(saved, Mapping):
        return dict(saved)
    if source.inputs and len(saved) <= len(specs):
        return {spec.name: value for spec, value in zip(specs, saved, strict=False)}
    return tuple(saved)


def _fits(spec: TensorSpec, value: Any) -> bool:
    return (
        isinstance(value, np.ndarray | torch.Tensor)
        and value.ndim == len(spec.shape)
        and all(isinstance(a, str) or a == b for a, b in zip(spec.shape, value.shape, strict=True))
    )


def _example_like(source: Source, specs: tuple[TensorSpec, ...]) -> dict[str, Any]:
    """The source's own example in the shapes asked for, since its ids and masks make sense."""
    own = source.example or {}
    if not all(spec.name in own and own[spec.name].ndim == len(spec.shape) for spec in specs):
        return example_for(specs)
    example = {}
    sizes: dict[str, int] = {}
    for spec in specs:
        value = own[spec.name]
        for axis, size in enumerate(spec.shape):
            size = sizes.setdefault(size, value.shape[axis]) if isinstance(size, str) else size
            value = value.index_select(axis, torch.arange(size) % value.shape[axis])
        example[spec.name] = value.to(getattr(torch, spec.dtype))
    return example


def _reconciled(source: Source, declared: tuple[TensorSpec, ...]) -> Source:
    """Carry the source's limits and preprocessing over to other inputs, where they still hold."""
    before = {spec.name: spec for spec in declared}
    axes = [
        pair
        for spec in source.inputs
        if spec.name in before
        for pair in zip(before[spec.name].shape, spec.shape, strict=False)
    ]
    words = [(old, new) for old, new in axes if isinstance(old, str) and isinstance(new, str)]
    limits = {new: source.limits[old] for old, new in words if old in source.limits}
    source = replace(source, limits=limits)
    record = source.preprocessing
    if record is None:
        return source
    layouts = [{one.name: len(one.shape) for one in specs} for specs in (declared, source.inputs)]
    if record.kind == "text" and layouts[0] == layouts[1]:
        lengths = {spec.shape[-1] for spec in source.inputs}
        fixed = [size for size in (*lengths, record.max_tokens) if isinstance(size, int)]
        record = record.model_copy(update={"max_tokens": min(fixed, default=None)})
        return replace(source, preprocessing=record)
    if layouts[0] == layouts[1] and all(isinstance(new, str) or old == new for old, new in axes):
        return source
    made = " and ".join(map(str, declared))
    return without_preprocessing(source, f"the source's own makes {made}")
