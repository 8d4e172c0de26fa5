"""Open someone else's ONNX file as a graph in which only `Dropout` nodes draw."""

from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes import common as passes

from ...errors import ExportError, StochasticModelError
from ...runtime.check.graph_check import check
from .batch_norms import freeze_batch_norms
from .masks import rewrite
from .spelled_dropout import DRAWS, NotDropoutError, Spelling, read_spelling

_MENDED = ("Dropout", "BatchNormalization", *DRAWS)
_MOST_NAMED = 12


@dataclass(frozen=True)
class LoadedFile:
    model: ir.Model
    # By name: the dropouts that the file spells out. And the graph as it was with them.
    spellings: dict[str, Spelling]
    spelled: ir.Model
    notes: tuple[str, ...]


def load_file(path: Path) -> LoadedFile:
    if faults := [finding for finding in check(path).findings if finding.operator not in _MENDED]:
        kind = StochasticModelError if any(f.kind == "random" for f in faults) else ExportError
        raise kind(_refusal(path, [*map(str, faults)]))
    model = ir.load(path)
    ir.external_data.load_to_model(model)
    model.ir_version = max(model.ir_version, 8)
    for step in (passes.InlinePass, passes.RemoveInitializersFromInputsPass):
        step()(model)
    # First, since removing unused outputs would take a node out of training mode unseen.
    frozen = freeze_batch_norms(model)
    _clear(model)
    draws = [node for node in model.graph.all_nodes() if not node.domain and node.op_type in DRAWS]
    if draws:
        # For the type of each product.
        passes.ShapeInferencePass(check_type=False, strict_mode=False)(model)
    spelled, spellings, others = model.clone() if draws else model, {}, []
    for draw in draws:
        try:
            if draw.graph is not model.graph:
                raise NotDropoutError("it lies in a subgraph")
            spellings[str(draw.name)] = spelling = read_spelling(draw)
        except NotDropoutError as reason:
            others.append(f"{draw.op_type} {draw.name} is not dropout that we can read: {reason}")
        else:
            rewrite(spelling, model.opset_imports[""])
    if others:
        raise StochasticModelError(_refusal(path, others))
    _clear(model)
    return LoadedFile(model, spellings, spelled, (_frozen_note(frozen),) if frozen else ())


def _clear(model: ir.Model) -> None:
    passes.RemoveUnusedNodesPass()(model)
    passes.NameFixPass()(model)


def _refusal(path: Path, faults: list[str]) -> str:
    return (
        f"{path} holds more than dropout that we cannot remove:\n"
        + "".join(f"  {fault}\n" for fault in faults[:_MOST_NAMED])
        + "Export the model again in eval mode, or give dropserve the torch model."
    )


def _frozen_note(names: list[str]) -> str:
    more = f", and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return (
        "Batch normalisation was in training mode, and is now frozen at its stored statistics: "
        f"{', '.join(names[:_MOST_NAMED])}{more}."
    )
