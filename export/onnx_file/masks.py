"""Rewrite a spelled dropout as a `Dropout` node that acts on ones, and so gives the mask.

A mask may have another shape than what it multiplies, or serve several products, so the node cannot
stand on the data itself.
"""

import math

import numpy as np
import onnx_ir as ir

from ..graph.editing import constant_of, new_constant, new_node, operands
from .dropout_nodes import replace_node
from .spelled_dropout import REARRANGING, Product, Spelling, fill_of

# In a node's metadata: the `Dropout` of a mask, and each `Mul` whose second input is that mask.
MASK, PRODUCT = "dropserve.mask", "dropserve.product"


def rewrite(spelling: Spelling, opset: int) -> None:
    """The graph draws as it did. Without the `Dropout`, each product is at its mean."""
    draw, graph = spelling.draw, spelling.draw.graph
    assert graph is not None
    ones = ones_like(draw)
    if opset < 12:
        dropout = new_node("Dropout", [ones], ratio=spelling.rate)
    else:
        dropout = new_node("Dropout", [ones, new_constant(graph, np.float32(spelling.rate))])
    dropout.name, dropout.metadata_props[MASK] = draw.name, ""
    graph.insert_before(draw, dropout)

    masks = {draw.outputs[0]: dropout.outputs[0]}
    for step, given in spelling.steps.items():
        masks[step.outputs[0]] = masks[given]
        if step.op_type in REARRANGING:
            moved = ir.node(step.op_type, [masks[given], *step.inputs[1:]], step.attributes)
            graph.insert_before(step, moved)
            masks[step.outputs[0]] = moved.outputs[0]
    # From the last, since one product may be the data of the next.
    for product in reversed(spelling.products):
        _multiply(product, masks[product.mask], product.factor * (1 - spelling.rate))


def ones_like(draw: ir.Node) -> ir.Value:
    """Ones in the shape of the draw, computed just before it."""
    graph = draw.graph
    assert graph is not None
    if draw.op_type == "RandomUniform":
        shape = new_constant(graph, np.array(draw.attributes["shape"].as_ints(), np.int64))
    else:
        graph.insert_before(draw, size := new_node("Shape", draw.inputs[:1]))
        shape = size.outputs[0]
    ones = new_node("ConstantOfShape", [shape], value=ir.tensor(np.ones(1, np.float32)))
    graph.insert_before(draw, ones)
    return ones.outputs[0]


def _multiply(product: Product, mask: ir.Value, mean: float) -> None:
    """Inverted dropout divides by `mean` just before or after the product. Then both go."""
    node, data, graph = product.node, product.data, product.node.graph
    assert graph is not None
    users = node.outputs[0].consumers()
    last, nodes = node, []
    if (before := _scaling(data.producer())) and _cancel(before[1], mean):
        data, mean = before[0], 1
    elif len(users) == 1 and not node.outputs[0].is_graph_output():  # noqa: SIM102
        if (after := _scaling(users[0])) and _cancel(after[1], mean):
            last, mean = users[0], 1
    kind = product.data.dtype or node.outputs[0].dtype or ir.DataType.FLOAT
    if kind != ir.DataType.FLOAT:
        nodes.append(new_node("Cast", [mask], to=kind))
        mask = nodes[-1].outputs[0]
    if not _cancel(mean, 1):
        nodes.append(new_node("Mul", [data, new_constant(graph, np.array(mean, kind.numpy()))]))
        data = nodes[-1].outputs[0]
    nodes.append(masked := new_node("Mul", [data, mask]))
    masked.metadata_props[PRODUCT] = ""
    masked.outputs[0].type = ir.TensorType(kind)
    graph.insert_before(node, nodes)
    replace_node(last, masked.outputs[0])


def _scaling(node: ir.Node | None) -> tuple[ir.Value, float] | None:
    if node is None or node.domain or node.op_type not in ("Mul", "Div"):
        return None
    for side in (1, 0) if node.op_type == "Mul" else (1,):
        if (number := fill_of(node.inputs[side])) and (other := node.inputs[1 - side]):
            return other, float(number) if node.op_type == "Mul" else 1 / float(number)
    return None


def _cancel(first: float, second: float) -> bool:
    """To the six decimals to which a rate is read."""
    return math.isclose(first * second, 1, rel_tol=1e-5)


def drop_products(model: ir.Model) -> None:
    """For a graph whose masks are all ones."""
    for node in list(model.graph):
        if PRODUCT in node.metadata_props and (data := node.inputs[0]):
            replace_node(node, data)


def free_masks(model: ir.Model, rows: int | None) -> None:
    """A file with a fixed batch draws for that many rows. Here all rows share the draw of one."""
    graph, varying = model.graph, set(model.graph.inputs)
    for node in graph:
        if not varying.isdisjoint(operands(node)):
            varying.update(node.outputs)
    for node in graph:
        ones = node.inputs[0].producer() if MASK in node.metadata_props and node.inputs[0] else None
        if ones is None or (shape := _fixed_shape(ones)) is None or shape[:1] != [rows]:
            continue
        # A mask on weights has no rows, whatever its first size.
        if all(product.inputs[0] in varying for product in _products(node)):
            ones.replace_input_with(0, new_constant(graph, np.array([1, *shape[1:]], np.int64)))


def _fixed_shape(ones: ir.Node) -> list[int] | None:
    given = ones.inputs[0]
    if given and (size := given.producer()) and size.op_type == "Shape":
        like = constant_of(size.inputs[0])
        return None if like is None else list(like.shape)
    shape = constant_of(given)
    return None if shape is None else shape.tolist()


def _products(node: ir.Node) -> list[ir.Node]:
    if PRODUCT in node.metadata_props:
        return [node]
    return [product for user in node.outputs[0].consumers() for product in _products(user)]
