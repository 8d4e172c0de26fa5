"""The likeliest labels of a classifier, with their probabilities and uncertainty."""

from collections.abc import Mapping
from numbers import Integral

import numpy as np

from ...errors import InputError
from ..bundle.manifest import Manifest, Output
from .estimate import Estimate
from .options import Options
from .ragged import join_fields, ragged_rows

type Top = dict[str, np.ndarray]


def require_classes(manifest: Manifest, count: object, options: Options | None) -> None:
    if isinstance(count, bool) or not isinstance(count, Integral) or int(count) < 1:
        raise InputError("top must be a whole number above zero.")
    if not manifest.has_probabilities:
        raise InputError(
            "top needs probabilities. Export the model with the task classification or multilabel."
        )
    if options and options.fields and "mean" not in options.fields:
        raise InputError("top ranks by the mean, so fields must include it.")


def top_labels(
    answer: Mapping[str, np.ndarray | Estimate], manifest: Manifest, count: int
) -> dict[str, Top]:
    """For each output with classes: `label`, `index` and `probability`, the likeliest first.

    An estimate's other fields come along, those with a value for each class in the same order.
    """
    return {o.name: _top(answer[o.name], o, count) for o in manifest.outputs if o.activation}


def _top(value: np.ndarray | Estimate, output: Output, count: int) -> Top:
    if rows := ragged_rows(value, output):
        tops = [_top(row, output, count) for row in rows]
        return join_fields(tops, [np.arange(len(rows))], output)
    if isinstance(value, Estimate):
        fields = value.arrays()
        fields = {"probability": fields.pop("mean"), **fields}
    else:
        fields = {"probability": probabilities(value, output)}
    shape = fields["probability"].shape
    by_class = {
        name: array
        for name, array in fields.items()
        if name == "samples" or (array.shape == shape and name != "samples_used")
    }
    # Counted from the end, since `samples` has one more axis in front.
    if output.class_axis is None:
        by_class, axis = {name: array[..., None] for name, array in by_class.items()}, -1
    else:
        axis = output.class_axis % len(shape) - len(shape)
    if output.is_binary:
        by_class = _both_classes(by_class, axis)
        if "prediction_set" in fields:
            by_class["prediction_set"] = fields["prediction_set"]

    if "prediction_set" in by_class:
        # The set may hold more classes than are shown.
        fields["prediction_set_size"] = np.asarray(by_class["prediction_set"].sum(axis))
    ranked = np.argsort(-by_class["probability"], axis, kind="stable")
    classes = ranked.shape[axis]
    index = ranked.take(np.arange(min(count, classes)), axis)
    for name, array in by_class.items():
        fields[name] = np.take_along_axis(array, index[None] if name == "samples" else index, axis)
    return {"label": _names(output, classes)[index], "index": index, **fields}


def probabilities(raw: np.ndarray, output: Output) -> np.ndarray:
    raw = raw.astype(np.promote_types(raw.dtype, np.float32))
    if output.activated:
        return raw
    with np.errstate(all="ignore"):
        if output.activation == "sigmoid":
            return np.asarray(np.exp(-np.logaddexp(0, -raw)))
        weights = np.exp(raw - raw.max(output.class_axis, keepdims=True))
        return weights / weights.sum(output.class_axis, keepdims=True)


def _both_classes(fields: Top, axis: int) -> Top:
    """A single logit speaks of two classes, which share their spread."""
    return {
        name: np.concatenate([1 - a if name in ("probability", "samples") else a, a], axis)
        for name, a in fields.items()
        if name not in ("entropy", "mutual_information")
    }


def _names(output: Output, classes: int) -> np.ndarray:
    labels = output.class_names
    return np.array(labels if len(labels) == classes else [*map(str, range(classes))], object)
