"""The one estimate of the memory and the work that a graph needs, from its inputs' shapes.

It is read off the graph at load, so it needs nothing from the export, and every machine gives the
same figures. Work is in multiply-adds: a scheduler turns it into seconds at the pace that it sees.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache

import numpy as np
import onnx
import onnx.inliner

from ..bundle.manifest import BATCH, Manifest
from .growth import REACH, probes
from .ledger import Cost, Ledger
from .shapes import Shape, Step, walk

# The first size that the graph accepts is probed. Patches of 14 and strides of 128 divide 896.
_BASES = (896, 112, 16)


class Estimator:
    """Safe to share between threads. Shapes that it has met lately cost one look-up."""

    def __init__(
        self,
        model: onnx.ModelProto,
        manifest: Manifest,
        splits: Sequence[Mapping[str, Shape]] = (),
    ) -> None:
        """`splits` has the shapes of a sampler's noise on one path, by where the paths split."""
        if model.functions:
            model = onnx.inliner.inline_local_functions(model)
        places = {
            axis: (spec.name, index)
            for spec in manifest.inputs
            for index, axis in enumerate(spec.shape)
            if isinstance(axis, str) and not (axis == BATCH and manifest.batchable)
        }
        self._places = list(places.values())
        noise = {name: shape for split in splits for name, shape in split.items()}

        def steps_at(sizes: Sequence[int]) -> list[Step]:
            named = dict(zip(places, sizes, strict=True))
            shapes = {
                spec.name: tuple(a if isinstance(a, int) else named.get(a, 1) for a in spec.shape)
                for spec in manifest.inputs
            }
            return walk(model, shapes | noise)

        base, walks = _probe(steps_at, [manifest.limits.get(axis) for axis in places])
        self.guesses = any(step.guessed for steps in walks for step in steps)
        stretches = {spec.name: 0 for spec in manifest.inputs}
        stretches |= {name: k + 1 for k, split in enumerate(splits) for name in split}
        ledger = Ledger(walks, base, stretches, [o.name for o in model.graph.output])
        self._at = lru_cache(4096)(ledger.cost)

    def __call__(self, arrays: Mapping[str, np.ndarray]) -> Cost:
        return self._at(*[arrays[name].shape[axis] for name, axis in self._places])


def _probe(
    steps_at: Callable[[Sequence[int]], list[Step]], limits: Sequence[int | None]
) -> tuple[list[int], list[list[Step]]]:
    """A graph may have a limit that its manifest does not state, as a table of positions is."""
    tried = []
    for size in _BASES:
        base = [min(size, max(1, (limit or size * REACH) // REACH)) for limit in limits]
        largest = steps_at(probes(base)[-1])
        tried.append((sum(step.refused for step in largest), base, largest))
        if not (limits and tried[-1][0]):
            break
    _, base, largest = min(tried, key=lambda one: one[0])
    return base, [*map(steps_at, probes(base)[:-1]), largest]
