"""Read the variance that a network predicts beside its mean out of a plain answer."""

from collections.abc import Mapping, Sequence

import numpy as np

from ..bundle.manifest import Output, VarianceForm

# For each form: whether it is a logarithm, and the power that then makes a variance of it.
FORMS: dict[VarianceForm, tuple[bool, int]] = {
    "variance": (False, 1),
    "log_variance": (True, 1),
    "std": (False, 2),
    "log_std": (True, 2),
}


def split_answer(
    answer: Mapping[str, np.ndarray], output: Output
) -> tuple[np.ndarray, np.ndarray | None]:
    """An output's values and, if the network predicts one, the variance of each."""
    values, own = answer[output.name], output.own_variance
    if own is None:
        return values, None
    if own.output is None:
        assert own.halved_axis is not None
        values, given = np.split(values, 2, own.halved_axis)
    else:
        given = answer[own.output].reshape(aligned_shape(values.shape, own.shared_axes))
    logarithm, power = FORMS[own.form]
    given = given.astype(np.float64)
    with np.errstate(over="ignore"):
        variance = np.exp(power * given) if logarithm else np.where(given < 0, np.nan, given**power)
    return values, np.broadcast_to(variance, values.shape)


def aligned_shape(shape: Sequence[int], shared_axes: Sequence[int]) -> list[int]:
    """The shape in which the variances broadcast to means of that shape."""
    return [1 if axis in shared_axes else size for axis, size in enumerate(shape)]


def mean_shape(output: Output, shape: Sequence[int]) -> list[int]:
    """The shape of the means in an output of that shape."""
    halved = output.own_variance and output.own_variance.halved_axis
    return [size // 2 if axis == halved else size for axis, size in enumerate(shape)]
