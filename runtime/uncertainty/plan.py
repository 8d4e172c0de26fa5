"""Cut an ensemble into runs of the sampler graph that share all the work they can.

Samples whose gates have agreed so far have equal activations, so the graph keeps one copy of each
distinct path. At each gate it is told every new path's `parent` among the paths before. The first
mask gives each sample a path of its own, and nothing splits after it.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..bundle.manifest import Site
from ..engine.budgets import rounded
from .noise import BLOCK, Block, Ensemble, fixed_shape, is_dense

# Dense masks are drawn for this many units at a time, so that memory does not follow `samples`.
_SPAN_UNITS = 1 << 22


def feed_name(k: int, part: str) -> str:
    """The sampler graph's input for one part (parent, value, table, keys, steps) of site `k`."""
    return f"site{k}.{part}"


def split_count(sites: Sequence[Site]) -> int:
    """How many of the sites split paths: the leading gates, and the first mask."""
    return next((k + 1 for k, site in enumerate(sites) if site.kind == "mask"), len(sites))


@dataclass(frozen=True)
class Chunk:
    """One run of the sampler graph, for any number of rows."""

    feeds: dict[str, np.ndarray]
    # How many samples each final path stands for; those samples, in the order of the paths.
    counts: np.ndarray
    samples: np.ndarray
    # The most that its paths need at once, for one row, in the unit of the plan's `widths`.
    width: int

    @property
    def nbytes(self) -> int:
        return sum({id(array): array.nbytes for array in self.feeds.values()}.values())


def spans(ensemble: Ensemble) -> list[range]:
    """Stretches of samples that are planned together. Paths are shared within one."""
    masks = [site for site in ensemble.sites if site.kind == "mask"]
    total = size = ensemble.samples
    if not all(map(is_dense, masks)):
        size = BLOCK  # A run takes the table and keys of a single block.
    elif masks:
        units = sum(math.prod(fixed_shape(site)) for site in masks)
        size = BLOCK * max(1, _SPAN_UNITS // (BLOCK * units))
    return [range(start, min(start + size, total)) for start in range(0, total, size)]


def plan(
    ensemble: Ensemble, span: range, budget: int, widths: Sequence[int] | None = None
) -> list[Chunk]:
    """The runs for one span. None is wider than `budget`, unless it has a single path.

    `widths` is what one path needs from each split to the next. Without it, paths are counted.
    """
    order, forks = _sort_paths(ensemble, span)
    leaves = np.flatnonzero(forks[-1])
    ends = np.append(leaves[1:], len(span))
    forks = forks[:, leaves]
    splits = len(forks)
    needs = np.array(widths or [1] * splits)
    values, tables, keys = _draw(ensemble, span)

    chunks = []
    for start, stop in _cuts(forks, needs, budget):
        opens = forks[:, start:stop].copy()
        opens[:, 0] = True
        members = order[leaves[start:stop]]
        feeds = dict(keys)
        before = np.zeros(stop - start, np.int64)
        for k in range(splits):
            feeds[feed_name(k, "parent")] = before[opens[k]]
            before = opens[k].cumsum() - 1
        for k, drawn in values.items():
            shown = members[opens[min(k, splits - 1)]]
            feeds[feed_name(k, "value")] = np.ascontiguousarray(drawn[shown])
        # Sites of one distribution share their table.
        cut = {id(table): table for table in tables.values()}
        cut = {key: table.take(members, axis=1) for key, table in cut.items()}
        feeds |= {feed_name(k, "table"): cut[id(table)] for k, table in tables.items()}
        samples = span.start + order[leaves[start] : ends[stop - 1]]
        width = int((opens.sum(axis=1) * needs).max())
        chunks.append(Chunk(feeds, ends[start:stop] - leaves[start:stop], samples, width))
    return chunks


def _sort_paths(ensemble: Ensemble, span: range) -> tuple[np.ndarray, np.ndarray]:
    """Order samples by their gates; mark, for each split, those that open a new path."""
    decisions = np.array(
        [
            ensemble.gates[k][span.start : span.stop] if k in ensemble.gates else span
            for k in range(split_count(ensemble.sites))
        ],
        dtype=np.int32,
    )
    order = np.lexsort(decisions[::-1])
    changes = np.diff(decisions[:, order], axis=1, prepend=-1) != 0
    return order, np.logical_or.accumulate(changes, axis=0)


def _cuts(forks: np.ndarray, widths: np.ndarray, budget: int) -> Iterator[tuple[int, int]]:
    opened = forks.cumsum(axis=1)
    room = np.maximum(1, budget // widths)
    start = 0
    while start < forks.shape[1]:
        stop = min(
            int(paths.searchsorted(paths[start] + most))
            for paths, most in zip(opened, room, strict=True)
        )
        yield start, stop
        start = stop


def _draw(
    ensemble: Ensemble, span: range
) -> tuple[dict[int, np.ndarray], dict[int, np.ndarray], dict[str, np.ndarray]]:
    """The span's noise: values by sample, or else a table, by site; and the tables' keys."""
    values, tables, keys = {}, {}, {}
    for k, dropped in ensemble.gates.items():
        noise, shape = ensemble.sites[k].noise, ensemble.sites[k].shape
        drawn = np.where(dropped[span.start : span.stop], noise.a, noise.b)
        values[k] = drawn.astype(np.float32).reshape(-1, *[1] * len(shape))
    masks = {k: site for k, site in enumerate(ensemble.sites) if k not in values}
    dense: dict[int, list[np.ndarray]] = {k: [] for k, site in masks.items() if is_dense(site)}
    for first in span[::BLOCK] if masks else ():
        block = Block(ensemble, first // BLOCK)
        for k, site in masks.items():
            if k in dense:
                dense[k].append(block.dense(k))
                continue
            tables[k] = block.table(site.noise)
            keys[feed_name(k, "keys")], steps = block.keys(k)
            if steps.size:
                keys[feed_name(k, "steps")] = steps
    return values | {k: np.concatenate(parts) for k, parts in dense.items()}, tables, keys


def padded_paths(chunk: Chunk) -> Chunk:
    """The added paths repeat the last one, and stand for no sample."""
    path_axes = {"parent": 0, "value": 0, "table": 1}
    # Sites that share a table go on sharing it.
    feeds, padded = dict(chunk.feeds), {}
    for name, array in chunk.feeds.items():
        if (axis := path_axes.get(name.rpartition(".")[2])) is not None:
            if id(array) not in padded:
                paths = np.arange(rounded(array.shape[axis]))
                padded[id(array)] = array.take(paths, axis, mode="clip")
            feeds[name] = padded[id(array)]
    counts = np.pad(chunk.counts, (0, rounded(len(chunk.counts)) - len(chunk.counts)))
    return replace(chunk, feeds=feeds, counts=counts)
