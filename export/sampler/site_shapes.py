"""Describe each marker of a graph as a site: its shape for one row, and where its rows lie."""

from collections.abc import Sequence

import onnx_ir as ir

from ...errors import UncertaintyUnavailableError
from ...runtime.bundle.manifest import Site
from ..graph.editing import is_marker, operands
from .layout import ROWS, RowLayout
from .site_inputs import Placed

_ELEMENTWISE = {
    *("Add", "Sub", "Mul", "Div", "Neg", "Not", "And", "Or", "Where", "Cast", "CastLike"),
    *("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual", "Floor", "Identity", "Expand"),
}


def place_sites(graph: ir.Graph, layout: RowLayout, sites: Sequence[Site]) -> dict[ir.Node, Placed]:
    """The markers in order. Each one's `site` attribute is an index into `sites`."""
    widths = _widths(graph, layout)
    placed = {}
    for k, node in enumerate(filter(is_marker, graph)):
        site = sites[node.attributes["site"].as_int()]
        shape, axis = _row_shape(node, layout, site.name)
        update = {"shape": tuple(shape), "width": max(1, widths[k])}
        placed[node] = Placed(site.model_copy(update=update), axis)
    return placed


def _row_shape(node: ir.Node, layout: RowLayout, name: str) -> tuple[list[int | None], int | None]:
    noise = node.outputs[0]
    small, large = layout.shapes[noise]
    dynamic = node.attributes["dynamic"].as_ints()
    shape: list[int | None] = [None if dynamic[i] else size for i, size in enumerate(small)]
    axes = layout.growing_axes(noise)
    if layout.coupled:
        return [None if axis in axes else size for axis, size in enumerate(shape)], None
    if not axes:
        return _broadcast_shape(noise, shape, layout)
    axis = axes[0]
    if len(axes) > 1 or small[axis] * ROWS[1] != large[axis] * ROWS[0]:
        raise UncertaintyUnavailableError(
            f"The draw of {name} has no part that belongs to one row. Export with --strip {name} "
            "for the smaller spread of the other sites."
        )
    shape[axis] = None if dynamic[axis] else small[axis] // ROWS[0]
    return shape, axis


def _broadcast_shape(
    noise: ir.Value, shape: list[int | None], layout: RowLayout
) -> tuple[list[int | None], int | None]:
    """One draw for a whole batch takes the row axis of the activations that it is applied to."""
    waiting = [noise]
    while waiting and None not in shape:
        for user in waiting.pop(0).consumers():
            result = user.outputs[0]
            if user.op_type not in _ELEMENTWISE:
                return shape, None
            if not layout.growing_axes(result):
                waiting.append(result)
                continue
            axis, rank = layout.row_axis(result), len(layout.shapes[result][0])
            padded = [*[1] * (rank - len(shape)), *shape]
            return (shape, None) if axis is None else (padded, axis)
    return shape, None


def _widths(graph: ir.Graph, layout: RowLayout) -> list[int]:
    """For each site, the largest value of one row that depends on it and on no later site."""
    latest: dict[ir.Value, int] = {}
    widths: list[int] = []
    for node in graph:
        site = max((latest.get(value, -1) for value in operands(node)), default=-1)
        if is_marker(node):
            site = len(widths)
            widths.append(0)
        for value in node.outputs:
            latest[value] = site
            if site >= 0:
                widths[site] = max(widths[site], layout.row_width(value))
    return widths
