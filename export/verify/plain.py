"""Hold the plain graph to its reference."""

from collections.abc import Mapping, Sequence

import numpy as np

from ...errors import DropserveError, ExportError, InputError, StochasticModelError
from ...runtime.bundle.folder import PLAIN
from ...runtime.bundle.manifest import BATCH, Check, Manifest, Output
from ...runtime.bundle.onnx_file import read_graph
from ...runtime.check.graph_check import check_graph
from ...runtime.engine.self_test import WITNESS, make_witness
from ...runtime.engine.session import Session
from ...runtime.rows import Arrays, take_rows
from ..interface.outputs import ends_in
from ..reference.comparison import Comparison, largest_difference
from ..reference.original import Plain
from ..reference.trials import Trial
from ..sampler.layout import measure

# ONNX Runtime's sigmoid and tanh are good to about this, however small their result.
_APPROXIMATED = 3e-7


def require_clean(name: str, files: Mapping[str, bytes]) -> Check:
    report = check_graph(files[name])
    if not report.clean:
        random = any(finding.kind == "random" for finding in report.findings)
        raise (StochasticModelError if random else ExportError)(str(report))
    return Check(name=f"{name} holds no random operator", status="passed")


def open_plain(files: Mapping[str, bytes]) -> Session:
    try:
        return Session(read_graph(files, PLAIN))
    except Exception as error:
        raise ExportError(f"ONNX Runtime cannot load the exported graph: {error}") from error


def comparison_for(plain: Plain) -> Comparison:
    """The original's tolerances, and those of ONNX Runtime's own approximations."""
    outputs = zip(plain.trials[0].expected, plain.model.graph.outputs, strict=True)
    squashed = [n for n, value in outputs if ends_in(value, "Sigmoid") or ends_in(value, "Tanh")]
    return plain.comparison.with_floors(dict.fromkeys(squashed, _APPROXIMATED))


def witness_file(session: Session, manifest: Manifest, example: Trial) -> dict[str, bytes]:
    """A known answer, by which a device is tested when the bundle is loaded."""
    witness = make_witness(session.run, manifest, example.sizes)
    return {WITNESS: witness} if witness else {}


def match_reference(plain: Plain, session: Session, reference: str) -> tuple[Check, float]:
    """The check, and the largest difference. Any mismatch refuses the export."""
    comparison = comparison_for(plain)
    largest = 0.0
    # Those whose mismatch we can explain go first.
    for index in dict.fromkeys([*plain.refusals, *range(len(plain.trials))]):
        trial = plain.trials[index]
        try:
            actual = _run(session, plain, trial.inputs)
            fault = comparison.mismatch(actual, trial.expected, trial.inputs)
        except DropserveError as error:
            fault = str(error)
        if fault and index in plain.refusals:
            raise plain.refusals[index](fault)
        if fault:
            raise ExportError(
                f"The graph does not match {reference} at {trial}: {fault}.\n"
                + _advice(trial.sizes, fault)
            )
        largest = max(largest, largest_difference(actual, trial.expected))
    sizes = {
        axis: ", ".join(map(str, sorted({trial.sizes[axis] for trial in plain.trials})))
        for axis in plain.trials[0].sizes
    }
    detail = "; ".join(f"{axis} {tried}" for axis, tried in sizes.items())
    return Check(name=f"{PLAIN} matches {reference}", status="passed", detail=detail), largest


def rows_are_independent(plain: Plain, session: Session, outputs: Sequence[Output]) -> bool:
    """By the graph's structure, which shows a rare coupling, and by running rows alone."""
    if any(output.batch_axis is None for output in outputs):
        return False
    trial = max(plain.trials[:3], key=lambda one: one.sizes[BATCH])
    comparison = comparison_for(plain)
    for row in (0, trial.sizes[BATCH] - 1):
        rows = np.array([row])
        try:
            alone = _run(session, plain, take_rows(trial.inputs, plain.inputs, rows))
        except InputError:
            return False  # Another input names the other rows, as a graph's edges do.
        if comparison.mismatch(alone, take_rows(trial.expected, outputs, rows), trial.inputs):
            return False
    layout = measure(plain.model, plain.inputs, plain.trials[0].inputs)
    return not layout.mixes_rows(plain.model.graph)


def _run(session: Session, plain: Plain, inputs: Arrays) -> Arrays:
    return dict(zip(plain.trials[0].expected, session.run(inputs), strict=True))


def _advice(sizes: Mapping[str, int], fault: str) -> str:
    if 1 in sizes.values() and "differs" not in fault:
        return "A size of one changes shapes in the model. Give each squeeze() the axis to remove."
    return (
        "Look for code that acts otherwise while it is traced, or that takes a tensor's values out "
        "of torch (item, tolist, numpy)."
    )
