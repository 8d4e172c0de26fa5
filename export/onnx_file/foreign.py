"""Someone else's ONNX file as the original of a bundle: its `Dropout` nodes are the sites."""

from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import onnx_ir as ir
from onnx_ir.passes import common as passes

from ...errors import ExportError, StochasticModelError, UncertaintyUnavailableError
from ...runtime.bundle.manifest import BATCH, Noise, Site
from ...runtime.check.graph_check import check
from ...runtime.rows import Arrays
from ..graph.editing import (
    LOWEST_OPSET,
    MARKER,
    bypass,
    constant_of,
    new_node,
    open_session,
    tidy,
    upgraded,
)
from ..options import InterfaceOptions, SamplingOptions
from ..reference.comparison import Comparison
from ..reference.original import Given, Marked, Marking, Original, Plain, UnknownSiteError
from ..reference.trials import Trials
from .foreign_interface import by_input, free_batch, read_interface, reference_of

type Shapes = Callable[[Arrays], list[list[int]]]


def read_onnx(path: Path, interface: InterfaceOptions, sampling: SamplingOptions) -> Original:
    if interface.input_scaler is not None or interface.target_scaler is not None:
        raise ExportError("Scalers can be folded into a torch model, but not an ONNX file.")
    source, limits = _load(path), dict(interface.limits)
    example, inputs, rows = read_interface(source, interface.example, interface.specs, limits)
    stripped = _named(source, sampling.strip)

    model = source.clone()
    for node in _dropouts(model):
        _remove(node)
    trials = Trials(example, inputs, limits, reference_of(model, inputs, rows)).standard()
    free_batch(model, inputs, rows)
    tidy(model, list(trials[0].expected))
    plain = Plain(model, inputs, limits, trials, Comparison([trial.expected for trial in trials]))
    return Original(
        name="the original file",
        plain=plain,
        example=example,
        given=by_input(list(example), interface.example),
        stripped=stripped,
        mark_sites=lambda: Marking(_marked(source, plain, rows, stripped, path.name)),
        rate_hint="An export in eval mode leaves dropout out, so give dropserve the torch model.",
    )


def _named(model: ir.Model, patterns: Sequence[str]) -> tuple[str, ...]:
    names = [str(node.name) for node in _dropouts(model) if _rate(node) != 0]
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise UnknownSiteError(pattern, names)
    return tuple(name for name in names if any(fnmatchcase(name, p) for p in patterns))


def _marked(
    source: ir.Model, plain: Plain, rows: int | None, stripped: Sequence[str], file: str
) -> Marked | None:
    model = source.clone()
    for node in _dropouts(model):
        if node.name in stripped or _rate(node) == 0:
            _remove(node)
        elif node.graph is not model.graph or (_rate(node) or 1) == 1:
            raise UncertaintyUnavailableError(
                f"Dropout {node.name} lies in a subgraph, or has no constant ratio below 1. "
                f"Export with --strip {node.name} to sample the other sites alone."
            )
    if not _dropouts(model):
        return None
    free_batch(model, plain.inputs, rows)
    model = _upgraded(model)
    passes.ShapeInferencePass(strict_mode=False)(model)
    dynamic = any(isinstance(n, str) and n != BATCH for s in plain.inputs for n in s.shape)
    shapes = _shape_reader(model)
    nodes = _dropouts(model)
    sites = [_site(node, file) for node in nodes]
    replay = _replay(model, shapes, list(plain.trials[0].expected))
    for index, (node, shape) in enumerate(zip(nodes, shapes(plain.trials[0].inputs), strict=True)):
        known = getattr(node.inputs[0], "shape", None) or [None] * len(shape)
        axes = [int(dynamic and not isinstance(n, int) and str(n) != BATCH) for n in known]
        size = new_node("Shape", node.inputs[:1])
        attributes: dict[str, Any] = {"site": index, "dynamic": axes or [0]}
        marker = ir.node(MARKER[1], size.outputs, attributes, domain=MARKER[0])
        model.graph.insert_before(node, [size, marker])
        _multiply(node, marker.outputs[0])
    passes.NameFixPass()(model)
    return Marked(model, sites, {site.name: 1.0 for site in sites}, replay)


