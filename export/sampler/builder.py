"""Rebuild a graph with markers as the sampler, whose rows multiply at each split.

Every value has a level: that of the last split that it depends on. A node takes all its operands
at its own level. An activation is gathered up to it; anything else, such as a size or a position
index, is computed again there.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import onnx_ir as ir

from ...runtime.bundle.manifest import BATCH, TensorSpec
from ...runtime.uncertainty.plan import split_count
from ..graph.editing import operands, subgraphs
from .layout import RowLayout
from .site_inputs import Placed, SiteInputs


def build_sampler(
    graph: ir.Graph,
    layout: RowLayout,
    placed: Mapping[ir.Node, Placed],
    inputs: Sequence[TensorSpec],
) -> None:
    """In place. Each output gains a first axis, with one entry for each final path."""
    _Builder(graph, layout, placed, inputs).build()


class _Builder:
    def __init__(
        self,
        graph: ir.Graph,
        layout: RowLayout,
        placed: Mapping[ir.Node, Placed],
        inputs: Sequence[TensorSpec],
    ) -> None:
        self._graph, self._layout, self._placed = graph, layout, placed
        self._nodes = [node for node in graph if not layout.varying.isdisjoint(node.outputs)]
        self._last = split_count([one.site for one in placed.values()])
        self._numbers = {node: k for k, node in enumerate(placed)}
        self._levels: dict[ir.Value, int] = defaultdict(int)
        for node in self._nodes:
            level = max((self._levels[value] for value in operands(node)), default=0)
            if node in placed:
                level = min(self._numbers[node] + 1, self._last)
            self._levels |= dict.fromkeys(node.outputs, level)
        self._built: dict[tuple[ir.Value, int], ir.Value] = {(v, 0): v for v in graph.inputs}
        index, axis = next((i, s.batch_axis) for i, s in enumerate(inputs) if BATCH in s.shape)
        self._parts = SiteInputs(graph, graph.inputs[index], axis or 0)

    def build(self) -> None:
        wanted: dict[ir.Value, set[int]] = defaultdict(set)
        for value in self._graph.outputs:
            wanted[value].add(self._made_at(value, self._last))
        schedule = []
        for node in reversed(self._nodes):
            for level in sorted(set().union(*(wanted[v] for v in node.outputs)), reverse=True):
                schedule.append((node, level))
                for value, at in self._needs(node, level):
                    wanted[value].add(self._made_at(value, at))
        for node, level in reversed(schedule):
            for old, new in zip(node.outputs, self._emit(node, level), strict=True):
                self._built[old, level] = new
        self._graph.outputs[:] = [self._by_path(value) for value in self._graph.outputs]
        for node in self._nodes:
            node.resize_inputs(0)
        self._graph.remove(self._nodes)

    def _made_at(self, value: ir.Value, level: int) -> int:
        """The level at which a value is computed, when it is wanted at `level`."""
        if value not in self._layout.varying:
            return 0
        gathered = value in self._layout.data and self._layout.row_axis(value) is not None
        return self._levels[value] if gathered else level

    def _needs(self, node: ir.Node, level: int) -> Iterator[tuple[ir.Value, int]]:
        if node in self._placed and None not in self._placed[node].site.shape:
            return
        for value in operands(node):
            # Only the count of rows differs between levels, so a size needs no gathered copy.
            yield value, self._levels[value] if self._is_plain_shape(node) else level

    def _is_plain_shape(self, node: ir.Node) -> bool:
        value = node.inputs[0] if node.op_type == "Shape" else None
        return (
            value in self._layout.data
            and value is not None
            and self._layout.row_axis(value) is not None
        )

    def _at(self, value: ir.Value, level: int) -> ir.Value:
        if value not in self._layout.varying:
            return value
        if (value, level) not in self._built:
            own = self._levels[value]
            rows, axis = self._parts.rows(own, level), self._layout.row_axis(value)
            gathered = self._parts.op("Gather", self._built[value, own], rows, axis=axis)
            self._built[value, level] = self._described(gathered, value, level)
        return self._built[value, level]

    def _emit(self, node: ir.Node, level: int) -> Sequence[ir.Value]:
        taken = {value: self._at(value, at) for value, at in self._needs(node, level)}
        if node in self._placed:
            own, shape = self._levels[node.outputs[0]], next(iter(taken.values()), None)
            return [self._parts.noise(self._numbers[node], self._placed[node], own, level, shape)]
        if self._is_plain_shape(node):
            ((value, built),) = taken.items()
            return [self._shape(node, value, built, level)]
        twin = ir.Node(
            node.domain,
            node.op_type,
            [taken.get(value) if value is not None else None for value in node.inputs],
            [_copied(attribute) for attribute in node.attributes.values()],
            num_outputs=len(node.outputs),
        )
        for inner in (inner for graph in subgraphs(twin) for inner in graph.all_nodes()):
            for index, used in enumerate(inner.inputs):
                inner.replace_input_with(index, taken.get(used, used) if used else None)
            for value in inner.outputs:
                value.shape = None
        self._graph.append(twin)
        pairs = zip(twin.outputs, node.outputs, strict=True)
        return [self._described(new, old, level) for new, old in pairs]

    def _shape(self, node: ir.Node, value: ir.Value, built: ir.Value, level: int) -> ir.Value:
        axis, rank = self._layout.row_axis(value), len(self._layout.shapes[value][0])
        axes = range(rank)[node.attributes.get_int("start") : node.attributes.get_int("end")]
        op = self._parts.op
        if axis is None or axis not in axes or level == self._levels[value]:
            return op("Shape", built, start=axes.start, end=axes.stop)
        pieces = [self._parts.row_count(level)]
        if axis > axes.start:
            pieces.insert(0, op("Shape", built, start=axes.start, end=axis))
        if axis + 1 < axes.stop:
            pieces.append(op("Shape", built, start=axis + 1, end=axes.stop))
        return op("Concat", *pieces, axis=0) if len(pieces) > 1 else pieces[0]

    def _described(self, new: ir.Value, old: ir.Value, level: int) -> ir.Value:
        """Keep the shape of an activation, since ONNX Runtime fuses operators by it."""
        new.type = old.type
        if old.shape is not None and old in self._layout.data:
            grows, exact = self._layout.growing_axes(old), self._layout.row_axis(old)
            rows = f"rows{level}" if level else BATCH
            new.shape = ir.Shape(
                [
                    rows if axis == exact else None if axis in grows or _names_batch(size) else size
                    for axis, size in enumerate(old.shape)
                ]
            )
        return new

    def _by_path(self, value: ir.Value) -> ir.Value:
        """From rows of paths to [paths, *the plain output]. Without rows there is just one path."""
        op, axis = self._parts.op, self._layout.row_axis(value)
        result = self._at(value, self._last)
        if axis is None:
            result = op("Unsqueeze", result, [0])
        else:
            before, after = op("Shape", result, end=axis), op("Shape", result, start=axis + 1)
            result = op(
                "Reshape", result, op("Concat", before, [-1], self._parts.batch, after, axis=0)
            )
            rank = len(self._layout.shapes[value][0]) + 1
            if axis:
                result = op("Transpose", result, perm=[axis, *range(axis), *range(axis + 1, rank)])
        result.type = value.type
        result.shape = None if value.shape is None else ir.Shape(["paths", *value.shape])
        return result


def _names_batch(size: int | ir.SymbolicDim) -> bool:
    return not isinstance(size, int) and bool(re.search(rf"\b{BATCH}\b", size.value or ""))


def _copied(attribute: ir.Attr) -> ir.Attr:
    if attribute.type != ir.AttributeType.GRAPH:
        return attribute
    return ir.AttrGraph(attribute.name, attribute.value.clone(allow_outer_scope_values=True))
