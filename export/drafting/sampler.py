"""Add the sampler to a draft, or the reason why there is none."""

from ...errors import ExportError, UncertaintyUnavailableError
from ...runtime.bundle.folder import SAMPLER
from ...runtime.bundle.manifest import Check, Sampler
from ..draft import Draft
from ..graph.editing import serialise, tidy
from ..options import SamplingOptions
from ..reference.original import Marked, Original, UnknownSiteError
from ..sampler.builder import build_sampler
from ..sampler.layout import measure
from ..sampler.site_shapes import place_sites
from ..verify.plain import require_clean
from ..verify.sampler import verify_sampler


def add_sampler(draft: Draft, original: Original, sampling: SamplingOptions) -> Draft:
    if not sampling.wanted:
        return _without_sampler(draft, original, "The bundle was exported with --no-uncertainty.")
    try:
        found = original.mark_sites()
        stripped = (*draft.manifest.stripped, *found.stripped)
        draft = draft.with_fields(stripped=stripped).with_notes(*found.notes)
        if found.marked:
            return _with_sampler(draft, original, found.marked)
    except UncertaintyUnavailableError as error:
        return _without_sampler(draft, original, str(error))
    except UnknownSiteError, OSError:
        raise
    except Exception as error:
        raise ExportError(
            f"dropserve failed while it built the sampler: {type(error).__name__}: {error}\n"
            "Please report that. Export with --no-uncertainty to get the plain network alone."
        ) from error
    hint = sampling.rate_hint or original.rate_hint
    idle = f"no dropout or stochastic depth acts in training mode. {hint}"
    cause = "every site was stripped." if stripped else idle
    return _without_sampler(draft, original, f"Nothing can be sampled: {cause}")


def _with_sampler(draft: Draft, original: Original, marked: Marked) -> Draft:
    if not draft.manifest.sampled_outputs:
        raise UncertaintyUnavailableError("No output is floating point. Return the logits too.")
    plain, model = original.plain, marked.model.clone()
    example = plain.trials[0]
    layout = measure(model, plain.inputs, example.inputs, coupled=not draft.manifest.batchable)
    placed = place_sites(model.graph, layout, marked.sites)
    build_sampler(model.graph, layout, placed, plain.inputs)
    tidy(model, list(example.expected))
    files = serialise(model, SAMPLER)
    try:
        clean = require_clean(SAMPLER, files)
    except ExportError as error:
        raise UncertaintyUnavailableError(f"In training mode: {error}") from error
    sites = tuple(one.site for one in placed.values())
    slowest = Sampler(sites=sites, mode="single")
    manifest = draft.with_fields(sampler=slowest).manifest
    sampler, checks = verify_sampler(
        files, manifest, plain, marked, list(placed.values()), original.name
    )
    draft = draft.with_files(files).with_fields(sampler=sampler)
    return draft.with_checks(*marked.checks, clean, *checks)


def _without_sampler(draft: Draft, original: Original, reason: str) -> Draft:
    skipped = Check(name=f"{SAMPLER} matches {original.name}", status="not run")
    return draft.with_fields(no_sampler_reason=reason).with_checks(skipped)
