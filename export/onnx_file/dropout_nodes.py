"""Find a graph's `Dropout` nodes, and put something else in their place."""

import onnx_ir as ir

from ...errors import ExportError
from ..graph.editing import bypass, constant_of, new_node


def dropouts(model: ir.Model) -> list[ir.Node]:
    return [n for n in model.graph.all_nodes() if (n.domain, n.op_type) == ("", "Dropout")]


def rate_of(node: ir.Node) -> float | None:
    if len(node.inputs) < 2 or node.inputs[1] is None:
        return round(node.attributes.get_float("ratio", 0.5), 7)
    ratio = constant_of(node.inputs[1])
    return None if ratio is None else round(float(ratio.item()), 7)


def remove(node: ir.Node, replacement: ir.Value | None = None) -> None:
    if any(mask.uses() or mask.is_graph_output() for mask in node.outputs[1:]):
        raise ExportError(
            f"The mask of Dropout {node.name} is used, so the node cannot be removed."
        )
    result = replacement or node.inputs[0]
    assert result is not None
    replace_node(node, result)


def replace_node(node: ir.Node, result: ir.Value) -> None:
    assert node.graph is not None
    if node.outputs[0].is_graph_output():
        # An output keeps its name, and a subgraph's must be its own value.
        node.graph.insert_before(node, copy := new_node("Identity", [result]))
        result, old = copy.outputs[0], node.outputs[0]
        result.name, result.type, result.shape = old.name, old.type, old.shape
    bypass(node, result)


def multiply(node: ir.Node, noise: ir.Value) -> None:
    assert node.graph is not None
    cast = new_node("CastLike", [noise, node.inputs[0]])
    product = new_node("Mul", [node.inputs[0], cast.outputs[0]])
    node.graph.insert_before(node, [cast, product])
    product.outputs[0].type, product.outputs[0].shape = node.outputs[0].type, node.outputs[0].shape
    remove(node, product.outputs[0])
