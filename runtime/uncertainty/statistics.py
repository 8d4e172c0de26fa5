"""Merge the moments of chunks into an `Estimate`."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ..answers.estimate import ENTROPIES, Estimate, drops_class_axis
from ..bundle.manifest import Output
from ..rows import row_index
from .plan import Chunk

# A row with more values, as a large map has, is reduced in pieces of about this many.
PIECE_VALUES = 1 << 19

type Piece = tuple[Any, ...]


def pieces(output: Output, shape: Sequence[int]) -> list[Piece]:
    """Indices that cover an output of that shape, and part neither its rows nor its classes."""
    halved = output.own_variance and output.own_variance.halved_axis
    free = [a for a in range(len(shape)) if a not in (output.batch_axis, output.class_axis, halved)]
    values = math.prod(size for a, size in enumerate(shape) if a != output.batch_axis)
    if values <= PIECE_VALUES or not free:
        return [()]
    axis = max(free, key=shape.__getitem__)
    step = max(1, shape[axis] * PIECE_VALUES // values)
    return [row_index(axis, slice(at, at + step)) for at in range(0, shape[axis], step)]


class Accumulator:
    """Running moments of one output, in float64. Its size does not depend on the samples."""

    def __init__(self, output: Output, rows: int, kept_samples: int, *, spread: bool) -> None:
        """Without `spread` it keeps no variance, which halves it."""
        self._output, self._kept, self._spread = output, kept_samples, spread
        self._axis = output.batch_axis
        self._used = np.zeros(rows, np.int64)
        self._sums: dict[str, np.ndarray] = {}
        self._samples: np.ndarray | None = None

    def add(
        self,
        reduced: Iterable[tuple[Piece, Mapping[str, np.ndarray]]],
        shape: Sequence[int],
        chunk: Chunk,
        rows: np.ndarray,
        offset: int,
    ) -> None:
        """Merge one chunk into `rows`, which have all taken equally many samples so far.

        `reduced` has the moments of each piece of its output, whose shape is `shape`.
        """
        contiguous = rows[-1] - rows[0] + 1 == len(rows)
        at = row_index(self._axis, slice(rows[0], rows[-1] + 1) if contiguous else rows)
        # A GPU's rows may have been padded.
        real = row_index(self._axis, slice(len(rows)))
        before = self._used[rows[0]]
        share = len(chunk.samples) / (before + len(chunk.samples))
        for piece, moments in reduced:
            new = {name: value[real] for name, value in self._moments(moments).items()}
            if not self._sums:
                self._allocate(new, shape, moments["first"].dtype)
            sums = {name: whole[*piece, ...] for name, whole in self._sums.items()}
            if before and self._spread:
                gap = new["mean"] - sums["mean"][at]
                new["variance"] = new["variance"] + (1 - share) * gap * gap
            for name, value in new.items():
                if before and name == "noise_variance":
                    # It may have overflowed, and infinity less infinity would set off a warning.
                    sums[name][at] = (1 - share) * sums[name][at] + share * value
                elif before:
                    sums[name][at] += share * (value - sums[name][at])
                else:
                    sums[name][at] = value
            if self._samples is not None:
                paths = np.repeat(np.arange(len(chunk.counts)), chunk.counts)
                for sample, path in zip(chunk.samples, paths, strict=True):
                    self._samples[offset + sample, *piece, ...][at] = moments["p"][path][real]
        self._used[rows] += len(chunk.samples)

    def worst_error(self) -> np.ndarray:
        """The largest `mc_error` of each row."""
        variance = self._sums["variance"]
        others = tuple(axis for axis in range(variance.ndim) if axis != self._axis)
        return np.sqrt(variance.max(axis=others) / (self._used - 1))

    def estimate(self, wanted: Collection[str], mean_temperature: float = 1.0) -> Estimate:
        """The temperature moves `mean` and its `entropy`. The rest describes the sub-networks."""
        shape, dtype = self._sums["mean"].shape, np.promote_types(self._output.dtype, np.float32)
        chosen: dict[str, np.ndarray] = {}
        for piece in pieces(self._output, shape):
            for name, value in self._fields(piece, wanted, mean_temperature).items():
                if name not in chosen:
                    like = self._sums["noise" if name in ENTROPIES else "mean"]
                    chosen[name] = np.empty(like.shape, dtype)
                chosen[name][*piece, ...] = value
        if drops_class_axis(self._output):
            axis = self._output.class_axis
            chosen |= {name: chosen[name].squeeze(axis) for name in ENTROPIES if name in chosen}
        samples = None if self._samples is None else self._samples[: self._used.max()]
        return Estimate(self._used, samples=samples, **chosen)

    def _moments(self, reduced: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        first = reduced["first"]
        new = {"mean": first.astype(np.float64) + reduced["shift"].reshape(first.shape)}
        if self._spread:
            new["variance"] = reduced["spread"].reshape(first.shape)
        if "own" in reduced:
            new["noise_variance"] = reduced["own"].reshape(first.shape)
        if "certainty" in reduced:
            new["noise"] = -reduced["certainty"].reshape(self._entropy_shape(first.shape))
        return new

    def _allocate(self, names: Iterable[str], part: Sequence[int], dtype: np.dtype) -> None:
        shape = [len(self._used) if a == self._axis else size for a, size in enumerate(part)]
        for name in names:
            self._sums[name] = np.zeros(self._entropy_shape(shape) if name == "noise" else shape)
        if self._kept:
            self._samples = np.full((self._kept, *shape), np.nan, dtype)

    def _entropy_shape(self, shape: Sequence[int]) -> list[int]:
        sizes = list(shape)
        if self._output.activation == "softmax":
            sizes[self._output.class_axis or 0] = 1
        return sizes

    def _fields(
        self, piece: Piece, wanted: Collection[str], temperature: float
    ) -> dict[str, np.ndarray]:
        found = {name: whole[*piece, ...] for name, whole in self._sums.items()}
        if "mc_error" in wanted:
            found["mc_error"] = self._mc_error(found["variance"])
        if "predictive_variance" in wanted and "noise_variance" in found:
            found["predictive_variance"] = found["variance"] + found["noise_variance"]
        if "noise" in found:
            found["entropy"] = self._entropy(found["mean"])
            found["mutual_information"] = np.maximum(found["entropy"] - found["noise"], 0)
        if temperature != 1:
            found["mean"] = self._tempered(found["mean"], temperature)
            found["entropy"] = self._entropy(found["mean"])
        return {name: value for name, value in found.items() if name in wanted}

    def _mc_error(self, variance: np.ndarray) -> np.ndarray:
        if self._axis is None:
            return np.sqrt(variance / (self._used[0] - 1))
        used = self._used.reshape(-1, *[1] * (variance.ndim - self._axis - 1))
        return np.sqrt(variance / (used - 1))

    def _tempered(self, mean: np.ndarray, temperature: float) -> np.ndarray:
        powers = mean.clip(0, 1) ** (1 / temperature)
        if self._output.activation == "sigmoid":
            return powers / (powers + (1 - mean).clip(0, 1) ** (1 / temperature))
        return powers / powers.sum(axis=self._output.class_axis, keepdims=True)

    def _entropy(self, mean: np.ndarray) -> np.ndarray:
        def surprise(p: np.ndarray) -> np.ndarray:
            p = p.clip(1e-300, 1)
            return -p * np.log(p)

        if self._output.activation == "sigmoid":
            return surprise(mean) + surprise(1 - mean)
        return surprise(mean).sum(axis=self._output.class_axis, keepdims=True)
