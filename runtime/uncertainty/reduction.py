"""A small graph that reduces one chunk's outputs where they lie, so that only moments leave."""

import onnx.parser

from ..bundle.manifest import Output
from ..bundle.onnx_file import Graph


def reduction_graph(
    output: Output, *, entropy: bool, samples: bool, temperature: float = 1.0
) -> Graph:
    """From `raw` [paths, *output] and `weights` [1, paths], which sum to one, to flat moments.

    They are taken about the first path, which keeps their precision for outputs far from zero.
    """
    kind = "double" if output.dtype == "float64" else "float"
    raw = {"float16": "float16", "float64": "double"}.get(output.dtype, "float")
    results = ["first", "shift", "spread"]
    body = f"""
        zero = Constant <value = int64 {{0}}> ()
        one = Constant <value = {kind} {{1}}> ()
        tiny = Constant <value = {kind} {{1e-37}}> ()
        {_tempered(output, kind, temperature)}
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
    if samples:
        results.append("p")
    shape = ",".join("?" * (len(output.shape) + 1))
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 20]>
        reduce ({raw}[{shape}] raw, float[1,?] weights)
            => ({", ".join(f"{kind}[] {name}" for name in results)}) {{ {body} }}"""
    )
    return Graph(model)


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
