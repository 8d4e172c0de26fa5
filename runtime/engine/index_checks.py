"""Make a GPU report an index outside its table. Only the CPU provider raises for one by itself."""

from collections.abc import Collection
from typing import Any

import numpy as np
import onnx
import onnx.parser

from ...errors import InputError
from ..bundle.onnx_file import Graph

# The added output: above zero if any index lay outside.
OUTSIDE = "dropserve.outside"
_ALONG_ONE_AXIS = {"Gather", "GatherElements", "ScatterElements"}
_ALONG_SEVERAL = {"GatherND", "ScatterND"}


def with_index_checks(graph: Graph, inputs: Collection[str]) -> Graph:
    """The graph with that last output, if any index follows from the values of those inputs."""
    from_caller, checks = set(inputs), list[list[onnx.NodeProto]]()
    for node in graph.model.graph.node:
        if node.op_type in _ALONG_ONE_AXIS | _ALONG_SEVERAL and node.input[1] in from_caller:
            checks.append(_check(node, f"{OUTSIDE}.{len(checks)}."))
        if node.op_type not in ("Shape", "Size") and from_caller.intersection(node.input):
            from_caller.update(filter(None, node.output))
    if not checks:
        return graph
    model = onnx.ModelProto()
    model.CopyFrom(graph.model)
    model.graph.node.extend(node for check in checks for node in check)
    flags = [check[-1].output[0] for check in checks]
    model.graph.node.append(onnx.helper.make_node("Concat", flags, [OUTSIDE], axis=0))
    model.graph.output.append(onnx.helper.make_tensor_value_info(OUTSIDE, 1, None))
    return Graph(model, graph.weights)


def require_inside(flags: Any) -> None:
    if np.asarray(flags).any():
        raise InputError("The network cannot run on this input: an index is out of bounds.")


def _check(node: onnx.NodeProto, prefix: str) -> list[onnx.NodeProto]:
    """In floats, for which every provider has these operators. They are exact up to 2**24."""
    given = {attribute.name: attribute.i for attribute in node.attribute}
    if node.op_type in _ALONG_ONE_AXIS:
        sizes = f"axis = Constant <value_int = {given.get('axis', 0)}> () size = Gather(all, axis)"
    else:
        sizes = f"""first = Constant <value_ints = [{given.get("batch_dims", 0)}]> ()
            count = Shape <start = -1> (index) end = Add(first, count)
            size = Slice(all, first, end)"""
    nodes = onnx.parser.parse_graph(f"""check () => () {{
        all = Shape(table) {sizes}
        most = Cast <to = 1> (size) least = Neg(most) at = Cast <to = 1> (index)
        above = GreaterOrEqual(at, most) below = Less(at, least)
        high = Cast <to = 1> (above) low = Cast <to = 1> (below) either = Add(high, low)
        any = Constant <value_ints = [-1]> () flat = Reshape(either, any) flag = ReduceSum(flat)
    }}""").node
    names = {"table": node.input[0], "index": node.input[1]}
    for one in nodes:
        one.input[:] = [names.get(name, prefix + name) for name in one.input]
        one.output[:] = [prefix + name for name in one.output]
    return list(nodes)
