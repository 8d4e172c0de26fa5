"""A torch module as the origin of a bundle: probe it, then capture it in each mode."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from ...errors import ExportError, StochasticModelError, UncertaintyUnavailableError
from ...runtime.bundle.manifest import Check, Site, TensorSpec
from ...runtime.rows import Arrays
from ..graph.editing import is_marker
from ..graph.plain import make_plain
from ..reference.comparison import Comparison
from ..reference.origin import Given, Marked, Plain, UnknownSiteError
from ..reference.trials import Trials
from .capture.size_guards import cross_guards, refusal
from .capture.tracing import capture
from .probe.eval_mode import EvalMode
from .probe.fast_path import match_fast_path
from .probe.lookups import with_ranges
from .probe.probe import Probe
from .probe.replay import replay
from .probe.sites import Sites, find_sites
from .run.draws import Draw, listing
from .run.locations import users_line
from .run.network import Network
from .run.policy import EVERY_READ, Policy
from .run.private_copy import all_modules
from .run.training_mode import answering_reads, enter_training

_DROPOUT = (
    *(nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d),
    *(nn.AlphaDropout, nn.FeatureAlphaDropout),
)


class TorchOrigin:
    reference = "torch"
    rate_hint = "Build the model with the rates that it was trained with."

    def __init__(
        self,
        network: Network,
        inputs: Sequence[TensorSpec],
        limits: Mapping[str, int],
        strip: Sequence[str],
    ) -> None:
        self.stripped: list[str] = []
        self.notes: list[str] = []
        self.given: Mapping[str, Any]
        self.example, self.given = network.example, network.given
        self._inputs, self._limits = inputs, limits
        # Not twice: a `train()` of the user's own may rescale weights each time it is called.
        if any(module.training for module in network.model.modules()):
            network.model.eval()
        self._probe = Probe(network)
        self._eval = EvalMode(self._probe, strip)
        # The policy under which the model, in the mode that it is in, is the plain network.
        self._calm = Policy()

    def plain(self) -> Plain:
        probe, reference = self._probe, self._eval
        maker = Trials(probe.network.example, self._inputs, self._limits, reference)
        trials = maker.standard()
        self._calm = reference.policy
        measured: dict[int, dict[str, float]] = {}

        def rounding(inputs: Arrays | None) -> dict[str, float]:
            """Trials live as long as the comparison, so their identity names them."""
            inputs = inputs or trials[0].inputs
            if id(inputs) not in measured:
                measured[id(inputs)] = probe.rounding(inputs, self._calm)
            return measured[id(inputs)]

        comparison = Comparison([trial.expected for trial in trials], rounding)
        reference.require_repeatable(trials, comparison)
        reference.require_steady_axes(trials)
        if match_fast_path(probe, self._calm, self._inputs, trials, comparison):
            trials = [replace(trial, expected=reference(trial.inputs)) for trial in trials]

        example = trials[0]
        inputs = tuple(with_ranges(spec, reference.ranges) for spec in self._inputs)
        captured = capture(probe, reference.policy, example.inputs, inputs)
        markers = filter(is_marker, captured.model.graph.all_nodes())
        if draws := [captured.draws[node.attributes["site"].as_int()] for node in markers]:
            raise StochasticModelError(
                f"The model is random in eval mode on a path that the example does not take:\n"
                f"{listing(draws)}\nDraw only under `if self.training:`."
            )
        make_plain(captured.model)
        crossings, limits = cross_guards(captured.guards, maker, example, self._limits)
        self.stripped = list(reference.stripped.values())
        return Plain(
            model=captured.model,
            inputs=inputs,
            limits=limits,
            trials=[*trials, *(trial for _, trial in crossings)],
            refusals={
                index: partial(refusal, *crossing)
                for index, crossing in enumerate(crossings, len(trials))
            },
            comparison=comparison,
            checks=[Check(name="no draw or state reaches an output in eval mode", status="passed")],
        )

    def marked(self, plain: Plain) -> Marked | None:
        probe, example = self._probe, plain.trials[0]
        try:
            enter_training(probe.network.model)
        except Exception as error:
            raise _fails_in_training(error) from error
        probe.remember()
        self._calm = replace(self._calm, pinned=EVERY_READ)
        self._note_idle_dropout()
        with self._unless_the_model_fails(example.inputs):
            sites = find_sites(
                probe, example, plain.comparison, self._eval.policy, self._eval.unmatched
            )
        self.stripped += sites.stripped
        if not sites.draws:
            return None
        try:
            captured = capture(probe, sites.policy, example.inputs, plain.inputs)
        except ExportError as error:
            raise UncertaintyUnavailableError(f"In training mode: {error}") from error
        markers = filter(is_marker, captured.model.graph)
        live = [captured.draws[node.attributes["site"].as_int()] for node in markers]
        if odd := list(set(live) ^ set(sites.draws.values())):
            raise UncertaintyUnavailableError(
                f"These sites are not drawn alike when run and when traced:\n{listing(odd)}\n"
                "Export with --strip SITE to sample the other sites alone."
            )
        places = {name: place for place, name in sites.names.items()}

        def reference(arrays: Arrays, given: Given) -> Arrays:
            with self._unless_the_model_fails(arrays):
                return replay(probe, sites, arrays, lambda at, size: given(sites.names[at], size))

        neutrals = {name: sites.neutrals.get(place) for name, place in places.items()}
        check = Check(
            name="training mode with its sites held is the plain network",
            status="passed" if sites.neutral_in_torch else "not run",
            detail="" if sites.neutral_in_torch else "a site has no value to be held at",
        )
        described = [_describe(draw, sites) for draw in captured.draws]
        return Marked(captured.model, described, neutrals, reference, [check])

    @contextmanager
    def _unless_the_model_fails(self, arrays: Arrays) -> Iterator[None]:
        """An error is the model's only if training mode also fails with our rewriting away."""
        try:
            yield
        except UnknownSiteError, UncertaintyUnavailableError:
            raise
        except Exception:
            try:
                with answering_reads(frozenset()):
                    self._probe.call(arrays)
            except Exception as error:
                raise _fails_in_training(error) from error
            raise

    def _note_idle_dropout(self) -> None:
        idle = [
            path
            for path, module in all_modules(self._probe.network.model)
            if isinstance(module, _DROPOUT) and module.p and not module.training
        ]
        if idle:
            self.notes.append(f"train() leaves these off, so they are no sites: {', '.join(idle)}.")


def _fails_in_training(error: Exception) -> UncertaintyUnavailableError:
    return UncertaintyUnavailableError(
        f"The model fails in training mode: {type(error).__name__}: {error}{users_line(error)}"
    )


def _describe(draw: Draw, sites: Sites) -> Site:
    assert draw.noise is not None
    operator = "skip" if draw.place in sites.policy.skips else draw.operator
    name = sites.names.get(draw.place, draw.place.full_name)
    return Site(name=name, operator=operator, source=draw.place.source, noise=draw.noise)
