"""Small tools for ONNX graphs in memory."""

import tempfile
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import onnx.version_converter
import onnx_ir as ir
from onnx_ir.passes import common as passes

from ...runtime.bundle.onnx_file import read_graph, weights_name
from ...runtime.bundle.wire_format import LARGE_BYTES, with_weights
from ...runtime.engine.session import Session

OPSET = 20
# What the sampler's own nodes, per-channel scales and `Optional` need of a foreign graph.
LOWEST_OPSET = 15
# The node that stands for a site until the sampler is built. Its one input is the draw's shape.
MARKER = ("dropserve", "Draw")
# Protobuf holds 2 GiB, so weights beyond this go into a file of their own.
INLINE_BYTES = 1_900_000_000
# The types of weight that a file holds just as NumPy does.
_UNPACKED = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.DOUBLE, ir.DataType.INT8)


def is_marker(node: ir.Node) -> bool:
    return (node.domain, node.op_type) == MARKER


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [a.value for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]


def operands(node: ir.Node) -> Iterator[ir.Value]:
    """A node's inputs, and the values of its own graph that its subgraphs use."""
    yield from (value for value in node.inputs if value is not None)
    for graph in subgraphs(node):
        for inner in graph.all_nodes():
            yield from (v for v in inner.inputs if v is not None and v.graph is node.graph)


def constant_of(value: ir.Value | None) -> np.ndarray | None:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def new_constant(graph: ir.Graph, array: Any) -> ir.Value:
    names = (f"const{index}" for index in count(len(graph.initializers)))
    name = next(name for name in names if name not in graph.initializers)
    tensor = ir.tensor(np.asarray(array), name=name)
    value = ir.Value(
        name=name,
        type=ir.TensorType(tensor.dtype),
        shape=ir.Shape(np.shape(array)),
        const_value=tensor,
    )
    graph.register_initializer(value)
    return value


def new_node(op_type: str, inputs: Sequence[ir.Value | None], **attributes: Any) -> ir.Node:
    return ir.node(op_type, inputs, attributes)


def bypass(node: ir.Node, value: ir.Value) -> None:
    """Make every user of the node's first output use `value`."""
    old = node.outputs[0]
    old.replace_all_uses_with(value, replace_graph_outputs=True)
    assert node.graph is not None
    node.graph.remove(node, safe=True)


def tidy(model: ir.Model, output_names: Sequence[str]) -> None:
    """Drop what is unused or private, and give the outputs their names."""
    graph = model.graph
    passes.RemoveUnusedNodesPass()(model)
    model.opset_imports.pop(MARKER[0], None)
    # The exporter's notes quote the user's source, with the paths of their machine.
    passes.ClearMetadataAndDocStringPass()(model)
    inputs = {value.name for value in graph.inputs}
    for index, (value, name) in enumerate(zip(graph.outputs, output_names, strict=True)):
        if value.producer() is None or value in graph.outputs[:index]:
            graph.append(copy := new_node("Identity", [value]))
            copy.outputs[0].type, copy.outputs[0].shape = value.type, value.shape
            graph.outputs[index] = value = copy.outputs[0]
        value.name = f"{name}.output" if name in inputs else name
    for value in [
        *graph.inputs,
        *graph.initializers.values(),
        *(o for n in graph for o in n.outputs),
    ]:
        value.metadata_props.clear()
    passes.NameFixPass()(model)


def serialise(model: ir.Model, name: str) -> dict[str, bytes]:
    """The files of a graph that is to be called `name`."""
    tensors = {v: v.const_value for v in model.graph.initializers.values() if v.const_value}
    if sum(tensor.nbytes for tensor in tensors.values()) > INLINE_BYTES:
        with tempfile.TemporaryDirectory() as folder:
            ir.save(model, Path(folder, name), external_data=weights_name(name))
            return {path.name: path.read_bytes() for path in Path(folder).iterdir()}
    large = {v: t for v, t in tensors.items() if t.nbytes >= LARGE_BYTES and t.dtype in _UNPACKED}
    try:
        for value in large:
            value.const_value = ir.tensor(np.zeros(0, np.float32))
        proto = ir.to_proto(model)
    finally:
        for value, tensor in large.items():
            value.const_value = tensor
    names = {value.name for value in large}
    small = [tensor for tensor in proto.graph.initializer if tensor.name not in names]
    proto.graph.ClearField("initializer")
    proto.graph.initializer.extend(small)
    weights = [
        (
            onnx.TensorProto(name=value.name, data_type=tensor.dtype, dims=tensor.shape.numpy()),
            np.ascontiguousarray(tensor.numpy()).data.cast("B"),
        )
        for value, tensor in large.items()
    ]
    return {name: with_weights(proto, weights)}


def open_session(model: ir.Model, *, optimize: bool = True) -> Session:
    return Session(read_graph(serialise(model, "graph"), "graph"), optimize=optimize)


def upgraded(model: ir.Model) -> ir.Model:
    if model.opset_imports.get("", 0) >= LOWEST_OPSET:
        return model
    return ir.from_proto(onnx.version_converter.convert_version(ir.to_proto(model), LOWEST_OPSET))
