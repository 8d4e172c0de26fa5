"""Cut the sampler graph where its noise begins, so that chunks of samples share what precedes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import onnx

from ..bundle.manifest import TensorSpec
from ..bundle.onnx_file import Graph
from ..engine.device import CPU, Device
from ..engine.session import Session


@dataclass(frozen=True)
class Stages:
    prefix: Session | None
    rest: Session
    # The whole graph, without its large weights.
    model: onnx.ModelProto


def open_stages(
    graph: Graph, specs: Sequence[TensorSpec], device: Device = CPU, threads: int | None = None
) -> Stages:
    model, data_inputs = graph.model, {spec.name for spec in specs}
    session = partial(Session, device=device, threads=threads, callers_inputs=data_inputs)
    inputs = list(model.graph.input)
    noisy = {value.name for value in inputs} - data_inputs
    early = set(data_inputs)
    for node in model.graph.node:
        used = set(_operands(node))
        # Only tensors can pass between sessions.
        if used & noisy or (used & early and "Sequence" in node.op_type):
            noisy.update(filter(None, node.output))
        elif used & early:
            early.update(filter(None, node.output))
    late = [node for node in model.graph.node if noisy.intersection(node.output)]
    crossing = {name for node in late for name in _operands(node)} & early - data_inputs
    # Sizes cross the cut as values, and a captured graph can take no shape from a value.
    if not crossing or device.captures:
        return Stages(None, session(graph, many_shapes=True), model)

    described = {value.name: value for value in model.graph.value_info}
    outputs = [described.get(name, onnx.ValueInfoProto(name=name)) for name in sorted(crossing)]
    prefix = session(_part(graph, inputs, outputs))
    rest = _part(graph, inputs + prefix.output_types(), model.graph.output)
    return Stages(prefix, session(rest, many_shapes=True), model)


def _operands(node: onnx.NodeProto) -> Iterator[str]:
    yield from filter(None, node.input)
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _operands(inner)


def _part(
    graph: Graph, inputs: list[onnx.ValueInfoProto], outputs: Iterable[onnx.ValueInfoProto]
) -> Graph:
    """The nodes and weights that lie between those inputs and outputs."""
    model = graph.model
    given, needed = {value.name for value in inputs}, {value.name for value in outputs}
    nodes = []
    for node in reversed(model.graph.node):
        if any(name in needed and name not in given for name in node.output):
            nodes.append(node)
            needed.update(_operands(node))
    part = onnx.ModelProto(ir_version=model.ir_version, opset_import=model.opset_import)
    part.graph.name = model.graph.name
    part.graph.node.extend(reversed(nodes))
    part.graph.input.extend(value for value in inputs if value.name in needed)
    part.graph.output.extend(outputs)
    inner = needed - given - {value.name for value in outputs}
    part.graph.value_info.extend(v for v in model.graph.value_info if v.name in inner)
    part.graph.initializer.extend(t for t in model.graph.initializer if t.name in needed)
    return Graph(part, graph.weights)
