"""Refuse an answer that is not finite, and name its row."""

from collections.abc import Mapping

import numpy as np

from ...errors import InputError
from ..bundle.manifest import Manifest, Output
from .estimate import rows_first
from .ragged import OutputValue, fields_of, ragged_rows

# Beside a value of this size, a minus infinity is an overflow and not a mask.
_HUGE = 1e30
# Samples end in NaN where a row stopped early, and an interval may have no bounds.
_EXEMPT = ("samples", "lower", "upper")


def require_finite[Answer: Mapping[str, OutputValue]](answer: Answer, manifest: Manifest) -> Answer:
    for output in manifest.outputs:
        if output.name in answer:
            _require(answer[output.name], output)
    return answer


def require_finite_samples(samples: np.ndarray, output: Output) -> None:
    """For raw samples, whose moments are NaN wherever a class is ruled out."""
    for sample in () if np.isfinite(samples).all() else samples:
        _require(sample, output)


def _require(value: OutputValue, output: Output) -> None:
    if (bad := _bad_rows(value, output)) is not None:
        rows = np.flatnonzero(bad) + 1
        which = f" for row {rows[0]} of {len(bad)}" if len(bad) > 1 else ""
        which += f" (and {len(rows) - 1} more)" if len(rows) > 1 else ""
        raise InputError(
            f"The network's answer{which} holds NaN or infinity, in {output.name!r}. Look for an "
            "input that is far too large, or outside what the network is defined on."
        )


def _bad_rows(value: OutputValue, output: Output) -> np.ndarray | None:
    """For each row, whether it is bad. None where no row is."""
    bad = None
    for field, array in fields_of(value).items():
        if array.dtype == object:
            bad = np.array([_bad_rows(r, output) is not None for r in ragged_rows(value, output)])
            break
        if array.dtype.kind != "f" or field in _EXEMPT or np.isfinite(array).all():
            continue
        faults = rows_first(
            ~np.isfinite(array) if field else faults_in(array, output), output, field
        )
        found = faults.reshape(len(faults), -1).any(axis=1)
        bad = found if bad is None else bad | found
    return bad if bad is not None and bad.any() else None


def faults_in(raw: np.ndarray, output: Output) -> np.ndarray:
    """Where a plain answer is not finite, leaving out what the network means to be infinite."""
    if not output.finite:
        return np.isnan(raw)
    if output.task == "regression" or output.activated:
        return ~np.isfinite(raw)
    # A class is ruled out with a logit of minus infinity, which must leave another standing.
    others = tuple(axis for axis in range(raw.ndim) if axis != output.batch_axis)
    among = output.class_axis if output.activation == "softmax" else others
    best = raw.max(axis=among, keepdims=True, initial=-np.inf)
    return ~np.isfinite(raw) & ~(np.isneginf(raw) & (np.abs(best, dtype=np.float64) < _HUGE))
