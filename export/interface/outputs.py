"""Describe the outputs: their shapes, and what the task makes of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, get_args

import numpy as np
import onnx_ir as ir

from ...errors import ExportError
from ...runtime.answers.finite import faults_in
from ...runtime.bundle.manifest import BATCH, Output, Task
from ..reference.trials import Trial
from .variances import VarianceChoice, by_mean, describe_variance

# Probabilities are still probabilities after these.
_KEEPS_PROBABILITIES = {
    *("Reshape", "Squeeze", "Unsqueeze", "Flatten", "Transpose", "Identity", "Cast", "Clip"),
    *("Slice", "Gather", "Resize", "ReduceMean", "ReduceMax", "Concat", "Add", "Mul", "Div", "Sub"),
}


# Names in order, or a mapping between names and indices, either way round.
type Labels = Sequence[str] | Mapping[str, int] | Mapping[int, str]


@dataclass(frozen=True)
class Meaning:
    task: Task | Mapping[str, Task] | None = None
    class_axis: int | None = None
    labels: tuple[str, ...] | None = None
    # The names of a target scaler's columns, which stand in for labels where they fit.
    scaled: tuple[str, ...] = ()
    variances: tuple[VarianceChoice, ...] = ()

    def __post_init__(self) -> None:
        tasks = self.task.values() if isinstance(self.task, Mapping) else [self.task]
        if unknown := [task for task in tasks if task not in (None, *get_args(Task))]:
            raise ExportError(f"Unknown task {unknown[0]!r}. Use {', '.join(get_args(Task))}.")


def label_names(labels: Any) -> tuple[str, ...] | None:
    """The names of `Labels`, by index."""
    if isinstance(labels, str | set | frozenset):
        raise ExportError("labels must be a list of names, in the order of the model's outputs.")
    if not isinstance(labels, Mapping):
        return None if labels is None else tuple(map(str, labels))
    indices = [*map(str, range(len(labels)))]
    # By value first, since ImageFolder's dict for numbered folders has numbers as its names too.
    by_value = {str(index): name for name, index in labels.items() if isinstance(index, Integral)}
    for names in by_value, {str(index): name for index, name in labels.items()}:
        if names.keys() == set(indices):
            return tuple(str(names[index]) for index in indices)
    raise ExportError(f"labels must have each index from 0 to {len(labels) - 1} once.")


def describe_outputs(graph: ir.Graph, trials: Sequence[Trial], meaning: Meaning) -> list[Output]:
    answers = trials[0].expected
    floats = [name for name, array in answers.items() if array.dtype.kind == "f"]
    variances = by_mean(meaning.variances, floats)
    tasks = _with_variances(_tasks(meaning, floats), variances)
    bare = {
        name: Output(name=name, dtype=array.dtype.name, shape=_shape(name, trials, value))
        for (name, array), value in zip(answers.items(), graph.outputs, strict=True)
    }
    outputs = []
    for (name, array), value in zip(answers.items(), graph.outputs, strict=True):
        output = bare[name]
        if name in variances:
            own = describe_variance(variances[name], output, bare, [t.expected for t in trials])
            output = output.model_copy(update={"own_variance": own})
        fields: dict[str, Any] = {"task": tasks.get(name)}
        if tasks.get(name) in ("classification", "multilabel"):
            values = [trial.expected[name] for trial in trials]
            fields |= _probabilities(output, tasks[name], meaning, values, value)
        elif name in tasks and set(tasks.values()) == {"regression"}:
            fields["labels"] = _targets(output.means(), meaning)
        output = output.model_copy(update=fields)
        # An infinity in the answer to the user's own example is meant. No softmax survives one.
        if array.dtype.kind == "f" and output.activation != "softmax":
            output = output.model_copy(update={"finite": not faults_in(array, output).any()})
        outputs.append(output)
    return outputs


def ends_in(value: ir.Value | None, activation: str) -> bool:
    """Whether a value is that operator's result, at most rearranged, averaged or clipped."""
    node = value.producer() if value else None
    if node is None or node.op_type not in _KEEPS_PROBABILITIES:
        return node is not None and node.op_type == activation
    joins = node.op_type in ("Concat", "Add", "Mul", "Sub")
    sources = [one for one in node.inputs[: None if joins else 1] if one and not one.const_value]
    return bool(sources) and all(ends_in(source, activation) for source in sources)


