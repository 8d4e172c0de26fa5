"""Run a model before it takes requests, on a made-up input that also serves as its example."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from time import perf_counter

from ...errors import InputError
from ...runtime.answers.options import options_for
from ...runtime.bundle.manifest import BATCH
from ...runtime.inputs.raw_sizes import foresee
from ...runtime.made_up import made_up, shape_at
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
    if table := model.manifest.table:
        with suppress(InputError):
            inputs = model.prepare({column.name: column.example for column in table.used})
            return inputs, model.run(inputs)
    specs, limits = model.manifest.inputs, model.manifest.limits
    tried: list[Arrays] = []
    for size in AXIS_SIZES:
        axes = {axis for spec in specs for axis in spec.shape if isinstance(axis, str)}
        sizes = {axis: min(size, limits.get(axis, size)) for axis in axes} | {BATCH: 1}
        if tried and sum(math.prod(shape_at(spec, sizes)) for spec in specs) > MAX_ELEMENTS:
            break
        # Ones, since zeros are a mask that hides everything.
        tried.append(inputs := {spec.name: made_up(spec, sizes, lambda _: 1) for spec in specs})
        with suppress(InputError):
            return inputs, model.run(inputs)
    return tried[0], {}
