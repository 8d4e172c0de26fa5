"""Merge the moments of chunks into an `Estimate`."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields, replace

import numpy as np

from .manifest import Output
from .plan import Chunk
from .rows import row_index

MOMENTS = ("mean", "variance", "mc_error")
ENTROPIES = ("entropy", "mutual_information")
FIELDS = (*MOMENTS, *ENTROPIES, "predictive_variance")


@dataclass(frozen=True)
class Estimate:
    """What an ensemble says about one output. A statistic that was not asked for is None.

    mean, variance: over the sub-networks; of probabilities where the task has them.
    mc_error: how far `mean` may be off for want of samples.
    entropy, mutual_information: in nats, where the task has probabilities.
    samples: each sub-network's answer, sample axis first; NaN after a row met its tolerance.
    samples_used: how many samples each row took.
    predictive_variance: `variance` plus the observation noise, in a calibrated regression.
    prediction_set, or lower and upper: what holds the truth at the `coverage` asked for.
    """

    samples_used: np.ndarray
    mean: np.ndarray | None = None
    variance: np.ndarray | None = None
    mc_error: np.ndarray | None = None
    entropy: np.ndarray | None = None
    mutual_information: np.ndarray | None = None
    samples: np.ndarray | None = None
    predictive_variance: np.ndarray | None = None
    prediction_set: np.ndarray | None = None
    lower: np.ndarray | None = None
    upper: np.ndarray | None = None

    def arrays(self) -> dict[str, np.ndarray]:
        """The fields that are present, by name."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if value is not None}

    def rows(self, output: Output, rows: slice) -> Estimate:
        """The estimate of those rows alone. `output` must have a batch axis."""
        cut = {n: a[row_index(row_axis(output, n), rows)] for n, a in self.arrays().items()}
        if "samples" in cut:
            # Other rows may have gone on drawing after these met their tolerance.
            cut["samples"] = cut["samples"][: cut["samples_used"].max()]
        return replace(self, **cut)


def row_axis(output: Output, field: str) -> int | None:
    """The axis of the rows in one field of the output's estimate."""
    axis = output.batch_axis
    if axis is None:
        return None
    if field in ENTROPIES:
        return axis - (_drops_class_axis(output) and (output.class_axis or 0) < axis)
    return {"samples_used": 0, "samples": axis + 1}.get(field, axis)


def rows_first(array: np.ndarray, output: Output, field: str = "mean") -> np.ndarray:
    """An output without a batch axis is that of a single row."""
    axis = row_axis(output, field)
    return array[None] if axis is None else np.moveaxis(array, axis, 0)


def _drops_class_axis(output: Output) -> bool:
    return output.task == "classification" and output.class_axis is not None


class Accumulator:
    """Running moments of one output, in float64. Its size does not depend on the samples."""

    def __init__(self, output: Output, rows: int, kept_samples: int) -> None:
        self._output, self._kept = output, kept_samples
        self._axis = output.batch_axis
        self._used = np.zeros(rows, np.int64)
        self._sums: dict[str, np.ndarray] = {}
        self._samples: np.ndarray | None = None

    def add(
        self, reduced: Mapping[str, np.ndarray], chunk: Chunk, rows: np.ndarray, offset: int
    ) -> None:
        """Merge one chunk into `rows`, which have all taken equally many samples so far."""
        first = reduced["first"]
        new = {
            "mean": first.astype(np.float64) + reduced["shift"].reshape(first.shape),
            "variance": reduced["spread"].reshape(first.shape),
        }
        if "certainty" in reduced:
            shape = list(first.shape)
            if self._output.activation == "softmax":
                shape[self._output.class_axis or 0] = 1
            new["noise"] = -reduced["certainty"].reshape(shape)
        # A GPU's rows may have been padded.
        real = row_index(self._axis, slice(len(rows)))
        new = {name: value[real] for name, value in new.items()}
        if not self._sums:
            self._sums = {name: np.zeros(self._whole(value)) for name, value in new.items()}
            if self._kept:
                self._samples = np.full((self._kept, *self._whole(first)), np.nan, first.dtype)

        contiguous = rows[-1] - rows[0] + 1 == len(rows)
        at = row_index(self._axis, slice(rows[0], rows[-1] + 1) if contiguous else rows)
        before = self._used[rows[0]]
        self._used[rows] += len(chunk.samples)
        if before:
            share = len(chunk.samples) / (before + len(chunk.samples))
            gap = new["mean"] - self._sums["mean"][at]
            new["variance"] = new["variance"] + (1 - share) * gap * gap
            for name, value in new.items():
                self._sums[name][at] += share * (value - self._sums[name][at])
        else:
            for name, value in new.items():
                self._sums[name][at] = value
        if self._samples is not None:
            paths = np.repeat(np.arange(len(chunk.counts)), chunk.counts)
            for sample, path in zip(chunk.samples, paths, strict=True):
                self._samples[offset + sample, ...][at] = reduced["p"][path][real]

    def worst_error(self) -> np.ndarray:
        """The largest `mc_error` of each row."""
        error = self._mc_error()
        others = tuple(axis for axis in range(error.ndim) if axis != self._axis)
        return np.broadcast_to(error.max(axis=others), self._used.shape)

    def estimate(self, wanted: Collection[str], mean_temperature: float = 1.0) -> Estimate:
        """The temperature moves `mean` and its `entropy`. The rest describes the sub-networks."""
        found = {name: self._sums[name] for name in ("mean", "variance")}
        if "mc_error" in wanted:
            found["mc_error"] = self._mc_error()
        if "noise" in self._sums:
            found["entropy"] = self._entropy(found["mean"])
            found["mutual_information"] = np.maximum(found["entropy"] - self._sums["noise"], 0)
        if mean_temperature != 1:
            found["mean"] = self._tempered(found["mean"], mean_temperature)
            found["entropy"] = self._entropy(found["mean"])
        if _drops_class_axis(self._output):
            found |= {n: found[n].squeeze(self._output.class_axis) for n in ENTROPIES if n in found}
        dtype = np.promote_types(self._output.dtype, np.float32)
        chosen = {name: np.asarray(v, dtype) for name, v in found.items() if name in wanted}
        samples = None if self._samples is None else self._samples[: self._used.max()]
        return Estimate(self._used, samples=samples, **chosen)

    def _whole(self, part: np.ndarray) -> tuple[int, ...]:
        return tuple(len(self._used) if a == self._axis else n for a, n in enumerate(part.shape))

    def _mc_error(self) -> np.ndarray:
        variance = self._sums["variance"]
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