def _shape(name: str, trials: Sequence[Trial], value: ir.Value) -> tuple[int | str, ...]:
    """Each axis is a number if it never moved, or else the input axis that it followed."""
    shapes = [trial.expected[name].shape for trial in trials]
    axes: list[int | str] = []
    for index, sizes in enumerate(zip(*shapes, strict=True)):
        words = [word for word in trials[0].sizes if sizes == tuple(t.sizes[word] for t in trials)]
        # Under a long stride an axis can stand still on every trial, and yet not be fixed.
        traced = value.shape[index] if value.shape and len(trials[0].sizes) > 1 else None
        free = isinstance(traced, ir.SymbolicDim) and traced.value is not None
        if len(set(sizes)) == 1 and not free:
            axes.append(sizes[0])
        else:
            followed = words and not (words[0] == BATCH and BATCH in axes)
            axes.append(words[0] if followed else f"{name}_{index}")
    return tuple(axes)


def _tasks(meaning: Meaning, floats: list[str]) -> Mapping[str, Task]:
    if meaning.task is None:
        return {}
    if isinstance(meaning.task, str):
        chosen = ["logits"] if "logits" in floats else floats
        tasks: Mapping[str, Task] = dict.fromkeys(chosen, meaning.task)
    else:
        tasks = meaning.task
    if not tasks or tasks.keys() - set(floats):
        raise ExportError(
            f"A task describes a floating-point output, and the model's are: "
            f"{', '.join(floats) or 'none'}."
        )
    return tasks


def _with_variances(
    tasks: Mapping[str, Task], variances: Mapping[str, VarianceChoice]
) -> Mapping[str, Task]:
    """A mean with a variance is a regression, and the variance is no task of its own."""
    if other := [name for name in variances if tasks.get(name, "regression") != "regression"]:
        raise ExportError(
            f"{other[0]} has a variance, which only a regression can use, but its task is "
            f"{tasks[other[0]]}. Where the outputs differ, give task= a dict by their names."
        )
    beside = [choice.output for choice in variances.values() if not choice.halves]
    means: dict[str, Task] = dict.fromkeys(variances, "regression")
    return {name: task for name, task in tasks.items() if name not in beside} | means


def _probabilities(
    output: Output, task: Task, meaning: Meaning, values: list[np.ndarray], value: ir.Value
) -> dict[str, Any]:
    axis = _class_axis(output, task, meaning.class_axis)
    classes = 1 if axis is None else output.shape[axis]
    softmax = task == "classification" and classes != 1
    within = all(one.min() >= -1e-6 and one.max() <= 1 + 1e-6 for one in values)
    if softmax:
        activated = within and all(np.allclose(one.sum(axis), 1, atol=1e-4) for one in values)
        if within and not activated and ends_in(value, "Sigmoid"):
            raise ExportError(
                f"{output.name} ends in a sigmoid over {classes} classes, so they do not sum to "
                "one. Use the task multilabel, or return the logits."
            )
    else:
        activated = within and (ends_in(value, "Sigmoid") or ends_in(value, "Softmax"))
    labels = meaning.labels
    binary = task == "classification" and classes == 1
    if labels is not None and len(labels) != classes and not (binary and len(labels) == 2):
        raise ExportError(f"There are {len(labels)} labels, but {output} has {classes} classes.")
    return {
        "class_axis": axis,
        "activation": "softmax" if softmax else "sigmoid",
        "activated": activated,
        "labels": labels,
    }


def _targets(output: Output, meaning: Meaning) -> tuple[str, ...] | None:
    count = output.row_values if len(output.shape) <= 2 else None
    if meaning.labels is None:
        # A label on an axis of one value would rename that column of a result.
        fits = len(meaning.scaled) == count and output.row_shape != (1,)
        return meaning.scaled if fits else None
    if len(meaning.labels) != count:
        raise ExportError(f"There are {len(meaning.labels)} labels, which do not fit {output}.")
    return meaning.labels


def _class_axis(output: Output, task: Task, given: int | None) -> int | None:
    others = [axis for axis, size in enumerate(output.shape) if size != BATCH]
    if given is not None and others:
        rank = len(output.shape)
        if not -rank <= given < rank or given % rank not in others:
            raise ExportError(f"class_axis {given} is not an axis of classes in {output}.")
        return given % rank
    if len(others) > 1 and task == "classification":
        raise ExportError(
            f"{output} has several axes besides the batch. Say which one holds the classes with "
            "--class-axis N (class_axis= in Python)."
        )
    return others[0] if len(others) == 1 else None
