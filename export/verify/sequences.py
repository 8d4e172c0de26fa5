"""Find the input that tells a model how long each row is: its lengths, or a mask of real steps."""

import re
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from ...errors import DropserveError, InputError
from ...runtime.bundle.folder import Bundle
from ...runtime.bundle.manifest import BATCH, Manifest
from ...runtime.engine.device import CPU
from ...runtime.inputs.sequences import extent_for, step_axis
from ...runtime.model import Model
from ...runtime.rows import Arrays, take_rows
from ..draft import Draft
from ..reference.comparison import Comparison
from .padding import MORE, picks_values, sampled_means, trimmed


def add_extent(draft: Draft, example: Arrays) -> Draft:
    """Set `extent` to an input under which the finished graphs ignore whatever pads a row."""
    manifest = draft.manifest
    axes = {axis for spec in manifest.inputs for axis in spec.shape if isinstance(axis, str)}
    axes -= {BATCH}
    stepped = [spec for spec in manifest.inputs if axes.intersection(spec.shape)]
    if manifest.preprocessing or not manifest.batchable or len(axes) != 1:
        return draft
    (axis,) = axes
    # The name counts too, since this input is filled in for a caller who leaves it out.
    wanted: dict[tuple[int | str, ...], str] = {(BATCH,): "len", (BATCH, axis): "mask"}
    for spec in manifest.inputs if all(map(step_axis, stepped)) else ():
        if stepped != [spec] and re.search(wanted.get(spec.shape, "^$"), spec.name.lower()):
            told = manifest.as_raw().model_copy(update={"extent": spec.name})
            model = Model(Bundle(told, dict(draft.files), version=""), CPU)
            row = take_rows(example, manifest.inputs, slice(1))
            runs = [model.run, *([sampled_means(model)] if manifest.sampler else [])]
            with suppress(InputError):
                if all(_obeys(run, row, axis, told) for run in runs):
                    return draft.with_fields(
                        extent=spec.name,
                        least_length=int(not step_axis(spec) and _needs_a_step(model, row)),
                        paddable=not picks_values(draft),
                    )
    return draft


def _needs_a_step(model: Model, row: Arrays) -> bool:
    """Whether a length of zero fails. A model may well clamp it, or make a mask of it."""
    name = str(model.manifest.extent)
    try:
        model.run(row | {name: np.zeros_like(row[name])})
    except DropserveError:
        return True
    return False


def _obeys(run: Callable[[Arrays], Arrays], row: Arrays, axis: str, manifest: Manifest) -> bool:
    """Whether later steps show in the answer if, and only if, they are called real."""
    stepped = [spec.name for spec in manifest.inputs if step_axis(spec)]
    own, random = row[stepped[0]].shape[1], np.random.default_rng(0)
    size = min(3, max(1, own - 1))

    def answer(width: int, real: int) -> Arrays:
        steps = np.concatenate([np.arange(size), random.integers(own, size=width - size)])
        arrays = row | {name: row[name][:, steps] for name in stepped}
        for array in (arrays[name] for name in stepped if row[name].dtype.kind == "f"):
            array[:, size:] *= random.uniform(-4, 4, array[:, size:].shape)
        extent = extent_for(arrays, {axis: np.array([real])}, manifest)
        arrays[str(manifest.extent)] = extent
        return run({name: np.asarray(array, order="C") for name, array in arrays.items()})

    alone = answer(size, size)
    comparison = Comparison([alone])
    widths = {min(size + more, manifest.limits.get(axis, size + more)) for more in MORE}
    padded = [answer(width, size) for width in sorted(widths)]
    if any(comparison.mismatch(trimmed(one, {axis: size}, manifest), alone) for one in padded):
        return False
    return comparison.mismatch(answer(max(widths), max(widths)), padded[-1]) is not None
