"""Lower a verified fp32 bundle to fp16 or int8, and refuse it unless it still agrees."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import get_args

import onnx_ir as ir
from onnx_ir.passes import common as passes

from ...errors import ExportError
from ...runtime.bundle.folder import PLAIN, SAMPLER, Bundle
from ...runtime.bundle.manifest import Check, Manifest, Precision
from ...runtime.bundle.onnx_file import weights_name
from ...runtime.engine.device import CPU
from ...runtime.engine.self_test import WITNESS
from ...runtime.model import Model
from ...runtime.rows import Arrays
from ..draft import Draft
from ..graph.editing import serialise, tidy, upgraded
from ..reference.original import Original
from ..verify.plain import open_plain, require_clean, witness_file
from .check import Judge
from .examples import FEWEST_ROWS, distinct_rows, noisy_feeds, split_examples
from .fp16 import choose_fp16, rounding_twin, to_fp16
from .int8 import choose_int8, to_int8
from .ranges import measure_ranges
from .weighted_layers import is_layer

MAX_CHANGE = 0.05

NEEDS_EXAMPLES = (
    f"int8 takes each layer's range from real inputs, and clips whatever lies outside it. Pass at "
    f"least {FEWEST_ROWS} different rows of real data, and better a few hundred, with --example "
    "FILE (the example in Python). fp16 needs none."
)


@dataclass(frozen=True)
class PrecisionGoal:
    precision: Precision
    max_change: float

    def __post_init__(self) -> None:
        if self.precision not in (known := get_args(Precision)):
            raise ExportError(f"Unknown precision {self.precision!r}. Use {', '.join(known)}.")
        if not 0 < self.max_change < 1:
            raise ExportError("--max-change is a share between 0 and 1: write 5% as 0.05.")


def lower(draft: Draft, original: Original, target: PrecisionGoal) -> Draft:
    """The draft with its graphs converted, and what was measured among its checks."""
    if target.precision == "fp32":
        return draft
    manifest, example, trials = draft.manifest, original.example, original.plain.trials
    if target.precision == "int8" and len(distinct_rows(example, manifest.inputs)) < FEWEST_ROWS:
        raise ExportError(NEEDS_EXAMPLES)
    examples = split_examples(example, manifest)
    # Half precision has no fitted range to leave, so it must hold on the made-up trials too.
    others = [trial.inputs for trial in trials[1:]] if target.precision == "fp16" else []
    feeds: dict[str, Iterable[Arrays]] = {PLAIN: [*examples.calibration, *others]}
    if manifest.sampler:
        feeds[SAMPLER] = noisy_feeds(examples.calibration, manifest)

    files: dict[str, bytes] = {}
    rounded: dict[str, bytes] = {}
    checks = []
    for name, inputs in feeds.items():
        model, detail = _lower_graph(draft.files, name, target.precision, inputs)
        files |= serialise(model, name)
        if target.precision == "fp16":
            rounded |= serialise(rounding_twin(model), name)
        require_clean(name, files)
        checks.append(Check(name=f"{name} in {target.precision}", status="passed", detail=detail))

    judge = Judge(
        _open(manifest, draft.files), examples, others, target.precision, target.max_change
    )
    # Both must agree, and the figures kept are the last: those under a GPU's rounding.
    verdicts = [judge.require_agreement(_open(manifest, one)) for one in (files, rounded) if one]
    draft = draft.with_fields(precision=target.precision).with_checks(*checks, *verdicts[-1])
    witness = witness_file(open_plain(files), draft.manifest, trials[0])
    outdated = {WITNESS, *feeds, *map(weights_name, feeds)}
    kept = {name: content for name, content in draft.files.items() if name not in outdated}
    return replace(draft, files=kept | files | witness)


def _lower_graph(
    files: Mapping[str, bytes], name: str, precision: Precision, feeds: Iterable[Arrays]
) -> tuple[ir.Model, str]:
    try:
        model = _read(files, name)
        outputs = [str(value.name) for value in model.graph.outputs]
        ranges = measure_ranges(model, feeds)
        nodes = (choose_int8 if precision == "int8" else choose_fp16)(model.graph, ranges)
        if not (layers := sum(map(is_layer, nodes))):
            raise ExportError(
                f"No layer of {name} suits {precision}: see docs/reference/precision.md. "
                "Export it in fp32."
            )
        lowered = to_int8(model, ranges, nodes) if precision == "int8" else to_fp16(model, nodes)
        lowered.graph.sort()
        tidy(lowered, outputs)
    except ExportError:
        raise
    except Exception as error:
        raise ExportError(
            f"ONNX Runtime cannot convert {name} to {precision}: {error}\nExport it in fp32."
        ) from error
    return lowered, f"{layers} of {sum(map(is_layer, model.graph))} layers"


def _read(files: Mapping[str, bytes], name: str) -> ir.Model:
    """The graph with a type for each value and a name for each node, which the tools go by."""
    with TemporaryDirectory() as folder:
        for part in files.keys() & {name, weights_name(name)}:
            Path(folder, part).write_bytes(files[part])
        model = upgraded(ir.external_data.load_to_model(ir.load(Path(folder, name))))
    passes.LiftConstantsToInitializersPass()(model)
    passes.NameFixPass()(model)
    return passes.ShapeInferencePass(strict_mode=False)(model).model


def _open(manifest: Manifest, files: Mapping[str, bytes]) -> Model:
    try:
        model = Model(Bundle(manifest, dict(files), ""), CPU)
        if manifest.sampler:
            model.monte_carlo()
    except Exception as error:
        raise ExportError(
            f"ONNX Runtime cannot load the converted graph: {error}\nExport it in fp32."
        ) from error
    return model
