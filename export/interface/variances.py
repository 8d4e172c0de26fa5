"""Pair each variance that a network predicts with its mean."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ...errors import ExportError
from ...runtime.answers.own_variance import FORMS
from ...runtime.bundle.manifest import BATCH, Output, OwnVariance, VarianceForm

SECOND_HALF = "second_half"


@dataclass(frozen=True)
class VarianceChoice:
    """One `[MEAN=]OUTPUT:FORM`."""

    output: str
    form: VarianceForm
    mean: str | None = None
    # The axis to halve, for an output that has several besides the batch.
    axis: int | None = None

    @property
    def halves(self) -> bool:
        return self.output == SECOND_HALF


def read_variances(
    given: str | Iterable[str] | None, axis: int | None
) -> tuple[VarianceChoice, ...]:
    texts = [given] if isinstance(given, str) or not isinstance(given, Iterable) else given
    return () if given is None else tuple(_read(text, axis) for text in texts)


def _read(text: object, axis: int | None) -> VarianceChoice:
    # From the right, since a converter's names hold colons of their own.
    names, _, word = str(text).rpartition(":")
    mean, _, output = (part.strip() for part in names.rpartition("="))
    form = next((form for form in FORMS if form == word.strip()), None)
    if form is None or not output:
        raise ExportError(
            f"--variance (variance= in Python) reads OUTPUT:FORM, as in output_1:log_variance, "
            f"and was given {text!r}. FORM is one of: {', '.join(FORMS)}. OUTPUT is an output's "
            f"name, or {SECOND_HALF} where one output holds the means and then the variances."
        )
    return VarianceChoice(output, form, mean or None, axis)


def of_distributions(pairs: Mapping[str, str]) -> list[VarianceChoice]:
    """`pairs` has the name of each variance under that of its mean."""
    return [VarianceChoice(variance, "variance", mean) for mean, variance in pairs.items()]


def by_mean(choices: Sequence[VarianceChoice], floats: Sequence[str]) -> dict[str, VarianceChoice]:
    """Each choice under the name of its mean. `floats` are the floating-point outputs."""
    variances = [choice.output for choice in choices if not choice.halves]
    for name in (*variances, *(choice.mean for choice in choices if choice.mean)):
        if name not in floats:
            raise ExportError(
                f"--variance names {name!r}, and the model's floating-point outputs are: "
                f"{', '.join(floats) or 'none'}. Where one output holds the means and then the "
                f"variances, use {SECOND_HALF}:FORM."
            )
    others = [name for name in floats if name not in variances]
    named = {choice.output: choice.mean for choice in choices if choice.mean and not choice.halves}
    pairs: dict[str, VarianceChoice] = {}
    for choice in choices:
        means = [
            name for name in others if (choice.mean or named.get(choice.output)) in (None, name)
        ]
        if not means:
            raise ExportError(
                f"--variance leaves no output to be the mean of {choice.output}. Where one output "
                f"holds the means and then the variances, use {SECOND_HALF}:{choice.form}."
            )
        if len(means) > 1:
            raise ExportError(
                f"The mean of {choice.output} may be any of: {', '.join(means)}. Name it, as in "
                f"--variance {means[0]}={choice.output}:{choice.form}."
            )
        first = pairs.setdefault(means[0], choice)
        if (first.output, first.form) != (choice.output, choice.form):
            raise ExportError(
                f"{means[0]} has the variance {first.output}:{first.form}, so it cannot have "
                f"{choice.output}:{choice.form} too."
            )
    return pairs


def halved_axis(choice: VarianceChoice, rank: int) -> int:
    """Counted from the end. Rows of one axis leave no choice."""
    if choice.axis is None or rank <= 2:
        return -1
    if not -rank <= choice.axis < rank:
        raise ExportError(f"class_axis {choice.axis} is not an axis of an output that has {rank}.")
    return choice.axis % rank - rank


def describe_variance(
    choice: VarianceChoice,
    mean: Output,
    outputs: Mapping[str, Output],
    answers: Sequence[Mapping[str, np.ndarray]],
) -> OwnVariance:
    """`answers` are the original's, on every trial."""
    if choice.halves:
        axis = _halved(choice, mean)
        values = [np.split(answer[mean.name], 2, axis)[1] for answer in answers]
        own = OwnVariance(form=choice.form, halved_axis=axis)
    else:
        values = [answer[choice.output] for answer in answers]
        shared = _shared_axes(mean, outputs[choice.output])
        own = OwnVariance(form=choice.form, output=choice.output, shared_axes=shared)
    logarithm, _ = FORMS[choice.form]
    if not logarithm and any((one < 0).any() for one in values):
        raise ExportError(
            f"{choice.output} holds negative values, so it is not a {choice.form}. If it is a "
            f"logarithm, use {choice.output}:log_{choice.form}. If your loss first makes it "
            "positive, as with softplus, do that inside forward."
        )
    return own


def _halved(choice: VarianceChoice, output: Output) -> int:
    even = [a for a, size in enumerate(output.shape) if isinstance(size, int) and size % 2 == 0]
    rank = len(output.shape)
    axis = rank + halved_axis(choice, rank)
    if even and rank > 2 and choice.axis is None and even != [axis]:
        raise ExportError(
            f"{output} has several axes besides the batch. Say which one holds the means and then "
            "the variances with --class-axis N (class_axis= in Python)."
        )
    if axis not in even:
        raise ExportError(
            f"{SECOND_HALF} needs an axis of a fixed and even size, and axis {axis} of {output} is "
            "not one. If the variance is an output of its own, give its name."
        )
    return axis


def _shared_axes(mean: Output, variance: Output) -> tuple[int, ...]:
    """The axes of the mean along which one variance serves every value."""
    wanted, given = _axes(mean), _axes(variance)
    if [size for size in wanted if size != 1] == [size for size in given if size != 1]:
        return ()
    ones = [1] * (len(wanted) - len(given))
    # One value for each row stands on the left, and one that all rows share on the right.
    aligned = [*given, *ones] if given == [BATCH] else [*ones, *given]
    if len(aligned) != len(wanted) or any(
        size not in (1, own) for size, own in zip(aligned, wanted, strict=True)
    ):
        raise ExportError(
            f"{variance} cannot be the variance of {mean}. It needs a value for each of the "
            "mean's, or a size of 1 on an axis along which they share one."
        )
    return tuple(axis for axis, size in enumerate(aligned) if size == 1)


def _axes(output: Output) -> list[int | str]:
    """An axis that follows no input is named after its output, so two such count as alike."""
    own = [f"{output.name}_{axis}" for axis in range(len(output.shape))]
    return ["free" if size in own else size for size in output.shape]
