"""Measure the values that each fp32 tensor of a graph takes."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ...runtime.rows import Arrays
from ..graph.editing import constant_of, new_node, open_session

_REDUCTIONS = ("ReduceMin", "ReduceMax", "ReduceL1", "Size")


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    # The mean magnitude. ONNX Runtime's calibrator gives none, so it cannot tell outliers.
    typical: float

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)


def measure_ranges(model: ir.Model, feeds: Iterable[Arrays]) -> dict[str, Range]:
    """By name, for the main graph's inputs, weights and activations."""
    twin = model.clone()
    graph = twin.graph
    values = [*graph.inputs, *(value for node in graph for value in node.outputs)]
    # ONNX Runtime works towards the last result first. Were that the last value's, it would hold
    # every activation at once.
    values = list(filter(is_float, reversed(values)))
    graph.outputs.clear()
    for index, value in enumerate(values):
        for op_type in _REDUCTIONS:
            graph.append(node := new_node(op_type, [value]))
            node.outputs[0].name = f"range.{index}.{op_type}"
            graph.outputs.append(node.outputs[0])
    session = open_session(twin, optimize=False)
    # A plan offers each site its table, and the graph takes a shared one once.
    taken = ({str(value.name): feed[str(value.name)] for value in graph.inputs} for feed in feeds)
    runs = np.array([[array.item() for array in session.run(feed)] for feed in taken])
    low, high, total, count = runs.reshape(len(runs), len(values), len(_REDUCTIONS)).T
    measured = zip(low.min(1), high.max(1), total.sum(1) / count.sum(1).clip(1), strict=True)
    ranges = {str(value.name): Range(*one) for value, one in zip(values, measured, strict=True)}
    for name, value in graph.initializers.items():
        if is_float(value) and (array := constant_of(value)) is not None and array.size:
            ranges[name] = Range(float(array.min()), float(array.max()), np.nan)
    return ranges


def is_float(value: ir.Value | None) -> bool:
    return value is not None and value.type == ir.TensorType(ir.DataType.FLOAT)
