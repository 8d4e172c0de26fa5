"""A torch module in training mode: find its sites, and capture it with a marker for each."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import nn

from ...errors import ExportError, UncertaintyUnavailableError
from ...runtime.bundle.manifest import Check, Site
from ...runtime.rows import Arrays
from ..graph.editing import is_marker
from ..reference.original import Given, Marked, Marking, Plain, UnknownSiteError
from .capture.tracing import capture
from .probe.holding import Holds
from .probe.probe import Probe
from .probe.replay import replay
from .probe.sites import Sites, find_sites
from .probe.skips import skipped_draws
from .run.draws import Draw, listing, some_of
from .run.locations import matching, users_line
from .run.private_copy import all_modules
from .run.training_mode import answering_reads, enter_training

_DROPOUT = (
    *(nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d),
    *(nn.AlphaDropout, nn.FeatureAlphaDropout),
)


def mark_sites(plain_probe: Probe, plain: Plain, holds: Holds, always_on: Sequence[str]) -> Marking:
    probe, example = plain_probe.fork(), plain.trials[0]
    try:
        enter_training(probe.network.model)
    except Exception as error:
        raise _fails_in_training(error) from error
    probe.remember()
    notes = _idle_dropout(probe.network.model)
    with _unless_the_model_fails(probe, example.inputs):
        sites = find_sites(probe, example, plain.comparison, holds)
    for pattern in always_on:
        if not matching(pattern, sites.names):
            raise UnknownSiteError(pattern, sites.names.values(), "--always-on")
    notes += _beyond_always_on(sites, holds)
    marked = _marked(probe, plain, sites) if sites.draws else None
    return Marking(marked, tuple(sites.stripped), notes)


def _marked(probe: Probe, plain: Plain, sites: Sites) -> Marked:
    try:
        captured = capture(probe, sites.policy, plain.trials[0].inputs, plain.inputs)
    except ExportError as error:
        raise UncertaintyUnavailableError(f"In training mode: {error}") from error
    markers = filter(is_marker, captured.model.graph)
    live = [captured.draws[node.attributes["site"].as_int()] for node in markers]
    if odd := list(set(live) ^ set(sites.draws.values())):
        raise UncertaintyUnavailableError(
            f"These sites are not drawn alike when run and when traced:\n{listing(odd)}\n"
            "Export with --strip SITE for the smaller spread of the other sites."
        )
    places = {name: place for place, name in sites.names.items()}
    skipped = skipped_draws(probe, plain.trials[0].inputs, sites.policy)

    def reference(arrays: Arrays, given: Given) -> Arrays:
        with _unless_the_model_fails(probe, arrays):
            return replay(
                probe, sites, skipped, arrays, lambda at, size: given(sites.names[at], size)
            )

    neutrals = {name: sites.neutrals.get(place) for name, place in places.items()}
    check = Check(
        name="training mode without its noise matches eval mode",
        status="passed" if sites.neutral_in_torch else "not run",
        detail="" if sites.neutral_in_torch else "a site has no noise-free value",
    )
    described = [_describe(draw, sites) for draw in captured.draws]
    return Marked(captured.model, described, neutrals, reference, [check])


@contextmanager
def _unless_the_model_fails(probe: Probe, arrays: Arrays) -> Iterator[None]:
    """An error is the model's only if training mode also fails with our rewriting away."""
    try:
        yield
    except UnknownSiteError, UncertaintyUnavailableError:
        raise
    except Exception:
        try:
            with answering_reads(frozenset()):
                probe.call(arrays)
        except Exception as error:
            raise _fails_in_training(error) from error
        raise


def _idle_dropout(model: nn.Module) -> tuple[str, ...]:
    idle = ", ".join(
        path
        for path, module in all_modules(model)
        if isinstance(module, _DROPOUT) and module.p and not module.training
    )
    return (f"train() leaves these off, so they are no sites: {idle}.",) if idle else ()


def _beyond_always_on(sites: Sites, holds: Holds) -> tuple[str, ...]:
    """The user's own samples, which come from eval mode, lack these."""
    others = [sites.names[p] for p, draw in sites.draws.items() if draw not in holds.always_on]
    if not (holds.always_on and others):
        return ()
    return (
        f"Sampled too, though only training mode draws them: {some_of(others)}. "
        "--strip them for the smaller spread of eval mode's own draws.",
    )


def _fails_in_training(error: Exception) -> UncertaintyUnavailableError:
    return UncertaintyUnavailableError(
        f"The model fails in training mode: {type(error).__name__}: {error}{users_line(error)}"
    )


def _describe(draw: Draw, sites: Sites) -> Site:
    assert draw.noise is not None
    operator = "skip" if draw.place in sites.policy.skips else draw.operator
    name = sites.names.get(draw.place, draw.place.full_name)
    return Site(name=name, operator=operator, source=draw.place.users_source, noise=draw.noise)
