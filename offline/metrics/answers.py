"""Answers of any task in one layout: [rows, positions], then the classes if there are any.

A position is one thing that is predicted: a row's class, a pixel, a token, a label or a value.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import entr

from ...errors import InputError
from ...runtime.answers.estimate import NOISES, Estimate, rows_first
from ...runtime.answers.labels import probabilities
from ...runtime.bundle.manifest import Output
from ...runtime.uncertainty.calibration import class_scores

# Above this many values in a row, all share one observation noise.
MAX_NOISES = 1024
# Keeps a likelihood finite where every sample agrees.
MIN_VARIANCE = 1e-30


@dataclass(frozen=True)
class Predictions:
    # Probabilities, or predicted values.
    value: np.ndarray
    # Measures of doubt by name: higher is less sure.
    doubts: dict[str, np.ndarray]
    # The shape of one row's positions.
    shape: tuple[int, ...]
    # For a regression: the variance that its intervals are made from.
    variance: np.ndarray | None = None


def classes_last(array: np.ndarray, output: Output) -> np.ndarray:
    """An array with a value for each class, as [rows, *positions, classes]."""
    if output.class_axis is None:
        return rows_first(array, output)
    if output.batch_axis is None:
        return np.moveaxis(array, output.class_axis, -1)[None]
    return np.moveaxis(array, (output.batch_axis, output.class_axis), (0, -1))


def plain_answer(raw: np.ndarray, output: Output, noise: np.ndarray | None = None) -> Predictions:
    """`noise` is the variance that the network predicts for each value, if it does."""
    if noise is not None:
        answer, variance = _answer(raw, output), _answer(noise, output).value
        doubts = {"predictive_variance": variance}
        return Predictions(answer.value, doubts, answer.shape, np.maximum(variance, MIN_VARIANCE))
    if output.activation is None:
        return _answer(raw, output)
    answer = _answer(probabilities(raw, output), output)
    answer.doubts["entropy"] = entr(answer.value.clip(0)).sum(-1)
    return answer


def sampled_answer(estimate: Estimate, output: Output) -> Predictions:
    def field(name: str) -> np.ndarray:
        array = rows_first(getattr(estimate, name), output, name)
        return array.reshape(len(array), -1)

    assert estimate.mean is not None
    assert estimate.variance is not None
    answer = _answer(estimate.mean, output)
    if output.activation is None:
        name = "variance" if estimate.predictive_variance is None else "predictive_variance"
        variance = np.maximum(field(name), MIN_VARIANCE)
        doubts = {"variance": field("variance")}
        if estimate.noise_variance is not None:
            doubts |= {name: field(name) for name in NOISES}
        return Predictions(answer.value, doubts, answer.shape, variance)
    answer.doubts.update({name: field(name) for name in ("entropy", "mutual_information")})
    if output.activation == "sigmoid":
        answer.doubts["variance"] = field("variance")
    else:
        spread = classes_last(estimate.variance, output).reshape(answer.value.shape)
        answer.doubts["variance"] = pick(spread, answer.value.argmax(-1))
    return answer


def _answer(values: np.ndarray, output: Output) -> Predictions:
    if not np.isfinite(values).all():
        raise InputError("The network's answer holds NaN or infinity.")
    if output.activation is None:
        values = rows_first(values, output)
        return Predictions(values.reshape(len(values), -1), {}, values.shape[1:])
    if output.task == "multilabel":
        values = rows_first(values, output)
        values = np.stack([1 - values, values], -1)
    else:
        values = classes_last(-class_scores(values, output) if output.is_binary else values, output)
    flat = values.reshape(len(values), -1, values.shape[-1])
    # The other classes' sum keeps its digits where one minus the largest would be zero.
    others = np.partition(flat, -1)[..., :-1].sum(-1)
    return Predictions(flat, {"confidence": others}, values.shape[1:-1])


def aligned(truth: np.ndarray, answer: Predictions) -> np.ndarray:
    """Labels as [rows, positions]."""
    given, needed = ([size for size in s if size != 1] for s in (truth.shape[1:], answer.shape))
    if given != needed:
        kind = "class index or name" if answer.value.ndim == 3 else "value"
        raise InputError(
            f"The label has shape {given}, and the model's answer needs {needed}: one {kind} "
            "for each position."
        )
    if answer.value.ndim == 3 and (truth >= answer.value.shape[-1]).any():
        raise InputError(f"The label is beyond the answer's {answer.value.shape[-1]} classes.")
    return truth.reshape(len(truth), -1)


def pick(by_class: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """The value of one class at each position."""
    index = np.nan_to_num(classes).astype(np.intp)[..., None]
    return np.take_along_axis(by_class, index, -1)[..., 0]


def noise_count(output: Output) -> int:
    """How many observation noises a regression output has: one for each value, or one for all."""
    sizes = [axis if isinstance(axis, int) else MAX_NOISES + 1 for axis in output.row_shape]
    return math.prod(sizes) if math.prod(sizes) <= MAX_NOISES else 1


def conformal_scores(answer: Predictions, truth: np.ndarray, output: Output) -> np.ndarray:
    """The least threshold at which the set or interval holds the truth; NaN without a label."""
    if answer.variance is not None:
        return np.abs(truth - answer.value) / np.sqrt(answer.variance)
    scores = np.where(np.isnan(truth), np.nan, -pick(answer.value, truth))
    if output.task != "multilabel":
        return scores
    # A row's set must hold all of its labels, and an empty one does where it has none.
    worst = np.where(truth == 1, scores, -2).max(axis=1, keepdims=True)
    return np.where(np.isnan(truth).all(axis=1, keepdims=True), np.nan, worst)
