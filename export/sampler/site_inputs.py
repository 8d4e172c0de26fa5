"""The parts of the sampler graph that turn a plan's inputs into rows and noise."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import onnx_ir as ir

from ...runtime.bundle.manifest import Noise, Site
from ...runtime.uncertainty.noise import STEPS, fixed_shape, is_dense
from ...runtime.uncertainty.plan import feed_name
from ..graph.editing import new_constant, new_node


@dataclass(frozen=True)
class Placed:
    """A site, and the axis of its draw along which the rows lie, outermost. A weight has none."""

    site: Site
    row_axis: int | None


class SiteInputs:
    """Appends nodes to a graph. Level 0 has the caller's rows, and level L those after L splits,
    each path's rows together."""

    def __init__(self, graph: ir.Graph, batched: ir.Value, batch_axis: int) -> None:
        self._graph = graph
        self._tables: dict[Noise, int] = {}
        # Each of these is built once for its arguments.
        for name in ("_constant", "_input", "_ancestors", "rows", "row_count", "_paths_of_rows"):
            setattr(self, name, cache(getattr(self, name)))
        self.batch = self.op("Shape", batched, start=batch_axis, end=batch_axis + 1)
        self._each_row = self.op("Range", 0, self.op("Squeeze", self.batch), 1)

    def op(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        """Numbers and lists among the inputs become int64 constants."""
        values = [
            one if isinstance(one, ir.Value) else self._constant(_frozen(one)) for one in inputs
        ]
        self._graph.append(node := new_node(op_type, values, **attributes))
        return node.outputs[0]

    def rows(self, low: int, high: int) -> ir.Value:
        """For each row of level `high`, the row of level `low` that it continues."""
        first = self.op("Mul", self.op("Unsqueeze", self._ancestors(low, high), [1]), self.batch)
        return self.op("Reshape", self.op("Add", first, self._each_row), [-1])

    def row_count(self, level: int) -> ir.Value:
        if level == 0:
            return self.batch
        return self.op("Mul", self.op("Shape", self._parent(level)), self.batch)

    def noise(
        self, k: int, placed: Placed, own: int, level: int, shape: ir.Value | None
    ) -> ir.Value:
        """Site `k`'s draw at its `own` level or a later one. A dynamic site needs its `shape`."""
        site, axis = placed.site, placed.row_axis
        if is_dense(site):
            values = self._input(feed_name(k, "value"), "FLOAT", (f"paths{own}", *site.shape))
        else:
            values = self._expand(k, placed, own, level, shape)
        if axis is None:
            return self.op("Squeeze", values, [0])
        values = self.op("Gather", values, self._paths_of_rows(own, level))
        if site.shape[axis] == 1 and axis == 0:
            return self.op("Squeeze", values, [1])
        order = [*range(1, axis + 1), 0, *range(axis + 1, len(site.shape) + 1)]
        values = self.op("Transpose", values, perm=order) if axis else values
        if site.shape[axis] == 1:
            return self.op("Squeeze", values, [axis + 1])
        merged = [-1 if index == axis else size for index, size in enumerate(site.shape)]
        return self.op("Reshape", values, merged if shape is None else shape)

    def _expand(
        self, k: int, placed: Placed, own: int, level: int, shape: ir.Value | None
    ) -> ir.Value:
        """Look each unit's pattern up in the table, as `Ensemble.values` does."""
        site = placed.site
        # Sites of one distribution share the first one's table, which a GPU then receives once.
        owner = self._tables.setdefault(site.noise, k)
        table = self._input(feed_name(owner, "table"), "FLOAT", ("patterns", f"paths{own}"))
        keys = self._input(feed_name(k, "keys"), "INT32", fixed_shape(site))
        dynamic = [axis for axis, size in enumerate(site.shape) if size is None]
        for index, axis in enumerate(dynamic):
            patterns = self.op("Cast", self.op("Shape", table, end=1), to=ir.DataType.INT32)
            steps = self._input(feed_name(k, "steps"), "INT32", (len(dynamic), 2, STEPS))
            digits = self.op("Gather", steps, index)
            size = self.op("Gather", shape, axis)
            if axis == placed.row_axis:
                size = self.op("Div", size, self.op("Squeeze", self.row_count(level)))
            place = self.op("Range", 0, size, 1)
            low = self.op("Gather", self.op("Gather", digits, 0), self.op("Mod", place, STEPS))
            upper = self.op("Mod", self.op("Div", place, STEPS), STEPS)
            step = self.op("Add", low, self.op("Gather", self.op("Gather", digits, 1), upper))
            along = [-1, *[1] * (len(site.shape) - axis - 1)]
            step = self._wrapped(self.op("Sub", step, patterns), patterns)
            step = self.op("Reshape", step, along)
            # The last difference needs no remainder: Gather counts a negative index from the end.
            keys = self.op("Sub", self._wrapped(keys, patterns) if index else keys, step)
        rank = len(site.shape)
        return self.op("Transpose", self.op("Gather", table, keys), perm=[rank, *range(rank)])

    def _wrapped(self, keys: ir.Value, patterns: ir.Value) -> ir.Value:
        """The remainder of keys from -patterns to patterns. Mod would wait for a GPU each time, to
        see that it did not divide by zero."""
        negative = self.op("Less", keys, new_constant(self._graph, np.array(0, np.int32)))
        return self.op("Where", negative, self.op("Add", keys, patterns), keys)

    def _parent(self, level: int) -> ir.Value:
        return self._input(feed_name(level - 1, "parent"), "INT64", (f"paths{level}",))

    def _ancestors(self, low: int, high: int) -> ir.Value:
        """For each path of level `high`, its path at level `low`."""
        parent = self._parent(high)
        if low == high:
            return self.op("Range", 0, self.op("Squeeze", self.op("Shape", parent)), 1)
        ancestors = self._parent(low + 1)
        for level in range(low + 2, high + 1):
            ancestors = self.op("Gather", ancestors, self._parent(level))
        return ancestors

    def _paths_of_rows(self, low: int, high: int) -> ir.Value:
        column = self.op("Unsqueeze", self._ancestors(low, high), [1])
        return self.op("Reshape", self.op("Expand", column, self.batch), [-1])

    def _constant(self, value: int | tuple[int, ...]) -> ir.Value:
        return new_constant(self._graph, np.array(value, np.int64))

    def _input(self, name: str, dtype: str, shape: tuple[Any, ...]) -> ir.Value:
        self._graph.inputs.append(value := ir.val(name, ir.DataType[dtype], ir.Shape(shape)))
        return value


def _frozen(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value
