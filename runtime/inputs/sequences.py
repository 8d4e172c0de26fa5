"""Rows of different lengths, sent as lists: each gets the answer that it would get alone."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ...errors import InputError
from ..bundle.manifest import BATCH, Manifest, TensorSpec
from ..rows import Arrays, take_rows
from .arrays import as_array, wrong_input
from .padding import Padded

# Padding may multiply an input by this, or bring it to this many values.
MAX_GROWTH = 16
MAX_PADDED = 1 << 24

# By the name of a dynamic axis: how much of it each row fills.
type RowLengths = dict[str, np.ndarray]


class Uneven(Padded):
    """`sizes` has a column for each of `axes`."""

    def __init__(self, arrays: Arrays, lengths: RowLengths) -> None:
        super().__init__(arrays, np.stack(list(lengths.values()), axis=1), left=False)
        self.axes = list(lengths)

    def groups(self, manifest: Manifest) -> Iterator[tuple[np.ndarray, Arrays]]:
        for size in np.unique(self.sizes, axis=0):
            rows = np.flatnonzero((self.sizes == size).all(axis=1))
            real: dict[Any, slice] = dict(zip(self.axes, map(slice, size), strict=True))
            cut = {
                spec.name: self[spec.name][*(real.get(axis, slice(None)) for axis in spec.shape)]
                for spec in manifest.inputs
            }
            yield rows, take_rows(cut, manifest.inputs, rows)


def step_axis(spec: TensorSpec) -> str | None:
    """The dynamic axis that follows the batch, if the input has no other."""
    dynamic = [axis for axis in spec.shape if isinstance(axis, str)]
    return dynamic[1] if len(dynamic) == 2 and spec.shape[:2] == (BATCH, dynamic[1]) else None


def pad_rows(given: Mapping[str, Any], manifest: Manifest) -> tuple[dict[str, Any], RowLengths]:
    """The inputs with each list of uneven rows as one array, and those rows' lengths."""
    padded = dict(given)
    lengths: RowLengths = {}
    for spec in manifest.inputs:
        rows = given.get(spec.name)
        if (axis := step_axis(spec)) and (sizes := _uneven_lengths(rows)) is not None:
            padded[spec.name] = _stacked(rows, sizes, spec, is_mask=spec.name == manifest.extent)
            lengths[axis] = sizes
    for spec in manifest.inputs if lengths else ():
        for axis in lengths.keys() & spec.shape if spec.name in given else ():
            if not np.array_equal(_uneven_lengths(given[spec.name]), lengths[axis]):  # type: ignore[arg-type]
                raise wrong_input(spec, f"differs from another input in a row's {axis}")
    return padded, lengths


def extent_for(arrays: Arrays, lengths: RowLengths, manifest: Manifest) -> np.ndarray:
    """The lengths, or the mask, that say that every step which was sent is real."""
    spec = next(spec for spec in manifest.inputs if spec.name == manifest.extent)
    steps = next(arrays[s.name] for s in manifest.inputs if step_axis(s) and s.name in arrays)
    sizes = next(iter(lengths.values()), np.full(len(steps), steps.shape[1]))
    extent = np.arange(steps.shape[1]) < sizes[:, None] if step_axis(spec) else sizes
    return extent.astype(spec.dtype)


def check_lengths(arrays: Arrays, lengths: RowLengths, manifest: Manifest) -> None:
    """A length beyond its row would reach into the padding that a neighbour brought."""
    spec = next(spec for spec in manifest.inputs if spec.name == manifest.extent)
    if not step_axis(spec) and (arrays[spec.name] > extent_for(arrays, lengths, manifest)).any():
        raise wrong_input(spec, "holds a length greater than that of its row")
    if manifest.least_length and (least := arrays[spec.name].min()) < manifest.least_length:
        raise wrong_input(spec, f"holds a length of {least}, and a row needs at least one step")


def keep_lengths(arrays: Arrays, lengths: RowLengths, manifest: Manifest) -> Arrays:
    """Mark the padding, unless it would show in no answer."""
    if not manifest.batchable:
        raise InputError(
            "The rows differ in length, and this model's rows affect each other. Send them one at "
            "a time, or as arrays that you have padded."
        )
    grows = any(axis in lengths for output in manifest.outputs for axis in output.shape)
    return arrays if manifest.paddable and not grows else Uneven(arrays, lengths)


def _uneven_lengths(rows: Any) -> np.ndarray | None:
    if not (type(rows) is list or getattr(rows, "dtype", None) == np.dtype(object)):
        return None
    try:
        sizes = list(map(len, rows))
    except TypeError:
        return None
    return np.array(sizes) if len(set(sizes)) > 1 else None


def _stacked(rows: Any, sizes: np.ndarray, spec: TensorSpec, *, is_mask: bool) -> np.ndarray:
    if not sizes.all():
        raise wrong_input(spec, f"has an empty row, number {sizes.argmin()}")
    parts = [as_array(row, spec) for row in rows]
    if any(part.ndim == 0 or part.shape[1:] != spec.shape[2:] for part in parts):
        raise wrong_input(spec, "has a row whose steps are of another shape")
    if any(part.dtype.kind not in "biuf" for part in parts):
        raise wrong_input(spec, "holds nulls or other non-numbers")
    steps, longest = np.concatenate(parts), sizes.max()
    if len(sizes) * longest * steps[0].size > max(MAX_PADDED, MAX_GROWTH * steps.size):
        raise wrong_input(spec, f"has rows too unequal to pad to {longest}: send the long apart")
    # A row's last step is repeated, since it is a value that the input is known to take.
    place, last = np.arange(longest), sizes[:, None] - 1
    padded = steps[(sizes.cumsum() - sizes)[:, None] + np.minimum(place, last)]
    return padded * (place <= last) if is_mask else padded
