"""Someone else's ONNX file as the original of a bundle: its `Dropout` nodes are the sites."""

from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import onnx_ir as ir
from onnx_ir.passes import common as passes

from ...errors import ExportError, StochasticModelError, UncertaintyUnavailableError
from ...runtime.bundle.manifest import BATCH, Noise, Site
from ...runtime.rows import Arrays
from ..graph.editing import (
    LOWEST_OPSET,
    MARKER,
    new_node,
    open_session,
    tidy,
    upgraded,
)
from ..options import InterfaceOptions, SamplingOptions, split_sites
from ..reference.comparison import Comparison
from ..reference.original import Given, Marked, Marking, Original, Plain, UnknownSiteError
from ..reference.trials import Trials
from .dropout_nodes import dropouts, multiply, rate_of, remove
from .foreign_interface import by_input, free_batch, read_interface, reference_of
from .loading import load_file
from .masks import MASK, drop_products, free_masks
from .spelling_check import match_spellings

type Shapes = Callable[[Arrays], list[list[int]]]


def read_onnx(path: Path, interface: InterfaceOptions, sampling: SamplingOptions) -> Original:
    if interface.input_scaler is not None or interface.target_scaler is not None:
        raise ExportError("Scalers can be folded into a torch model, but not an ONNX file.")
    loaded, limits = load_file(path), dict(interface.limits)
    source = loaded.model
    example, inputs, rows = read_interface(source, interface.example, interface.specs, limits)
    stripped, always_on = _chosen(source, sampling)
    _require_chosen(source, (*stripped, *always_on), path)

    model = source.clone()
    for node in dropouts(model):
        remove(node)
    trials = Trials(example, inputs, limits, reference_of(model, inputs, rows)).standard()
    checks = match_spellings(loaded, inputs, rows, trials[0].inputs)
    drop_products(model)
    free_batch(model, inputs, rows)
    tidy(model, list(trials[0].expected))
    comparison = Comparison([trial.expected for trial in trials])
    plain = Plain(model, inputs, limits, trials, comparison, checks)
    return Original(
        name="the original file",
        plain=plain,
        example=example,
        given=by_input(list(example), interface.example),
        stripped=stripped,
        mark_sites=lambda: Marking(_marked(source, plain, rows, stripped, path.name)),
        rate_hint="An export in eval mode leaves dropout out, so give dropserve the torch model.",
        notes=loaded.notes,
    )


def _require_chosen(model: ir.Model, chosen: Sequence[str], path: Path) -> None:
    """A spelled dropout has no mode to switch off, so the user must say that it is meant."""
    masks = [node for node in dropouts(model) if MASK in node.metadata_props and rate_of(node)]
    if left := [node for node in masks if node.name not in chosen]:
        raise StochasticModelError(
            f"{path} draws dropout on every run, so its export would not be the network you "
            "validated.\n"
            + "".join(f"  {node.name}   dropout, p={rate_of(node):g}\n" for node in left[:12])
            + "If that is meant, export with --always-on '*' (always_on= in Python): the plain "
            "network then holds each site at its mean, and the sampler samples it. --strip SITE "
            "also takes a site out of the sampler, which shrinks the spread."
        )


def _chosen(model: ir.Model, sampling: SamplingOptions) -> tuple[tuple[str, ...], set[str]]:
    """The sites that are stripped, in order, and those that are always on."""
    names = [str(node.name) for node in dropouts(model) if rate_of(node) != 0]

    def matching(pattern: str) -> list[str]:
        return [name for name in names if fnmatchcase(name, pattern)]

    for flag, patterns in ("--strip", sampling.strip), ("--always-on", sampling.always_on):
        if unknown := [pattern for pattern in patterns if not matching(pattern)]:
            raise UnknownSiteError(unknown[0], names, flag)
    stripped, always_on = split_sites(sampling.strip, sampling.always_on, matching)
    return tuple(name for name in names if name in stripped), always_on


def _marked(
    source: ir.Model, plain: Plain, rows: int | None, stripped: Sequence[str], file: str
) -> Marked | None:
    model = source.clone()
    free_masks(model, rows)
    for node in dropouts(model):
        if node.name in stripped or rate_of(node) == 0:
            remove(node)
        elif node.graph is not model.graph or (rate_of(node) or 1) == 1:
            raise UncertaintyUnavailableError(
                f"Dropout {node.name} lies in a subgraph, or has no constant ratio below 1. "
                f"Export with --strip {node.name} for the smaller spread of the other sites."
            )
    if not dropouts(model):
        return None
    free_batch(model, plain.inputs, rows)
    model = _upgraded(model)
    passes.ShapeInferencePass(strict_mode=False)(model)
    dynamic = any(isinstance(n, str) and n != BATCH for s in plain.inputs for n in s.shape)
    shapes = _shape_reader(model)
    nodes = dropouts(model)
    sites = [_site(node, file) for node in nodes]
    replay = _replay(model, shapes, list(plain.trials[0].expected))
    for index, (node, shape) in enumerate(zip(nodes, shapes(plain.trials[0].inputs), strict=True)):
        known = getattr(node.inputs[0], "shape", None) or [None] * len(shape)
        axes = [int(dynamic and not isinstance(n, int) and str(n) != BATCH) for n in known]
        size = new_node("Shape", node.inputs[:1])
        attributes: dict[str, Any] = {"site": index, "dynamic": axes or [0]}
        marker = ir.node(MARKER[1], size.outputs, attributes, domain=MARKER[0])
        model.graph.insert_before(node, [size, marker])
        multiply(node, marker.outputs[0])
    passes.NameFixPass()(model)
    return Marked(model, sites, {site.name: 1.0 for site in sites}, replay)


def _site(node: ir.Node, file: str) -> Site:
    rate = rate_of(node) or 0
    noise = Noise(law="bernoulli", a=0, b=1 / (1 - rate), rate=rate)
    return Site(name=str(node.name), operator="dropout", source=file, noise=noise)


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
    for node in dropouts(twin):
        twin.graph.append(size := new_node("Shape", node.inputs[:1]))
        twin.graph.outputs.append(size.outputs[0])
    for node in dropouts(twin):
        remove(node)
    session = open_session(passes.NameFixPass()(twin).model, optimize=False)
    return lambda arrays: [shape.tolist() for shape in session.run(arrays)]


def _replay(
    model: ir.Model, shapes: Shapes, outputs: list[str]
) -> Callable[[Arrays, Given], Arrays]:
    """The file with each mask as a plain input: no paths, no gathers, no tables."""
    twin = model.clone()
    names = [str(node.name) for node in dropouts(twin)]
    for name, node in zip(names, dropouts(twin), strict=True):
        twin.graph.inputs.append(mask := ir.val(f"{name}.given", ir.DataType.FLOAT))
        multiply(node, mask)
    session = open_session(passes.NameFixPass()(twin).model, optimize=False)

    def replay(arrays: Arrays, given: Given) -> Arrays:
        pairs = zip(names, shapes(arrays), strict=True)
        masks = {f"{name}.given": given(name, shape) for name, shape in pairs}
        return dict(zip(outputs, session.run(arrays | masks), strict=True))

    return replay
