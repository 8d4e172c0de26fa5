"""A small graph that reduces one chunk's outputs where they lie, so that only moments leave."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx.parser

from ..answers.own_variance import FORMS, aligned_shape
from ..bundle.manifest import Output, OwnVariance
from ..bundle.onnx_file import Graph
from .statistics import Piece

# Each piece of an output, with what its reduction graph is fed.
type Parts = Iterator[tuple[Piece, dict[str, Any]]]

_TYPES = {"float16": "float16", "float32": "float", "float64": "double"}


def reduction_graph(
    output: Output,
    *,
    entropy: bool,
    samples: bool,
    temperature: float = 1.0,
    beside_dtype: str | None = None,
) -> Graph:
    """From `raw` [paths, *output] and `weights` [1, paths], which sum to one, to flat moments.

    They are taken about the first path, which keeps their precision for outputs far from zero.
    Where another output holds this one's variance, that comes in as `beside`, of `beside_dtype`.
    """
    kind = "double" if output.dtype == "float64" else "float"
    shape = ",".join("?" * (len(output.shape) + 1))
    inputs = [f"{_TYPES[output.dtype]}[{shape}] raw", "float[1,?] weights"]
    inputs += [f"{_TYPES[beside_dtype]}[] beside"] if beside_dtype else []
    own = output.own_variance
    results = ["first", "shift", "spread"]
    body = f"""
        zero = Constant <value = int64 {{0}}> ()
        one = Constant <value = {kind} {{1}}> ()
        tiny = Constant <value = {kind} {{1e-37}}> ()
        {_parted(own, len(output.shape)) if own else _tempered(output, kind, temperature)}
        w = CastLike(weights, one)
        {_activation(output, output.activated and temperature == 1)}
        first = Gather(p, zero)
        away = Sub(p, first)
        flat = Flatten(away)
        shift = MatMul(w, flat)
        centred = Sub(flat, shift)
        squares = Mul(centred, centred)
        spread = MatMul(w, squares)
    """
    if entropy:
        body += f"{_negative_entropy(output)} terms = Flatten(h) certainty = MatMul(w, terms)"
        results.append("certainty")
    if own:
        body += f"{_as_variance(own)} each = Flatten(variance) own = MatMul(w, each)"
        results.append("own")
    if samples:
        results.append("p")
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 20]>
        reduce ({", ".join(inputs)})
            => ({", ".join(f"{kind}[] {name}" for name in results)}) {{ {body} }}"""
    )
    return Graph(model)


def in_pieces(feeds: dict[str, Any], output: Output, cuts: Sequence[Piece]) -> Parts:
    """A single piece stays on its device."""
    if len(cuts) == 1:
        yield cuts[0], feeds
        return
    raw = feeds["raw"].numpy()
    beside, shared = None, output.own_variance.shared_axes if output.own_variance else ()
    if "beside" in feeds:
        beside = feeds["beside"].numpy().reshape(len(raw), *aligned_shape(raw.shape[1:], shared))
    for piece in cuts:
        part = {"raw": np.ascontiguousarray(raw[:, *piece])}
        if beside is not None:
            own = [slice(None) if axis in shared else cut for axis, cut in enumerate(piece)]
            part["beside"] = np.ascontiguousarray(beside[:, *own])
        yield piece, part


def _parted(own: OwnVariance, rank: int) -> str:
    """`x`, the means, and `given`: for each of them, the variance in the network's form."""
    if own.halved_axis is not None:
        return f"""both = CastLike(raw, one)
            x, given = Split <axis = {own.halved_axis + 1}, num_outputs = 2> (both)"""
    shared = ",".join(str(int(axis in own.shared_axes)) for axis in range(-1, rank))
    return f"""
        x = CastLike(raw, one) cast = CastLike(beside, one) sizes = Shape(x)
        shared = Constant <value = int64[{rank + 1}] {{{shared}}}> ()
        unit = Constant <value = int64 {{1}}> ()
        spare = Sub(sizes, unit) less = Mul(spare, shared) aligned = Sub(sizes, less)
        few = Reshape(cast, aligned) given = Expand(few, sizes)
    """


def _as_variance(own: OwnVariance) -> str:
    logarithm, power = FORMS[own.form]
    # The root turns a negative variance into NaN, which is then refused.
    value = "value = Exp(given) " if logarithm else "root = Sqrt(given) value = Mul(root, root) "
    return value + ("variance = Mul(value, value)" if power == 2 else "variance = Identity(value)")


def _tempered(output: Output, kind: str, temperature: float) -> str:
    """`x`: the raw output or, with a temperature, its logits divided by that."""
    if temperature == 1:
        return "x = CastLike(raw, one)"
    logits = "logits = Identity(given)"
    if output.activated:
        logits = "some = Max(given, tiny) log = Log(some) " + (
            "logits = Identity(log)"
            if output.activation == "softmax"
            else "rest = Sub(one, given) other = Max(rest, tiny) no = Log(other) "
            "logits = Sub(log, no)"
        )
    heat = f"heat = Constant <value = {kind} {{{temperature:.17e}}}> ()"
    return f"given = CastLike(raw, one) {logits} {heat} x = Div(logits, heat)"


def _activation(output: Output, activated: bool) -> str:
    if output.activation is None:
        return "p = Identity(x)"
    if activated:
        return "p = Identity(x) q = Sub(one, p)"
    if output.activation == "softmax":
        assert output.class_axis is not None
        return f"p = Softmax <axis = {output.class_axis + 1}> (x)"
    # ONNX Runtime's Sigmoid is an approximation that loses small probabilities.
    return """
        minus = Neg(x) against = Exp(minus) below = Add(one, against) p = Reciprocal(below)
        odds = Exp(x) above = Add(one, odds) q = Reciprocal(above)
    """


def _negative_entropy(output: Output) -> str:
    def x_log_x(name: str) -> str:
        return f"{name}1 = Max({name}, tiny) {name}2 = Log({name}1) {name}3 = Mul({name}, {name}2) "

    if output.activation == "sigmoid":
        return x_log_x("p") + x_log_x("q") + "h = Add(p3, q3)"
    assert output.class_axis is not None
    axis = f"classes = Constant <value = int64[1] {{{output.class_axis + 1}}}> () "
    return x_log_x("p") + axis + "h = ReduceSum(p3, classes)"
