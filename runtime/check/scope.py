"""What can be known at one place in an ONNX model without running it: its constant scalars."""

import math
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx
from onnx import AttributeProto, NodeProto, TensorProto, numpy_helper

Scalar = bool | int | float

_KEEP_THEIR_VALUE = frozenset({"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"})


def domain_of(item: NodeProto | onnx.FunctionProto | onnx.OperatorSetIdProto) -> str:
    # Formatted, because protobuf gives bytes for a damaged name.
    return "" if item.domain == "ai.onnx" else f"{item.domain}"


def _number(attribute: AttributeProto) -> Scalar:
    return attribute.f or attribute.i


@dataclass(frozen=True)
class Scope:
    # The version of ONNX's own operators.
    opset: int
    # Where external tensors lie, if they may be read.
    folder: Path | None = None
    # None marks a value that is not a constant scalar, and hides an outer one of the same name.
    values: ChainMap[str, Scalar | None] = field(default_factory=ChainMap)
    # The attributes of the function call that we are in.
    bound: Mapping[str, AttributeProto] = field(default_factory=dict)
    # The optional arguments that the call left out.
    omitted: frozenset[str] = frozenset()

    def inside_graph(self, graph: onnx.GraphProto) -> Scope:
        values = {tensor.name: self._scalar(tensor) for tensor in graph.initializer}
        values |= {sparse.values.name: None for sparse in graph.sparse_initializer}
        # An initializer that is also an input is only a default, which a caller can override.
        values |= {value.name: None for value in graph.input}
        values |= {name: None for node in graph.node for name in node.output}
        return replace(self, values=self.values.new_child(values))

    def inside_call(self, call: NodeProto, function: onnx.FunctionProto) -> Scope:
        values: dict[str, Scalar | None] = {}
        for index, name in enumerate(function.input):
            if self.has_input(call, index):
                values[name] = self.input(call, index)
        values |= {name: None for node in function.node for name in node.output}
        omitted = frozenset(function.input).difference(values)
        defaults = {attribute.name: attribute for attribute in function.attribute_proto}
        versions = (entry.version for entry in function.opset_import if not domain_of(entry))
        return Scope(
            min(versions, default=self.opset),
            self.folder,
            ChainMap(values),
            defaults | self.attributes(call),
            omitted,
        )

    def has_input(self, node: NodeProto, index: int) -> bool:
        name = node.input[index] if index < len(node.input) else ""
        return bool(name) and (name in self.values or name not in self.omitted)

    def input(self, node: NodeProto, index: int, default: Scalar | None = None) -> Scalar | None:
        """The input's constant value, `default` if it is left out, or None if it can vary."""
        return self.values.get(node.input[index]) if self.has_input(node, index) else default

    def attributes(self, node: NodeProto) -> dict[str, AttributeProto]:
        found = {}
        for attribute in node.attribute:
            if not attribute.ref_attr_name:
                found[attribute.name] = attribute
            elif attribute.ref_attr_name in self.bound:
                found[attribute.name] = self.bound[attribute.ref_attr_name]
        return found

    def attribute(self, node: NodeProto, name: str, default: Scalar = 0) -> Scalar:
        attribute = self.attributes(node).get(name)
        return default if attribute is None else _number(attribute)

    def learn(self, node: NodeProto) -> None:
        """Record the node's output, if it is a constant scalar."""
        if node.output and not domain_of(node) and (value := self._fold(node)) is not None:
            self.values[node.output[0]] = value

    def _fold(self, node: NodeProto) -> Scalar | None:
        if node.op_type == "Constant":
            return self._constant(node)
        value = self.input(node, 0)
        if value is None or node.op_type in _KEEP_THEIR_VALUE:
            return value
        if node.op_type == "Not":
            return not value
        if node.op_type in ("Cast", "CastLike"):
            if self.attribute(node, "to") == TensorProto.BOOL:
                return bool(value)
            # Only these two survive a cast to any type.
            return value if value in (0, 1) else None
        return None

    def _constant(self, node: NodeProto) -> Scalar | None:
        for attribute in self.attributes(node).values():
            if attribute.type == AttributeProto.TENSOR:
                return self._scalar(attribute.t)
            if attribute.type in (AttributeProto.INT, AttributeProto.FLOAT):
                return _number(attribute)
        return None

    def _scalar(self, tensor: TensorProto) -> Scalar | None:
        unreachable = tensor.data_location == TensorProto.EXTERNAL and self.folder is None
        if math.prod(tensor.dims) != 1 or unreachable:
            return None
        try:
            value = numpy_helper.to_array(tensor, str(self.folder)).item()
        except KeyError, OSError, TypeError, ValueError, onnx.checker.ValidationError:
            return None
        return value if isinstance(value, Scalar) else None
