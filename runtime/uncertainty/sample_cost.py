"""What sampling takes: the sampler graph's estimate, with the statistics' share added."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

import onnx

from ..answers.estimate import ENTROPIES, MOMENTS, NOISES, count_values
from ..answers.options import Options
from ..answers.own_variance import mean_shape
from ..bundle.manifest import Manifest, Output
from ..cost.estimator import Estimator
from ..cost.ledger import Cost
from ..cost.shapes import Shape
from ..engine.budgets import Needs
from ..rows import Arrays
from .noise import Ensemble
from .plan import feed_name, plan, split_count
from .statistics import PIECE_VALUES

# For each value of an output: the reduction graph's tensors, and the temporaries that merge them.
_REDUCING_BYTES, _MERGING_BYTES = 4 * 8, 8 * 6


@dataclass(frozen=True)
class PathCost:
    """Of one row on one path."""

    graph: Cost
    # Bytes from each split of the paths to the next, as `plan` takes them.
    widths: tuple[int, ...]
    shapes: Sequence[Shape]
    values: int
    # The most values that are reduced at once.
    reduced: int


def _declared(output: Output, shape: Shape) -> Shape:
    """The manifest corrects a shape that was guessed."""
    if len(shape) != len(output.shape):
        shape = (1,) * len(output.shape)
    return tuple(a if isinstance(a, int) else n for a, n in zip(output.shape, shape, strict=True))


class SampleEstimator:
    def __init__(self, model: onnx.ModelProto, manifest: Manifest, *, in_pieces: bool) -> None:
        assert manifest.sampler is not None
        sites = manifest.sampler.sites
        self._manifest, self._outputs = manifest, manifest.sampled_outputs
        self._in_pieces = in_pieces
        self._noisy = any(output.own_variance for output in self._outputs)
        feeds = plan(Ensemble(sites, 2, seed=0), range(2), budget=0)[0].feeds
        splits: list[dict[str, Shape]] = [{} for _ in range(split_count(sites))]
        for k in range(len(sites)):
            own = {n: a.shape for n, a in feeds.items() if n.startswith(feed_name(k, ""))}
            splits[min(k, len(splits) - 1)] |= own
        self._graph = Estimator(model, manifest, splits)
        self._path = lru_cache(4096)(self._path_cost)

    def __call__(self, arrays: Arrays) -> PathCost:
        return self._path(self._graph(arrays))

    def keeps_spread(self, options: Options) -> bool:
        only_means = options.fields and {"mean", *ENTROPIES}.issuperset(options.fields)
        return not only_means or bool(options.tolerance or self._manifest.calibration)

    def sums_bytes(self, cost: PathCost, options: Options) -> int:
        """What the statistics of one row hold from its first sample to its last."""
        kept = options.samples * options.return_samples
        # A calibration derives its fields from whole copies of the mean and the variance.
        copies = 4 * bool(self._manifest.calibration)
        return cost.values * (
            8 * (1 + self.keeps_spread(options) + self._noisy) + 4 * (kept + copies)
        )

    def needs(self, arrays: Arrays, options: Options, rows: int) -> Needs:
        cost = self(arrays)
        graph, wanted = cost.graph, options.fields or (*MOMENTS, *ENTROPIES, *NOISES * self._noisy)
        values = sum(
            map(partial(count_values, wanted=wanted), self._outputs, cost.shapes, strict=True)
        )
        values += cost.values * (
            options.samples * options.return_samples + 2 * bool(options.coverage)
        )
        # What precedes the first split has a session of its own, which keeps its memory meanwhile.
        memory = graph.stretches[0] + max(graph.stretches[1:]) + cost.reduced * _REDUCING_BYTES
        memory += self.sums_bytes(cost, options) + cost.reduced * _MERGING_BYTES
        # Paths that samples share are not counted: a scheduler's pace makes up for that.
        work = graph.shared_work + options.samples * (graph.work - graph.shared_work)
        return Needs(memory, graph.work, rows * work, rows * values)

    def _path_cost(self, graph: Cost) -> PathCost:
        # The paths are the first axis of each output.
        named = {
            output.name: tuple(mean_shape(output, _declared(output, shape[1:])))
            for output, shape in zip(self._manifest.outputs, graph.outputs, strict=True)
        }
        shapes = [named[output.name] for output in self._outputs]
        sizes = [*map(math.prod, shapes)]
        reduced = min(max(sizes), PIECE_VALUES) if self._in_pieces else max(sizes)
        reduced *= 1 + self._noisy
        *early, last = graph.stretches[1:]
        # Rounded up to half an octave, so that inputs of similar sizes share a cached plan.
        widths = [
            int(2 ** (math.ceil(2 * math.log2(width)) / 2))
            for width in (*early, last + reduced * _REDUCING_BYTES)
        ]
        return PathCost(graph, tuple(widths), shapes, sum(sizes), reduced)
