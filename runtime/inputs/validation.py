"""Turn what a caller sends into exactly the arrays that a graph takes, or say what is wrong."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...errors import InputError
from ..bundle.manifest import ImagePreprocessing, Manifest, TensorSpec
from .arrays import convert, wrong_input
from .padding import keep_padding
from .sequences import check_lengths, extent_for, keep_lengths, pad_rows
from .tables import as_table, has_names, stack_columns, stack_sequences


def prepare(inputs: Any, manifest: Manifest) -> dict[str, np.ndarray]:
    sent = _without_extent(inputs, manifest)
    given = _from_tables(inputs, sent) if sent.columns else _by_name(inputs, sent.inputs)
    given, lengths = pad_rows(given, sent)
    arrays = {spec.name: convert(given[spec.name], spec) for spec in sent.inputs}
    _check_axes(arrays, sent)
    if manifest.extent in arrays:
        check_lengths(arrays, lengths, manifest)
    elif manifest.extent:
        arrays[manifest.extent] = extent_for(arrays, lengths, manifest)
    if lengths:
        return keep_lengths(arrays, lengths, manifest)
    if (record := manifest.preprocessing) and record.kind == "image" and record.input in arrays:
        _refuse_raw_pixels(arrays[record.input], record)
    return keep_padding(inputs, arrays, manifest)


def _without_extent(inputs: Any, manifest: Manifest) -> Manifest:
    """The bundle as a caller sees it who leaves out the lengths or the mask."""
    if manifest.extent is None:
        return manifest
    others = tuple(spec for spec in manifest.inputs if spec.name != manifest.extent)
    if isinstance(inputs, Mapping):
        left_out = manifest.extent not in inputs
    else:
        left_out = (len(inputs) if isinstance(inputs, tuple) else 1) == len(others)
    return manifest.model_copy(update={"inputs": others}) if left_out else manifest


def _from_tables(inputs: Any, manifest: Manifest) -> Mapping[str, Any]:
    """One table may feed every input, or each input may have a table or an array of its own."""
    specs, columns = manifest.inputs, manifest.columns_by_input
    by_input = isinstance(inputs, Mapping) and inputs.keys() == {spec.name for spec in specs}
    whole = None if by_input else as_table(inputs)
    shared = whole is not None and manifest.takes_one_table
    given = dict(dict.fromkeys(columns, whole) if shared else _by_name(inputs, specs))
    for spec in specs:
        value, names = given[spec.name], columns.get(spec.name)
        if names and len(names) != spec.row_values:
            array = stack_sequences(value, names, spec)
        elif names and (table := as_table(value)) is not None and (shared or has_names(table)):
            array = stack_columns(table, names, spec)
        else:
            continue
        given[spec.name] = value if array is None else np.moveaxis(array, 0, spec.batch_axis or 0)
    return given


def _refuse_raw_pixels(array: np.ndarray, record: ImagePreprocessing) -> None:
    """An array is taken as it is, so one of plain pixels would get a confident, wrong answer."""
    widest = (255 * record.scale + max(map(abs, record.mean))) / min(record.std)
    if array.max() > 10 * widest and array.min() >= 0 and not (array % 1).any():
        raise InputError(
            f"Input {record.input!r} holds raw pixels, and an array must be prepared already: "
            f"times {record.scale:.4g}, less {list(record.mean)}, over {list(record.std)}. Send "
            "image files to have that done."
        )


def _by_name(inputs: Any, specs: Sequence[TensorSpec]) -> Mapping[str, Any]:
    names = [spec.name for spec in specs]
    if isinstance(inputs, Mapping):
        if inputs.keys() == set(names):
            return inputs
        faults = [f"unknown input {name!r}" for name in list(inputs)[:20] if name not in names]
        faults += [f"missing input {name!r}" for name in names if name not in inputs]
        problem = ", ".join(faults)
    else:
        values = inputs if isinstance(inputs, tuple) else (inputs,)
        if len(values) == len(names):
            return dict(zip(names, values, strict=True))
        problem = f"{len(values)} given where {len(names)} are needed"
    raise InputError(f"Wrong inputs: {problem}. The model takes {', '.join(map(str, specs))}.")


def _check_axes(arrays: Mapping[str, np.ndarray], manifest: Manifest) -> None:
    seen: dict[str, tuple[int, str]] = {}
    for spec in manifest.inputs:
        for axis, size in zip(spec.shape, arrays[spec.name].shape, strict=True):
            if isinstance(axis, int):
                continue
            if size > manifest.limits.get(axis, size):
                raise wrong_input(
                    spec, f"has {axis} = {size}, above the limit {manifest.limits[axis]}"
                )
            agreed, other = seen.setdefault(axis, (size, spec.name))
            if size != agreed:
                raise wrong_input(spec, f"has {axis} = {size}, but {other!r} has {axis} = {agreed}")
