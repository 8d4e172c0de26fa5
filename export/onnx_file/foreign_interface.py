"""A foreign graph's inputs, and its batch axis, which such files often fix at one."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ...errors import ExportError, InputError
from ...runtime.bundle.manifest import BATCH, TensorSpec
from ...runtime.rows import Arrays, count_rows, take_rows
from ..graph.editing import constant_of, new_constant, open_session
from ..interface.specs import describe_inputs, example_for


def read_interface(
    model: ir.Model, example: Any, given: Sequence[TensorSpec], limits: Mapping[str, int]
) -> tuple[Arrays, tuple[TensorSpec, ...], int | None]:
    """An example, the inputs' specs, and the batch size if the file fixes it."""
    values = {str(value.name): value for value in model.graph.inputs}
    specs = _declared(values) | {spec.name: spec for spec in given}
    if missing := values.keys() - specs.keys():
        raise ExportError(
            f"The file gives no shape for {', '.join(missing)}. Pass it with --input."
        )
    example = example_for(specs.values(), limits) if example is None else example
    example = by_input(list(values), example)
    if missing := values.keys() - example.keys():
        raise ExportError(f"The example lacks the input {', '.join(missing)}.")
    arrays = {name: np.asarray(example[name]).astype(specs[name].dtype) for name in values}
    inputs = describe_inputs(arrays, list(specs.values()))
    batched = next(spec for spec in inputs if spec.batch_axis is not None)
    shape = values[batched.name].shape
    rows = shape[batched.batch_axis or 0] if shape else None
    return arrays, inputs, rows if isinstance(rows, int) else None


def by_input(names: Sequence[str], example: Any) -> Mapping[str, Any]:
    if isinstance(example, Mapping):
        return example
    return dict(zip(names, example if isinstance(example, tuple) else [example], strict=False))


def _declared(values: Mapping[str, ir.Value]) -> dict[str, TensorSpec]:
    """The batch is the first axis of the first input, and every axis of that size or name."""
    known = {name: value for name, value in values.items() if value.shape is not None}
    first = next((value.shape[0] for value in known.values() if value.shape), None)
    specs = {}
    for name, value in known.items():
        assert value.shape is not None
        assert value.dtype is not None
        axes: list[int | str] = []
        for index, size in enumerate(value.shape):
            word = None if isinstance(size, int) else size.value
            both_free = not isinstance(size, int) and not isinstance(first, int)
            if (index == 0 and (size == first or both_free)) or (word and size == first):
                axes.append(BATCH)
            else:
                word = word and re.sub(r"\W", "_", word)
                axes.append(size if isinstance(size, int) else word or f"axis{index}")
        specs[name] = TensorSpec(name=name, dtype=value.dtype.numpy().name, shape=tuple(axes))
    return specs


def reference_of(
    model: ir.Model, specs: Sequence[TensorSpec], rows: int | None
) -> Callable[[Arrays], Arrays]:
    """Run the graph as it is, unoptimised; with a fixed batch, in pieces of that size."""
    try:
        session = open_session(model, optimize=False)
    except Exception as error:
        raise ExportError(f"ONNX Runtime cannot load the file: {error}") from error

    def run(arrays: Arrays) -> Arrays:
        total = count_rows(arrays, specs)
        size = rows or total
        pieces = np.arange(-(-total // size) * size).reshape(-1, size) % total
        try:
            answers = [session.run(take_rows(arrays, specs, piece)) for piece in pieces]
        except InputError as error:
            raise ValueError(str(error)) from error
        joined = [np.concatenate(p)[:total] if rows else p[0] for p in zip(*answers, strict=True)]
        return dict(zip(session.outputs, joined, strict=True))

    return run


def free_batch(model: ir.Model, specs: Sequence[TensorSpec], rows: int | None) -> None:
    """Give the inputs their specs' axes. Verification shows whether the nodes then follow."""
    graph = model.graph
    for value, spec in zip(graph.inputs, specs, strict=True):
        value.shape = ir.Shape(spec.shape)
    for node in graph.all_nodes():
        for value in node.outputs:
            rank = None if value.shape is None else len(value.shape)
            value.shape = None if rank is None else ir.Shape([None] * rank)
    varying = set(graph.inputs)
    for node in graph if rows else ():
        if varying.isdisjoint(node.inputs):
            continue
        varying.update(node.outputs)
        shape = constant_of(node.inputs[1]) if node.op_type == "Reshape" else None
        if shape is not None and shape.size and shape[0] == rows:
            node.attributes.pop("allowzero", None)
            first = 0 if -1 in shape else -1
            node.replace_input_with(1, new_constant(graph, np.array([first, *shape[1:]])))
