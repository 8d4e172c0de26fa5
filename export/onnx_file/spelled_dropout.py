"""Recognise dropout that a converter spelled as a draw, a comparison and a product.

What the graph makes of a draw is found by trying evenly spread draws, so the spelling is free:
`rand >= rate`, `floor(keep + rand)`, a `Cast` and a `Mul`, or a `Where`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from ..graph.editing import constant_of

DRAWS = ("RandomUniform", "RandomUniformLike", "Bernoulli")
# These move values, and change none.
REARRANGING = ("Reshape", "Transpose", "Unsqueeze", "Squeeze", "Flatten", "Expand", "Tile")
_CASTS = ("Cast", "CastLike")
# So a rate is read to six decimals.
_TRIES = 1_000_000
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide},
    **{"Less": np.less, "LessOrEqual": np.less_equal, "Equal": np.equal},
    **{"Greater": np.greater, "GreaterOrEqual": np.greater_equal},
    **{"Floor": np.floor, "Ceil": np.ceil, "Round": np.round, "Sign": np.sign},
    **{"Neg": np.negative, "Reciprocal": np.reciprocal, "Not": np.logical_not, "Where": np.where},
    "Identity": np.asarray,
}


class NotDropoutError(Exception):
    """Says why a draw is something else."""


@dataclass(frozen=True)
class Product:
    """A node that gives `data * factor` where a unit is kept, and zero where it is dropped."""

    node: ir.Node
    data: ir.Value
    mask: ir.Value
    factor: float


@dataclass(frozen=True)
class Spelling:
    draw: ir.Node
    rate: float
    # A value of the draw that drops a unit, and one that keeps it.
    dropping: float
    keeping: float
    # The nodes from the draw to its products, in order, each with its input that comes of the draw.
    steps: dict[ir.Node, ir.Value]
    products: list[Product]


def read_spelling(draw: ir.Node) -> Spelling:
    graph = draw.graph
    assert graph is not None
    drawn = {draw.outputs[0]: _tries(draw)}
    steps, products, dropped = {}, [], []
    for node in graph:
        if not (own := [value for value in node.inputs if value in drawn]):
            continue
        (mask, *more), values = own, [drawn.get(v, fill_of(v)) for v in node.inputs if v]
        assert mask is not None
        if not more and (result := _apply(node, values)) is not None:
            drawn[node.outputs[0]], steps[node] = result, mask
        elif not more and (found := _product(node, mask, drawn[mask])):
            products.append(found[0])
            dropped.append(found[1])
        else:
            raise NotDropoutError(f"{node.op_type} {node.name} takes it, and not as a mask")
    for value in drawn:
        if value.is_graph_output() or any(user.graph is not graph for user in value.consumers()):
            raise NotDropoutError("it reaches an output or a subgraph as it is")
    if not dropped or any((one != dropped[0]).any() for one in dropped):
        raise NotDropoutError("its products do not drop the same units")
    tries = drawn[draw.outputs[0]]
    kept, lost = tries[~dropped[0]], tries[dropped[0]] if dropped[0].any() else tries
    sides = float(lost[len(lost) // 2]), float(kept[len(kept) // 2])
    return Spelling(draw, float(dropped[0].mean()), *sides, steps, products)


def fill_of(value: ir.Value | None) -> np.ndarray | None:
    """The one number that fills a value of any shape, if the graph fixes one."""
    if (array := constant_of(value)) is not None:
        first = array.flat[0] if array.size else None
        alike = first is not None and array.flat[-1] == first and (array == first).all()
        return np.asarray(first) if alike else None
    node = value.producer() if value else None
    if node is None:
        return None
    if node.op_type == "ConstantOfShape":
        given = node.attributes.get_tensor("value")
        return np.zeros((), np.float32) if given is None else given.numpy().reshape(())
    operands = node.inputs[:1] if node.op_type in (*REARRANGING, "CastLike") else node.inputs
    values = []
    for operand in operands if node.op_type in (*_ELEMENTWISE, *_CASTS, *REARRANGING) else ():
        if (number := fill_of(operand)) is None:
            return None
        values.append(number)
    return _apply(node, values) if values else None


def _tries(draw: ir.Node) -> np.ndarray:
    shares = (np.arange(_TRIES) + 0.5) / _TRIES
    if draw.op_type != "Bernoulli":
        low, high = draw.attributes.get_float("low", 0.0), draw.attributes.get_float("high", 1.0)
        return low + (high - low) * shares
    if (chance := fill_of(draw.inputs[0])) is None:
        raise NotDropoutError("its probability is not one constant")
    return (shares < chance).astype(np.float64)


def _apply(node: ir.Node, values: Sequence[np.ndarray | None]) -> np.ndarray | None:
    """What the node makes of those values of its inputs, if that needs nothing else."""
    first = values[0]
    if node.domain or first is None:
        return None
    if node.op_type in REARRANGING:
        return first
    if node.op_type in _CASTS:
        like = node.inputs[-1] if node.op_type == "CastLike" else None
        kind = like.dtype if like else ir.DataType(node.attributes.get_int("to", 0))
        if kind is None:
            return None
        return first.astype(np.float64 if kind.is_floating_point() else kind.numpy())
    if node.op_type not in _ELEMENTWISE or any(value is None for value in values):
        return None
    if node.op_type == "Div" and first.dtype.kind != "f":
        return None
    with np.errstate(all="ignore"):
        return np.asarray(_ELEMENTWISE[node.op_type](*values))


def _product(node: ir.Node, mask: ir.Value, tried: np.ndarray) -> tuple[Product, np.ndarray] | None:
    """The node as a product, and the tries on which it drops."""
    others = [value for value in node.inputs if value and value is not mask]
    if node.domain:
        return None
    if node.op_type == "Mul":
        data = others[0]
    elif node.op_type != "Where" or node.inputs[0] is not mask:
        return None
    elif fill_of(others[1]) == 0:
        data = others[0]
    elif fill_of(others[0]) == 0:
        data, tried = others[1], ~tried
    else:
        return None
    kept = tried[tried != 0]
    if not kept.size or (kept != kept[0]).any() or not np.isfinite(kept[0]):
        return None
    return Product(node, data, mask, float(kept[0])), tried == 0
