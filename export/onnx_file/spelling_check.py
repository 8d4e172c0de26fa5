"""Hold the rewritten dropouts to those that the file spells out, with the same units dropped."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from ...errors import ExportError
from ...runtime.bundle.manifest import Check, TensorSpec
from ...runtime.rows import Arrays
from ..graph.editing import new_constant, new_node
from ..reference.comparison import Comparison
from .dropout_nodes import dropouts, remove, replace_node
from .foreign_interface import reference_of
from .loading import LoadedFile
from .masks import ones_like


def match_spellings(
    loaded: LoadedFile, specs: Sequence[TensorSpec], rows: int | None, inputs: Arrays
) -> list[Check]:
    if not loaded.spellings:
        return []
    theirs, ours = loaded.spelled.clone(), loaded.model.clone()
    draws, masks = ({node.name: node for node in one.graph} for one in (theirs, ours))
    for seed, (name, one) in enumerate(loaded.spellings.items()):
        _toss(draws[name], seed, one.rate, one.dropping, one.keeping)
        _toss(masks[name], seed, one.rate, 0, 1 / (1 - one.rate))
    answers = []
    for model in theirs, ours:
        for node in dropouts(model):
            remove(node)
        answers.append(reference_of(passes.NameFixPass()(model).model, specs, rows)(inputs))
    if fault := Comparison(answers[:1]).mismatch(answers[1], answers[0]):
        raise ExportError(
            f"The file's dropout is not what we read it as: {fault}. Please report that, and give "
            "dropserve the torch model."
        )
    return [Check(name="the sites drop as the file's own draws do", status="passed")]


def _toss(node: ir.Node, seed: int, rate: float, dropped: float, kept: float) -> None:
    """Put those two values in the node's place, where the seed says."""
    graph, kind = node.graph, node.outputs[0].dtype or ir.DataType.FLOAT
    assert graph is not None

    def then(op_type: str, value: ir.Value, *numbers: float, **attributes: float) -> ir.Value:
        constants = [new_constant(graph, np.float32(number)) for number in numbers]
        graph.insert_before(node, step := new_node(op_type, [value, *constants], **attributes))
        return step.outputs[0]

    draw = then("RandomUniformLike", ones_like(node), seed=float(seed))
    keeps = then("Floor", then("Add", draw, 1 - rate))
    replace_node(
        node, then("Cast", then("Add", then("Mul", keeps, kept - dropped), dropped), to=kind)
    )
