"""Merge requests into one run of a model, and split its answer. No scheduling happens here."""

from collections.abc import Generator, Hashable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from ..runtime.inputs import count_rows, row_index, take_rows
from ..runtime.manifest import Manifest, Tensor
from ..runtime.model import Model
from ..runtime.options import Options
from ..runtime.session import Arrays
from ..runtime.statistics import Estimate

# By output name: an array of the plain network, or an `Estimate`.
Answer = Mapping[str, Any]
Steps = Generator[None, None, Sequence[Answer]]


def merge_key(arrays: Arrays, options: Options | None, manifest: Manifest) -> Hashable | None:
    """Requests with equal keys may share a batch. One whose key is None runs alone."""
    if not manifest.batchable:
        return None
    key: list[Hashable] = [options]
    for spec in manifest.inputs:
        array, axis = arrays[spec.name], spec.batch_axis
        if axis is None:
            # The whole batch gets one value of this input, so its callers must agree on it.
            key += array.shape, array.tobytes()
        else:
            key.append(array.shape[:axis] + array.shape[axis + 1 :])
    return tuple(key)


def predict(model: Model, requests: Sequence[Arrays], most_rows: int) -> Steps:
    """Run at most `most_rows` at a time, so that a large request is neither a wall nor a spike."""
    inputs, outputs = model.manifest.inputs, model.manifest.outputs
    arrays = _join(requests, inputs)
    rows = count_rows(arrays, inputs)
    if rows <= most_rows or not model.manifest.batchable:
        whole = model.run(arrays)
    else:
        parts = []
        for start in range(0, rows, most_rows):
            parts.append(model.run(take_rows(arrays, inputs, slice(start, start + most_rows))))
            yield
        whole = _join(parts, outputs)
    if len(requests) == 1:
        return [whole]
    axes = [(output.name, output.batch_axis) for output in outputs]
    return [
        {name: whole[name][row_index(axis, span)] for name, axis in axes}
        for span in _spans(requests, inputs)
    ]


def sample(
    model: Model, requests: Sequence[Arrays], options: Options
) -> Generator[None, None, dict[str, Estimate]]:
    return model.monte_carlo().steps(_join(requests, model.manifest.inputs), options)


def split_estimates(
    whole: Mapping[str, Estimate], requests: Sequence[Arrays], manifest: Manifest
) -> Sequence[Answer]:
    if len(requests) == 1:
        return [whole]
    outputs = manifest.sampled_outputs
    return [
        {output.name: whole[output.name].rows(output, span) for output in outputs}
        for span in _spans(requests, manifest.inputs)
    ]


def _join(parts: Sequence[Arrays], specs: Sequence[Tensor]) -> Arrays:
    if len(parts) == 1:
        return parts[0]
    return {
        spec.name: parts[0][spec.name]
        if spec.batch_axis is None
        else np.concatenate([part[spec.name] for part in parts], spec.batch_axis)
        for spec in specs
    }


def _spans(requests: Sequence[Arrays], inputs: Sequence[Tensor]) -> list[slice]:
    ends = accumulate((count_rows(arrays, inputs) for arrays in requests), initial=0)
    return [slice(start, stop) for start, stop in pairwise(ends)]
