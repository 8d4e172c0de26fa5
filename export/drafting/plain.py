"""The first draft: the plain graph, verified, with what describes its inputs and outputs."""

from dataclasses import replace

from ...runtime.bundle.folder import PLAIN
from ...runtime.bundle.manifest import Manifest, Preprocessing
from ..draft import Draft
from ..graph.editing import serialise
from ..interface.columns import name_columns
from ..interface.outputs import Meaning, describe_outputs
from ..interface.transforms import read_transform, require_fit, summary
from ..interface.variances import of_distributions
from ..options import InterfaceOptions
from ..reference.original import Original
from ..verify.plain import (
    match_reference,
    open_plain,
    require_clean,
    rows_are_independent,
    witness_file,
)


def draft_plain(original: Original, meaning: Meaning) -> Draft:
    plain = original.plain
    files = serialise(plain.model, PLAIN)
    clean = require_clean(PLAIN, files)
    session = open_plain(files)
    matches, difference = match_reference(plain, session, original.name)
    variances = (*of_distributions(original.distributions), *meaning.variances)
    outputs = describe_outputs(
        plain.model.graph, plain.trials, replace(meaning, variances=variances)
    )
    manifest = Manifest(
        inputs=plain.inputs,
        outputs=tuple(outputs),
        limits=plain.limits,
        batchable=rows_are_independent(plain, session, outputs),
        checks=(*plain.checks, clean, matches),
        stripped=original.stripped,
    )
    files |= witness_file(session, manifest, plain.trials[0])
    return Draft(manifest, files, difference, original.notes)


def add_raw_inputs(draft: Draft, original: Original, interface: InterfaceOptions) -> Draft:
    """Record how named columns, texts or images become the graph's inputs."""
    inputs, record = draft.manifest.inputs, interface.preprocessing
    columns = name_columns(interface.columns, inputs, original.given, interface.input_scaler)
    if record is not None and not isinstance(record, Preprocessing):
        record = read_transform(record, inputs)
        draft = draft.with_notes(summary(record, "your transform"))
    elif record and record.kind == "image":
        require_fit(record, inputs)
    return draft.with_fields(columns=columns, preprocessing=record)
