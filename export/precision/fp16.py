"""Half precision, by ONNX Runtime's converter."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir
from onnxruntime.transformers.float16 import convert_float_to_float16

from ..graph.editing import new_node, subgraphs
from .ranges import Range, is_float
from .weighted_layers import find_trunk

# A tensor stays in fp32 unless it could grow eightfold on other inputs without overflowing.
LARGEST = float(np.finfo(np.float16).max) / 8
_HALF = ir.DataType.FLOAT16


def choose_fp16(graph: ir.Graph, ranges: Mapping[str, Range]) -> list[ir.Node]:
    def fits(value: ir.Value | None) -> bool:
        span = ranges.get(str(value.name)) if value else None
        return span is None or span.peak <= LARGEST

    trunk = find_trunk(graph)
    return [node for node in trunk.nodes if all(map(fits, (*node.inputs, *node.outputs)))]


def to_fp16(model: ir.Model, nodes: list[ir.Node]) -> ir.Model:
    chosen = set(nodes)
    # The converter cannot keep a loop or a branch in fp32.
    kept = [node.name for node in model.graph if node not in chosen and not subgraphs(node)]
    proto = convert_float_to_float16(
        ir.to_proto(model), keep_io_types=True, disable_shape_infer=True, node_block_list=kept
    )
    lowered = ir.from_proto(proto)
    _remove_round_trips(lowered.graph)
    return lowered


def _remove_round_trips(graph: ir.Graph) -> None:
    """The converter passes a value through fp16 even between two nodes that it kept in fp32."""
    for node in graph:
        down = node.inputs[0].producer() if node.op_type == "Cast" and node.inputs[0] else None
        if down and down.op_type == "Cast" and down.outputs[0].dtype == _HALF:
            source = down.inputs[0]
            if source and is_float(source) and is_float(node.outputs[0]):
                node.outputs[0].replace_all_uses_with(source, replace_graph_outputs=True)


def rounding_twin(model: ir.Model) -> ir.Model:
    """A copy that rounds every fp16 result, as a GPU does.

    On a CPU, ONNX Runtime computes from one fp16 node to the next in fp32, even through casts, and
    so hides both rounding and overflow. It cannot widen an `Optional`.
    """
    twin = model.clone()
    for node in list(twin.graph):
        for value in node.outputs:
            if value.type == ir.TensorType(_HALF) and (uses := value.uses()):
                wrap = new_node("Optional", [value])
                unwrap = new_node("OptionalGetElement", wrap.outputs)
                wrap.outputs[0].name = f"{value.name}.wrapped"
                unwrap.outputs[0].name = f"{value.name}.rounded"
                twin.graph.insert_after(node, [wrap, unwrap])
                for user, index in uses:
                    user.replace_input_with(index, unwrap.outputs[0])
    return twin
