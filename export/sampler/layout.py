"""Where the rows lie in each value of a graph, measured by running it at two batch sizes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ...runtime.bundle.manifest import TensorSpec
from ...runtime.rows import Arrays, take_rows
from ..graph.editing import is_marker, new_node, open_session, operands

ROWS = (2, 3)
# A loop may carry a sequence, as torch's embedding bag does.
_NOT_TENSORS = ("Loop", "SplitToSequence", "SequenceConstruct", "SequenceInsert", "SequenceEmpty")


@dataclass(frozen=True)
class RowLayout:
    # Values that depend on a batched input or on noise in any way, even by their shape alone.
    varying: set[ir.Value]
    # Values that depend on what the rows hold.
    data: set[ir.Value]
    shapes: dict[ir.Value, tuple[tuple[int, ...], ...]]
    # Whether rows affect each other, as the nodes of a graph do. They then stay whole, and each
    # draws its own noise, since a sum over rows that shared theirs would vary too much.
    coupled: bool = False

    def growing_axes(self, value: ir.Value) -> list[int]:
        small, large = self.shapes.get(value, ((), ()))
        return [
            axis
            for axis, sizes in enumerate(zip(small, large, strict=False))
            if sizes[0] != sizes[1]
        ]

    def row_axis(self, value: ir.Value) -> int | None:
        """The one axis that is exactly the batch."""
        axes = [] if self.coupled else self.growing_axes(value)
        exact = len(axes) == 1 and tuple(shape[axes[0]] for shape in self.shapes[value]) == ROWS
        return axes[0] if exact else None

    def row_width(self, value: ir.Value) -> int:
        return math.prod(self.shapes[value][0]) // ROWS[0] if self.growing_axes(value) else 0

    def mixes_rows(self, graph: ir.Graph) -> bool:
        """Whether an output uses a value that is made from the rows but no longer has them."""
        mixed = {v for v in self.data if v in self.shapes and not self.growing_axes(v)}
        for node in graph:
            if not mixed.isdisjoint(_read_operands(node)):
                mixed.update(node.outputs)
        return not mixed.isdisjoint(graph.outputs)


def _read_operands(node: ir.Node) -> Iterator[ir.Value]:
    """The operands whose values matter, and not just their shape or type."""
    if node.op_type == "CastLike":
        yield from filter(None, node.inputs[:1])
    elif node.op_type not in ("Shape", "Size"):
        yield from operands(node)


def measure(
    model: ir.Model, specs: Sequence[TensorSpec], arrays: Arrays, *, coupled: bool = False
) -> RowLayout:
    graph = model.graph
    data = {v for v, spec in zip(graph.inputs, specs, strict=True) if spec.batch_axis is not None}
    varying = dict.fromkeys(value for value in graph.inputs if value in data)
    for node in graph:
        if is_marker(node) or any(value in varying for value in operands(node)):
            varying |= dict.fromkeys(node.outputs)
        if not data.isdisjoint(_read_operands(node)):
            data.update(node.outputs)

    twin = model.clone()
    twins = dict(zip(_values(graph), _values(twin.graph), strict=True))
    measured = [value for value in varying if value.name and _is_tensor(value)]
    twin.graph.outputs.clear()
    for index, value in enumerate(measured):
        twin.graph.append(shape := new_node("Shape", [twins[value]]))
        shape.outputs[0].name, shape.outputs[0].dtype = f"shape.{index}", ir.DataType.INT64
        twin.graph.outputs.append(shape.outputs[0])
    for node in filter(is_marker, twin.graph):
        node.domain, node.op_type = "", "ConstantOfShape"
        node.attributes.clear()
        node.attributes.add(ir.AttrTensor("value", ir.tensor(np.ones(1, np.float32))))
    weights = _weights_as_inputs(twin.graph)
    session = open_session(twin, optimize=False)
    runs = [session.run(take_rows(arrays, specs, np.arange(rows) % 2) | weights) for rows in ROWS]
    shapes = [tuple(tuple(shape.tolist()) for shape in pair) for pair in zip(*runs, strict=True)]
    return RowLayout(set(varying), data, dict(zip(measured, shapes, strict=True)), coupled)


def _weights_as_inputs(graph: ir.Graph) -> Arrays:
    """An input is read where it lies, whereas a weight is copied several times into a session."""
    weights = {}
    for name, value in list(graph.initializers.items()):
        tensor = value.const_value
        if tensor is not None and tensor.dtype == ir.DataType.FLOAT and tensor.size > 4096:
            weights[name] = tensor.numpy()
            graph.inputs.append(graph.initializers.pop(name))
            value.const_value, value.dtype = None, tensor.dtype
    return weights


def _values(graph: ir.Graph) -> list[ir.Value]:
    return [*graph.inputs, *(value for node in graph for value in node.outputs)]


def _is_tensor(value: ir.Value) -> bool:
    if value.type is not None:
        return isinstance(value.type, ir.TensorType)
    node = value.producer()
    return node is None or node.op_type not in _NOT_TENSORS
