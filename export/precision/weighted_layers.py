"""The part of a graph that is worth lowering: its weighted layers, and what lies between them.

Arithmetic on raw inputs, on sizes and on final outputs is cheap, and is where precision matters.
"""

from dataclasses import dataclass

import onnx_ir as ir

from ..graph.editing import constant_of, operands
from .ranges import is_float

_LAYERS = {"Conv", "ConvTranspose", "Gemm", "MatMul", "LSTM", "GRU", "RNN"}


@dataclass(frozen=True)
class Trunk:
    nodes: list[ir.Node]
    # Values that come from a layer or an embedding, and values that a layer goes on to use.
    after_layer: set[ir.Value]
    before_layer: set[ir.Value]


def is_layer(node: ir.Node) -> bool:
    return node.op_type in _LAYERS and node.domain == "" and is_float(node.outputs[0])


def _is_embedding(node: ir.Node) -> bool:
    table = constant_of(node.inputs[0]) if node.op_type == "Gather" else None
    return table is not None and table.ndim == 2 and is_float(node.outputs[0])


def find_trunk(graph: ir.Graph) -> Trunk:
    after: set[ir.Value] = set()
    for node in graph:
        if is_layer(node) or _is_embedding(node) or not after.isdisjoint(operands(node)):
            after.update(filter(is_float, node.outputs))
    before: set[ir.Value] = set()
    for node in reversed(graph):
        if is_layer(node) or not before.isdisjoint(node.outputs):
            before.update(filter(is_float, operands(node)))
    between = after & before
    nodes = [node for node in graph if is_layer(node) or not between.isdisjoint(node.outputs)]
    return Trunk(nodes, after, before)
