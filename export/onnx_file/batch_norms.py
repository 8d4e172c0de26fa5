"""Freeze batch normalisation that an export left in training mode."""

import onnx_ir as ir

from ...errors import ExportError
from ..graph.editing import constant_of

_ADVICE = "Export the model again in eval mode, or give dropserve the torch model."


def freeze_batch_norms(model: ir.Model) -> list[str]:
    """Afterwards each one normalises by its stored statistics. Returns those that changed."""
    opset = model.opset_imports.get("", 0)
    nodes = [node for node in model.graph.all_nodes() if _in_training(node, opset)]
    for node in nodes:
        _require_statistics(node)
        for value in node.outputs[1:]:
            if value.uses() or (value.is_graph_output() and node.graph is not model.graph):
                raise ExportError(
                    f"BatchNormalization {node.name} is in training mode, and the graph uses the "
                    f"statistics that it computes. {_ADVICE}"
                )
            while value in model.graph.outputs:
                model.graph.outputs.remove(value)
        node.resize_outputs(1)
        node.attributes.pop("training_mode", None)
        if opset < 7:
            node.attributes.add(ir.AttrInt64("is_test", 1))
    return [str(node.name) for node in nodes]


def _in_training(node: ir.Node, opset: int) -> bool:
    if (node.domain, node.op_type) != ("", "BatchNormalization"):
        return False
    # From opset 7 to 13, only asking for the statistics as outputs marks training mode.
    return bool(
        node.attributes.get_int("training_mode")
        or any(value.name for value in node.outputs[1:])
        or (opset < 7 and not node.attributes.get_int("is_test"))
    )


def _require_statistics(node: ir.Node) -> None:
    mean, variance = (constant_of(_source(value)) for value in node.inputs[3:5])
    # A layer that tracks no statistics is written with these in their place.
    if mean is None or variance is None or (not mean.any() and (variance == 1).all()):
        raise ExportError(
            f"BatchNormalization {node.name} is in training mode, and stores no statistics from "
            f"training at which to freeze it. {_ADVICE}"
        )


def _source(value: ir.Value | None) -> ir.Value | None:
    while value and (node := value.producer()) and node.op_type in ("Identity", "Cast"):
        value = node.inputs[0]
    return value
