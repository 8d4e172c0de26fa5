"""Remove the last traces of the regularisers from the plain graph."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from .editing import bypass, constant_of, new_constant

_ARITHMETIC = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}
_SAME_VALUES = {"Expand", "Reshape", "Unsqueeze", "Squeeze", "Transpose", "Identity", "Tile"}
# A positive factor passes through these unchanged.
_HOMOGENEOUS = {
    *("Relu", "LeakyRelu", "Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze"),
    *("MaxPool", "AveragePool", "GlobalAveragePool"),
}
# Scaling these inputs scales the result.
_WEIGHTS = {
    **dict.fromkeys(("Conv", "ConvTranspose", "Gemm", "MatMul"), (1, 2)),
    **dict.fromkeys(("BatchNormalization", "LayerNormalization", "InstanceNormalization"), (1, 2)),
}


def make_plain(model: ir.Model) -> None:
    """Afterwards no held site is left, and no branch has a factor that its weights could carry."""
    graph = model.graph
    for node in list(graph):
        if node.op_type in _ARITHMETIC:
            _simplify(node)
    passes.RemoveUnusedNodesPass()(model)
    for node in list(graph):
        if (scaled := _as_scaling(node)) and node.graph is not None:
            value, factor = scaled
            residual = any(user.op_type == "Add" for user in node.outputs[0].consumers())
            if residual and 0 < factor < 1 and (weights := _weights_behind(value)):
                for owner, index in weights:
                    weight = constant_of(owner.inputs[index])
                    assert weight is not None
                    owner.replace_input_with(
                        index, new_constant(graph, (weight * factor).astype(weight.dtype))
                    )
                bypass(node, value)


def _uniform(value: ir.Value | None) -> float | None:
    """The one value that fills a tensor of any shape, if there is one."""
    if value is None or (value.dtype and not value.dtype.is_floating_point()):
        return None
    if (array := constant_of(value)) is not None:
        first = array.flat[0] if array.size else None
        return (
            float(first)
            if first is not None and array.flat[-1] == first and (array == first).all()
            else None
        )
    node = value.producer()
    if node is None:
        return None
    if node.op_type == "ConstantOfShape":
        return float(node.attributes["value"].value.numpy().flat[0]) if node.attributes else 0.0
    if node.op_type in _SAME_VALUES:
        return _uniform(node.inputs[0])
    if node.op_type in _ARITHMETIC and (right := _uniform(node.inputs[1])) is not None:
        left = _uniform(node.inputs[0])
        return None if left is None else float(_ARITHMETIC[node.op_type](left, right))
    return None


def _with_uniform(node: ir.Node) -> tuple[ir.Value, float] | None:
    """The node as a tensor and a number, where the number does not broadcast the tensor."""
    sides = (1, 0) if node.op_type in ("Add", "Mul") else (1,)
    for side in sides:
        other = node.inputs[1 - side]
        if other is None or other.shape is None or other.shape != node.outputs[0].shape:
            continue
        if (number := _uniform(node.inputs[side])) is not None:
            return other, number
    return None


def _as_scaling(node: ir.Node | None) -> tuple[ir.Value, float] | None:
    found = _with_uniform(node) if node and node.op_type in ("Mul", "Div") else None
    if node is None or found is None or node.op_type == "Mul":
        return found
    return (found[0], 1 / found[1]) if found[1] else None


def _simplify(node: ir.Node) -> None:
    """Drop `x + 0`, `x * 1` and `x * keep / keep`, which a held site leaves."""
    if node.op_type in ("Add", "Sub"):
        for side in (1, 0) if node.op_type == "Add" else (1,):
            term, other = node.inputs[side], node.inputs[1 - side]
            scaled = _as_scaling(term.producer()) if term else None
            is_zero = _uniform(term) == 0 or (scaled is not None and scaled[1] == 0)
            if is_zero and other and other.shape and other.shape == node.outputs[0].shape:
                return bypass(node, other)
    elif scaled := _as_scaling(node):
        value, factor = scaled
        earlier = _as_scaling(value.producer())
        if earlier and abs(earlier[1] * factor - 1) < 2e-7:
            bypass(node, earlier[0])
        elif abs(factor - 1) < 2e-7:
            bypass(node, value)


def _weights_behind(value: ir.Value | None) -> list[tuple[ir.Node, int]]:
    """The constant inputs whose scaling scales `value` and nothing else; none if there are none."""
    node = value.producer() if value else None
    if value is None or node is None or len(value.uses()) > 1 or value.is_graph_output():
        return []
    constants = [i for i, one in enumerate(node.inputs) if one and one.const_value is not None]
    if node.op_type in _HOMOGENEOUS:
        return _weights_behind(node.inputs[0])
    if node.op_type in _WEIGHTS:
        present = [i for i in _WEIGHTS[node.op_type] if i < len(node.inputs) and node.inputs[i]]
        return [(node, i) for i in present] if set(present) <= set(constants) else []
    if node.op_type == "Mul" and constants:
        return [(node, constants[0])]
    if node.op_type == "Add" and len(constants) == 1:
        behind = _weights_behind(node.inputs[1 - constants[0]])
        return [*behind, (node, constants[0])] if behind else []
    return []
