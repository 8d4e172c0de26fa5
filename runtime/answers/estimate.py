"""What sampling says about an output, and where the rows lie in each of its fields."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields, replace

import numpy as np

from ..bundle.manifest import Output
from ..rows import row_index

MOMENTS = ("mean", "variance", "mc_error")
ENTROPIES = ("entropy", "mutual_information")
NOISES = ("noise_variance", "predictive_variance")
FIELDS = (*MOMENTS, *ENTROPIES, *NOISES)


@dataclass(frozen=True)
class Estimate:
    """The sampled sub-networks' answer for one output. A statistic not asked for is None.

    mean, variance: over the sub-networks; of probabilities where the task has them.
    mc_error: how far `mean` may be off for want of samples.
    entropy, mutual_information: in nats, where the task has probabilities.
    samples: each sub-network's answer, sample axis first; NaN after a row met its tolerance.
    samples_used: how many samples each row took.
    noise_variance: the variance that the network itself predicts, averaged over the sub-networks.
    predictive_variance: `variance` plus that noise or, without it, the noise of a calibration.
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
    noise_variance: np.ndarray | None = None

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


def join_estimates(parts: Sequence[Estimate], output: Output) -> Estimate:
    """The estimate of all the parts' rows."""
    if len(parts) == 1:
        return parts[0]
    found = [part.arrays() for part in parts]
    longest = max(len(one.get("samples", ())) for one in found)
    for one in found:
        if "samples" in one and (missing := longest - len(one["samples"])):
            after = [(0, missing)] + [(0, 0)] * (one["samples"].ndim - 1)
            one["samples"] = np.pad(one["samples"], after, constant_values=np.nan)
    return Estimate(
        **{n: np.concatenate([one[n] for one in found], row_axis(output, n)) for n in found[0]}
    )


def count_values(output: Output, shape: Sequence[int], wanted: Collection[str]) -> int:
    """The numbers in those fields of the estimate of an output of that shape."""
    size = math.prod(shape)
    positions = size // shape[output.class_axis or 0] if drops_class_axis(output) else size
    entropies = sum(name in ENTROPIES for name in wanted)
    return size * (len(wanted) - entropies) + positions * entropies * bool(output.activation)


def row_axis(output: Output, field: str) -> int | None:
    """The axis of the rows in one field of the output's estimate."""
    axis = output.batch_axis
    if axis is None:
        return None
    if field in ENTROPIES:
        return axis - (drops_class_axis(output) and (output.class_axis or 0) < axis)
    return {"samples_used": 0, "samples": axis + 1}.get(field, axis)


def rows_first(array: np.ndarray, output: Output, field: str = "mean") -> np.ndarray:
    """An output without a batch axis is that of a single row."""
    axis = row_axis(output, field)
    return array[None] if axis is None else np.moveaxis(array, axis, 0)


def drops_class_axis(output: Output) -> bool:
    return output.task == "classification" and output.class_axis is not None
