"""Turn what a caller sends into exactly the arrays that a graph takes, or say what is wrong."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import InputError
from .arrays import convert, wrong_input
from .manifest import Manifest, Tensor
from .tables import as_table, column_labels, stack_columns


def prepare(inputs: Any, manifest: Manifest) -> dict[str, np.ndarray]:
    specs = manifest.inputs
    given = _from_tables(inputs, manifest) if manifest.columns else _by_name(inputs, specs)
    arrays = {spec.name: convert(given[spec.name], spec) for spec in specs}
    _check_axes(arrays, manifest)
    return arrays


def _from_tables(inputs: Any, manifest: Manifest) -> Mapping[str, Any]:
    """One table may feed every input, or each input may have a table or an array of its own."""
    specs, columns = manifest.inputs, manifest.columns_by_input
    by_input = isinstance(inputs, Mapping) and inputs.keys() == {spec.name for spec in specs}
    whole = as_table(inputs) if manifest.takes_one_table and not by_input else None
    given = dict(_by_name(inputs, specs) if whole is None else dict.fromkeys(columns, whole))
    for spec in specs:
        table = as_table(given[spec.name]) if spec.name in columns else None
        named = whole is not None or isinstance(table, dict) or column_labels(table)
        if table is not None and named:
            array = stack_columns(table, columns[spec.name], spec)
            given[spec.name] = np.moveaxis(array, 0, spec.batch_axis or 0)
    return given


def _by_name(inputs: Any, specs: Sequence[Tensor]) -> Mapping[str, Any]:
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
