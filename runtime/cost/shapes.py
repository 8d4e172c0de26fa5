"""The shape of every tensor in a graph, for given shapes of its inputs, without running it.

ONNX infers each node's outputs, and its reference operators do the graph's arithmetic on sizes.
Where a shape follows the data, or ONNX does not know the operator, the node's inputs stand in.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

type Shape = tuple[int, ...]

# Sizes, axes and paddings are never longer.
_FOLLOWED_VALUES = 64
_MOST_DETECTIONS = 1000


@dataclass(frozen=True, slots=True)
class TensorFacts:
    kind: int
    shape: Shape
    # Known for small constants, and for what is computed from them and from sizes.
    data: np.ndarray | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


_UNKNOWN = TensorFacts(onnx.TensorProto.FLOAT, ())


@dataclass(frozen=True, slots=True)
class Step:
    node: onnx.NodeProto
    inputs: list[TensorFacts]
    outputs: list[TensorFacts]
    # For a branch or a loop: the steps of its body, and how often they run.
    body: Sequence[Step] = ()
    turns: int = 1
    # Whether the node would refuse these shapes.
    refused: bool = False
    # Whether a size here or in its body follows the data, so that its figure is a guess.
    guessed: bool = False


def operands(node: onnx.NodeProto) -> Iterator[str]:
    """The names that a node reads, those that its bodies read included."""
    yield from filter(None, node.input)
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from operands(inner)


def walk(model: onnx.ModelProto, inputs: Mapping[str, Shape]) -> list[Step]:
    """One step for each node of the main graph."""
    kinds = {value.name: value.type.tensor_type.elem_type for value in model.graph.input}
    given = {
        name: TensorFacts(kinds[name], shape) for name, shape in inputs.items() if name in kinds
    }
    longest = max((size for shape in inputs.values() for size in shape), default=1)
    return _Walk(model, longest).graph(model.graph, given)[0]


class _Walk:
    def __init__(self, model: onnx.ModelProto, longest: int) -> None:
        self._imports = list(model.opset_import)
        self._opsets = {"" if o.domain == "ai.onnx" else o.domain: o.version for o in self._imports}
        self._longest = longest

    def graph(
        self, graph: onnx.GraphProto, given: Mapping[str, TensorFacts]
    ) -> tuple[list[Step], list[TensorFacts]]:
        values = {**given, **{tensor.name: _constant(tensor) for tensor in graph.initializer}}
        declared = {value.name: value.type for value in (*graph.value_info, *graph.output)}
        steps = []
        for node in graph.node:
            inputs = [values.get(name, _UNKNOWN) for name in node.input]
            bodies = {a.name: a.g for a in node.attribute if a.HasField("g")}
            if node.op_type == "If" and bodies:
                step = self._branch(node, inputs, bodies, values)
            elif node.op_type in ("Loop", "Scan") and bodies:
                step = self._loop(node, inputs, bodies["body"], values)
            elif node.op_type in ("SplitToSequence", "SequenceAt"):
                step = Step(node, inputs, [_member(node, inputs)])
            else:
                step = self._node(node, inputs, declared)
            if any(inner.guessed for inner in step.body):
                step = replace(step, guessed=True)
            values.update((n, v) for n, v in zip(node.output, step.outputs, strict=False) if n)
            steps.append(step)
        return steps, [values.get(output.name, _UNKNOWN) for output in graph.output]

    def _node(
        self,
        node: onnx.NodeProto,
        inputs: list[TensorFacts],
        declared: Mapping[str, onnx.TypeProto],
    ) -> Step:
        named = {name: value for name, value in zip(node.input, inputs, strict=True) if name}
        data = {name: value.data for name, value in named.items() if value.data is not None}
        found, refused = {}, False
        if onnx.defs.has(node.op_type, self._opsets.get(node.domain, 0), node.domain):
            try:
                found = onnx.shape_inference.infer_node_outputs(
                    onnx.defs.get_schema(node.op_type, self._opsets[node.domain], node.domain),
                    node,
                    {n: helper.make_tensor_type_proto(v.kind, v.shape) for n, v in named.items()},
                    {name: numpy_helper.from_array(array) for name, array in data.items()},
                    opset_imports=self._imports,
                )
            except Exception:  # Its checks raise several kinds, from C++.
                refused = True
        outputs = [
            _completed(found.get(name, declared.get(name)), node, inputs) for name in node.output
        ]
        guessed = not all(map(_is_settled, found.values()))
        known = len(data) == len(named) and all(o.size <= _FOLLOWED_VALUES for o in outputs)
        if found and (known or node.op_type in ("Shape", "Size")):
            with suppress(Exception), np.errstate(all="ignore"):
                blanks = {n: np.broadcast_to(0, v.shape) for n, v in named.items() if n not in data}
                arrays = ReferenceEvaluator(node, opsets=self._opsets).run(None, data | blanks)
                outputs = [
                    TensorFacts(
                        o.kind, np.shape(a), np.asarray(a, helper.tensor_dtype_to_np_dtype(o.kind))
                    )
                    for o, a in zip(outputs, arrays, strict=True)
                ]
                guessed = False
        return Step(node, inputs, outputs, refused=refused, guessed=guessed)

    def _branch(
        self,
        node: onnx.NodeProto,
        inputs: list[TensorFacts],
        bodies: Mapping[str, onnx.GraphProto],
        values: Mapping[str, TensorFacts],
    ) -> Step:
        if (condition := inputs[0].data) is not None:
            steps, outputs = self.graph(
                bodies["then_branch" if condition.all() else "else_branch"], values
            )
            return Step(node, inputs, outputs, steps)
        both = [self.graph(body, values) for body in bodies.values()]
        steps, outputs = max(
            both, key=lambda found: sum(value.size for step in found[0] for value in step.outputs)
        )
        guessed = any(step.guessed for body, _ in both for step in body)
        return Step(node, inputs, [replace(v, data=None) for v in outputs], steps, guessed=guessed)

    def _loop(
        self,
        node: onnx.NodeProto,
        inputs: list[TensorFacts],
        body: onnx.GraphProto,
        values: Mapping[str, TensorFacts],
    ) -> Step:
        """Its first turn stands for all. With no count, it turns once for each input position."""
        given = [replace(value, data=None) for value in inputs]
        if node.op_type == "Loop":
            count, carried = inputs[0].data, len(inputs) - 2
            turns = self._longest if count is None else min(int(count.max()), self._longest)
            given[:2] = (
                TensorFacts(onnx.TensorProto.INT64, ()),
                TensorFacts(onnx.TensorProto.BOOL, ()),
            )
        else:
            carried = len(inputs) - helper.get_node_attr_value(node, "num_scan_inputs")
            turns = next(iter(inputs[-1].shape), 1)
            given[carried:] = [replace(value, shape=value.shape[1:]) for value in given[carried:]]
        names = [value.name for value in body.input]
        steps, results = self.graph(body, {**values, **dict(zip(names, given, strict=False))})
        outputs = [
            TensorFacts(value.kind, value.shape if index < carried else (turns, *value.shape))
            for index, value in enumerate(results[node.op_type == "Loop" :])
        ]
        guessed = node.op_type == "Loop" and inputs[0].data is None
        return Step(node, inputs, outputs, steps, turns, guessed=guessed)


def _is_settled(found: onnx.TypeProto) -> bool:
    tensor = found.tensor_type
    return tensor.HasField("shape") and all(dim.HasField("dim_value") for dim in tensor.shape.dim)


def _constant(tensor: onnx.TensorProto) -> TensorFacts:
    shape = tuple(tensor.dims)
    small = math.prod(shape) <= _FOLLOWED_VALUES and not tensor.external_data
    return TensorFacts(tensor.data_type, shape, numpy_helper.to_array(tensor) if small else None)


def _completed(
    found: onnx.TypeProto | None, node: onnx.NodeProto, inputs: list[TensorFacts]
) -> TensorFacts:
    """What inference found, with its gaps filled from the node's first input."""
    like = next((value for value in inputs if value.shape), _UNKNOWN)
    tensor = (found or onnx.TypeProto()).tensor_type
    kind = tensor.elem_type or like.kind
    if not tensor.HasField("shape"):
        return TensorFacts(kind, like.shape)
    sizes = [dim.dim_value if dim.HasField("dim_value") else None for dim in tensor.shape.dim]
    if None not in sizes:
        gaps = []
    elif node.op_type == "NonMaxSuppression":
        gaps = [min(like.size, _MOST_DETECTIONS)] * len(sizes)
    elif node.op_type == "NonZero":
        gaps = [like.size] * len(sizes)
    elif len(sizes) == len(like.shape):
        gaps = list(like.shape)
    else:
        gaps = [1] * len(sizes)
        gaps[sizes.index(None)] = max(1, like.size // math.prod(filter(None, sizes)))
    return TensorFacts(
        kind, tuple(gaps[i] if n is None else max(n, 0) for i, n in enumerate(sizes))
    )


def _member(node: onnx.NodeProto, inputs: list[TensorFacts]) -> TensorFacts:
    """A sequence is known by its largest tensor."""
    whole = inputs[0]
    if node.op_type == "SequenceAt" or not whole.shape:
        return TensorFacts(whole.kind, whole.shape)
    given, shape = {a.name: a.i for a in node.attribute}, list(whole.shape)
    axis = given.get("axis", 0) % len(shape)
    if len(inputs) == 1:
        shape[axis : axis + 1] = [1] * given.get("keepdims", 1)
    elif inputs[1].data is not None:
        shape[axis] = min(shape[axis], int(inputs[1].data.max()))
    return TensorFacts(whole.kind, tuple(shape))
