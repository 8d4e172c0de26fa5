"""Merge requests into one run of a model, and split its answer. No scheduling happens here."""

from collections.abc import Generator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

from ...runtime.answers.estimate import Estimate
from ...runtime.answers.options import Options
from ...runtime.bundle.manifest import Manifest, TensorSpec
from ...runtime.engine.session import Stop
from ...runtime.model import Model
from ...runtime.rows import Arrays, count_rows, join_rows, row_index

# By output name: an array of the plain network, or an `Estimate`.
type Answer = Mapping[str, Any]
type Steps = Generator[None, None, Sequence[Answer]]


def predict(model: Model, requests: Sequence[Arrays], stop: Stop | None, work: float) -> Steps:
    """Do at most `work` at a time, so that a large request is no wall to those behind it."""
    inputs, outputs = model.manifest.inputs, model.manifest.outputs
    whole = yield from model.steps(join_rows(requests, inputs), stop, work)
    if len(requests) == 1:
        return [whole]
    axes = [(output.name, output.batch_axis) for output in outputs]
    return [
        {name: whole[name][row_index(axis, span)] for name, axis in axes}
        for span in _spans(requests, inputs)
    ]


def sample(
    model: Model, requests: Sequence[Arrays], options: Options, stop: Stop | None
) -> Generator[None, None, dict[str, Estimate]]:
    return model.monte_carlo().steps(join_rows(requests, model.manifest.inputs), options, stop)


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


def _spans(requests: Sequence[Arrays], inputs: Sequence[TensorSpec]) -> list[slice]:
    ends = accumulate((count_rows(arrays, inputs) for arrays in requests), initial=0)
    return [slice(start, stop) for start, stop in pairwise(ends)]
