"""Hold a GPU's sampler to the CPU's, on the bundle's made-up input."""

from contextlib import suppress

import numpy as np

from ...errors import InputError
from ..answers.options import MAX_SAMPLES, Options
from ..bundle.manifest import Manifest
from ..bundle.onnx_file import Graph
from ..engine.device import CPU
from ..engine.self_test import TOLERANCE, excerpts, require_same_answer
from ..rows import Arrays
from .sampling import MonteCarlo
from .stages import Stages, open_stages


def prove_sampler(
    graph: Graph, stages: Stages, manifest: Manifest, row: Arrays, threads: int | None
) -> None:
    raw = manifest.as_raw()
    reference = MonteCarlo(raw, open_stages(graph, manifest.inputs, CPU, threads), threads)
    # As few samples as drop anything. Where that takes many, nearly all share one path.
    for samples in (4, 32, 1024, MAX_SAMPLES):
        with suppress(InputError):
            expected = _moments(reference, row, samples, raw)
            break
    else:
        return
    actual = _moments(MonteCarlo(raw, stages, threads), row, samples, raw)
    require_same_answer(actual, excerpts(expected), manifest, stages.rest.device, "sampler")


def _moments(
    sampler: MonteCarlo, row: Arrays, samples: int, manifest: Manifest
) -> list[np.ndarray]:
    found: list[np.ndarray] = []
    for estimate in sampler.estimate(row, Options(samples, fields=("mean", "variance"))).values():
        assert estimate.mean is not None and estimate.variance is not None
        # A masked logit has no moments, on any device.
        real = np.abs(estimate.mean) < 1e30
        mean, spread = np.where(real, estimate.mean, 0), np.where(real, estimate.variance, 0) ** 0.5
        # The spread is judged by its own size, as far as that stands out from the mean's rounding.
        found += mean, spread + 5 * TOLERANCE[manifest.precision] * np.abs(mean).max(initial=0)
    return found
