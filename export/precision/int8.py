"""Static 8-bit quantisation, by ONNX Runtime's quantiser.

Every range is fixed at export. A range taken from the batch at run time would make a row's answer
depend on its neighbours.
"""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir
from onnxruntime.quantization import CalibrationMethod, QDQQuantizer, QuantType
from onnxruntime.quantization.calibrate import TensorsData
from onnxruntime.quantization.quant_utils import add_infer_metadata

from ..graph.editing import constant_of
from .ranges import Range, is_float
from .weighted_layers import Trunk, find_trunk

# These have kernels that keep a convolution's result in 8 bits until the next one.
_CARRIERS = {"Add", "Mul", "Relu", "Clip", "MaxPool", "Gather", "Concat", "GlobalAveragePool"}
_CLAMPS = {"Relu", "Clip"}
# These have kernels from 8 bits to fp32, which saves rounding their results.
_DENSE = ["Gemm", "MatMul"]
_LEVELS = 255
# A tensor stays in fp32 where outliers make one step this many times its mean magnitude. A dense
# layer leaves 8 bits at no extra cost, so it is held to less.
_COARSEST = 2.0
_COARSEST_DENSE = 0.5


def choose_int8(graph: ir.Graph, ranges: Mapping[str, Range]) -> list[ir.Node]:
    def fits(value: ir.Value | None, coarsest: float = _COARSEST) -> bool:
        span = ranges.get(str(value.name)) if value else None
        if span is None:
            return False
        step = (max(span.high, 0) - min(span.low, 0)) / _LEVELS
        return step <= coarsest * span.typical < np.inf

    trunk = find_trunk(graph)
    chosen: list[ir.Node] = []
    quantised: set[ir.Value] = set()
    for node in trunk.nodes:
        source, result = node.inputs[0], _clamped(node.outputs[0])
        if node.op_type in _DENSE:
            # The columns of a raw table differ too much in scale to share one range.
            hidden = source in trunk.after_layer
            if hidden and _has_fixed_weights(node) and fits(source, _COARSEST_DENSE):
                chosen.append(node)
            continue
        if node.op_type == "Conv":
            suits = _has_fixed_weights(node) and fits(source)
        elif node.op_type in _CLAMPS:
            suits = source in quantised
        else:
            operands = filter(is_float, node.inputs)
            suits = _carries(node, trunk, quantised) and all(map(fits, operands))
        if suits and result in trunk.before_layer and fits(result):
            chosen.append(node)
            quantised.update(node.outputs)
    return chosen


def _clamped(value: ir.Value) -> ir.Value:
    """The quantiser folds a lone ReLU or clip into the range of what precedes it."""
    users = value.consumers()
    lone = len(users) == 1 and not value.is_graph_output()
    return users[0].outputs[0] if lone and users[0].op_type in _CLAMPS else value


def _has_fixed_weights(node: ir.Node) -> bool:
    weights = [value for value in node.inputs[1:] if value]
    matrix = constant_of(weights[0])
    if matrix is None or not all(value.is_initializer() for value in weights):
        return False
    return node.op_type == "Conv" or matrix.ndim == 2


def _carries(node: ir.Node, trunk: Trunk, quantised: set[ir.Value]) -> bool:
    activations = trunk.after_layer.intersection(node.inputs)
    return node.op_type in _CARRIERS and bool(activations) and activations <= quantised


def to_int8(model: ir.Model, ranges: Mapping[str, Range], nodes: list[ir.Node]) -> ir.Model:
    touched = {str(v.name) for node in nodes for v in (*node.inputs, *node.outputs) if v}
    bounds = {
        name: (np.float32(ranges[name].low), np.float32(ranges[name].high))
        for name in sorted(touched & ranges.keys() - model.graph.initializers.keys())
    }
    proto = ir.to_proto(model)
    add_infer_metadata(proto)
    quantiser = QDQQuantizer(
        proto,
        per_channel=True,
        # With all 8 bits of a weight, sums saturate on x86 processors that lack VNNI.
        reduce_range=True,
        weight_qType=QuantType.QInt8,
        activation_qType=QuantType.QUInt8,
        tensors_range=TensorsData(CalibrationMethod.MinMax, bounds),
        nodes_to_quantize=[node.name for node in nodes],
        nodes_to_exclude=[],
        op_types_to_quantize=[node.op_type for node in nodes],
        extra_options={"OpTypesToExcludeOutputQuantization": _DENSE},
    )
    return ir.from_proto(quantiser.quantize_model())