def _site(node: ir.Node, file: str) -> Site:
    rate = _rate(node) or 0
    noise = Noise(law="bernoulli", a=0, b=1 / (1 - rate), rate=rate)
    return Site(name=str(node.name), operator="dropout", source=file, noise=noise)


def _load(path: Path) -> ir.Model:
    report = check(path)
    if faults := [finding for finding in report.findings if finding.operator != "Dropout"]:
        kind = StochasticModelError if any(f.kind == "random" for f in faults) else ExportError
        raise kind(
            f"{path} holds more than dropout that we cannot remove:\n"
            + "\n".join(f"  {finding}" for finding in faults[:12])
            + "\nExport the model again in eval mode, or give dropserve the torch model."
        )
    model = ir.load(path)
    ir.external_data.load_to_model(model)
    model.ir_version = max(model.ir_version, 8)
    for step in (passes.InlinePass, passes.RemoveInitializersFromInputsPass):
        step()(model)
    passes.RemoveUnusedNodesPass()(model)
    return passes.NameFixPass()(model).model


def _dropouts(model: ir.Model) -> list[ir.Node]:
    return [n for n in model.graph.all_nodes() if (n.domain, n.op_type) == ("", "Dropout")]


def _rate(node: ir.Node) -> float | None:
    if len(node.inputs) < 2 or node.inputs[1] is None:
        return round(node.attributes.get_float("ratio", 0.5), 7)
    ratio = constant_of(node.inputs[1])
    return None if ratio is None else round(float(ratio.item()), 7)


def _remove(node: ir.Node, replacement: ir.Value | None = None) -> None:
    if any(mask.uses() or mask.is_graph_output() for mask in node.outputs[1:]):
        raise ExportError(
            f"The mask of Dropout {node.name} is used, so the node cannot be removed."
        )
    assert node.graph is not None
    result = replacement or node.inputs[0]
    assert result is not None
    if node.outputs[0].is_graph_output():
        # An output keeps its name, and a subgraph's must be its own value.
        node.graph.insert_before(node, copy := new_node("Identity", [result]))
        result, old = copy.outputs[0], node.outputs[0]
        result.name, result.type, result.shape = old.name, old.type, old.shape
    bypass(node, result)


def _multiply(node: ir.Node, noise: ir.Value) -> None:
    assert node.graph is not None
    cast = new_node("CastLike", [noise, node.inputs[0]])
    product = new_node("Mul", [node.inputs[0], cast.outputs[0]])
    node.graph.insert_before(node, [cast, product])
    product.outputs[0].type, product.outputs[0].shape = node.outputs[0].type, node.outputs[0].shape
    _remove(node, product.outputs[0])


def _upgraded(model: ir.Model) -> ir.Model:
    try:
        return upgraded(model)
    except Exception as error:
        raise UncertaintyUnavailableError(
            f"Sampling needs opset {LOWEST_OPSET}, and ONNX cannot convert this file: {error}"
        ) from error


def _shape_reader(model: ir.Model) -> Shapes:
    """A function from inputs to the shape that each `Dropout` is given."""
    twin = model.clone()
    twin.graph.outputs.clear()
    for node in _dropouts(twin):
        twin.graph.append(size := new_node("Shape", node.inputs[:1]))
        twin.graph.outputs.append(size.outputs[0])
    for node in _dropouts(twin):
        _remove(node)
    session = open_session(passes.NameFixPass()(twin).model, optimize=False)
    return lambda arrays: [shape.tolist() for shape in session.run(arrays)]


def _replay(
    model: ir.Model, shapes: Shapes, outputs: list[str]
) -> Callable[[Arrays, Given], Arrays]:
    """The file with each mask as a plain input: no paths, no gathers, no tables."""
    twin = model.clone()
    names = [str(node.name) for node in _dropouts(twin)]
    for name, node in zip(names, _dropouts(twin), strict=True):
        twin.graph.inputs.append(mask := ir.val(f"{name}.given", ir.DataType.FLOAT))
        _multiply(node, mask)
    session = open_session(passes.NameFixPass()(twin).model, optimize=False)

    def replay(arrays: Arrays, given: Given) -> Arrays:
        pairs = zip(names, shapes(arrays), strict=True)
        masks = {f"{name}.given": given(name, shape) for name, shape in pairs}
        return dict(zip(outputs, session.run(arrays | masks), strict=True))

    return replay
