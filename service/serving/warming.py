"""Run a model before it takes requests, on a made-up input that also serves as its example."""

from contextlib import suppress
from dataclasses import dataclass, replace
from time import perf_counter

import numpy as np

from ...errors import InputError
from ...runtime.answers.options import options_for
from ...runtime.bundle.manifest import BATCH, Manifest
from ...runtime.inputs.raw_sizes import foresee
from ...runtime.model import Model
from ...runtime.rows import Arrays
from .scheduler import Pace

# A manifest does not say which sizes of a dynamic axis the network accepts.
AXIS_SIZES = (8, 32, 64, 224, 256, 1024, 16_000)
MAX_ELEMENTS = 1 << 24


@dataclass(frozen=True)
class WarmUp:
    """One row through the model. `outputs` is empty where the network took no made-up input."""

    inputs: Arrays
    outputs: Arrays
    predicting: Pace
    sampling: Pace


def warm(model: Model, *, uncertainty: bool) -> WarmUp:
    inputs, outputs = _find_example(model)
    if record := model.manifest.preprocessing:
        # Pillow imports its readers when it first meets a file.
        foresee(record, [b""])
    seconds = 1e-3
    if outputs:
        began = perf_counter()
        model.run(inputs)
        seconds = perf_counter() - began
    predicting = Pace(model.needs(inputs).work, seconds)
    sampling = replace(predicting)
    if uncertainty and model.manifest.sampler:
        sampler, options = model.monte_carlo(), options_for(model.manifest)
        # The default ensemble is refused where its rates are too low for anything to drop.
        with suppress(InputError):
            began = perf_counter()
            sampler.estimate(inputs, options)
            sampling = Pace(sampler.needs(inputs, options).work, perf_counter() - began)
    return WarmUp(inputs, outputs, predicting, sampling)


def _find_example(model: Model) -> tuple[Arrays, Arrays]:
    for size in AXIS_SIZES:
        inputs = _made_up(model.manifest, size)
        if size != AXIS_SIZES[0] and sum(a.size for a in inputs.values()) > MAX_ELEMENTS:
            break
        with suppress(InputError):
            inputs = {name: array.copy() for name, array in inputs.items()}
            return inputs, model.run(inputs)
    return _made_up(model.manifest, AXIS_SIZES[0]), {}


def _made_up(manifest: Manifest, size: int) -> Arrays:
    """Ones, since zeros are a mask that hides everything. The arrays take no memory."""

    def length(axis: int | str) -> int:
        if isinstance(axis, int):
            return axis
        return 1 if axis == BATCH else min(size, manifest.limits.get(axis, size))

    return {
        spec.name: np.broadcast_to(
            np.array(spec.vocabulary != 1, spec.dtype), [length(axis) for axis in spec.shape]
        )
        for spec in manifest.inputs
    }
