"""A torch module as the original of a bundle: prove its eval mode fixed, and capture that."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from torch import nn

from ...errors import StochasticModelError
from ...runtime.bundle.manifest import Check, TensorSpec
from ...runtime.rows import Arrays
from ..graph.editing import is_marker, tidy
from ..graph.plain import make_plain
from ..interface.scalers import read_scaler, require_scalable
from ..interface.specs import describe_inputs, example_for
from ..options import InterfaceOptions, SamplingOptions
from ..reference.comparison import Comparison
from ..reference.original import Original, Plain
from ..reference.trials import Trial, Trials
from .capture.size_guards import cross_guards, refusal
from .capture.tracing import capture
from .marking import mark_sites
from .probe.eval_mode import EvalMode
from .probe.fast_path import match_fast_path
from .probe.lookups import with_ranges
from .probe.probe import Probe
from .run.draws import listing, some_of
from .run.network import Network
from .run.policy import Policy
from .run.private_copy import private_copy
from .run.wrappers import one_sample_per_call


def read_torch(
    model: nn.Module, interface: InterfaceOptions, sampling: SamplingOptions
) -> Original:
    network, inputs = _network(model, interface)
    notes = one_sample_per_call(network.model)
    probe = Probe(network)
    reference = EvalMode(probe, sampling.strip, sampling.always_on)
    plain = _plain(probe, reference, inputs, interface.limits)
    holds = reference.holds
    if holds.always_on:
        notes.append(
            f"Always on, and set to its mean for predictions: {some_of(holds.always_on.values())}."
        )
    return Original(
        name="torch",
        plain=plain,
        example=network.example,
        given=network.given,
        stripped=holds.stripped,
        mark_sites=partial(mark_sites, probe, plain, holds, sampling.always_on),
        rate_hint="Build the model with the rates that it was trained with.",
        distributions=network.distributions,
        notes=tuple(notes),
    )


def _network(model: nn.Module, interface: InterfaceOptions) -> tuple[Network, Sequence[TensorSpec]]:
    """A private copy in eval mode, between its scalers; and its inputs."""
    before = read_scaler(interface.input_scaler, "input_scaler")
    after = read_scaler(interface.target_scaler, "target_scaler")
    example, specs = interface.example, interface.specs
    if example is None and specs:
        example = example_for(specs, interface.limits)
    network = Network(
        private_copy(model), example, [s.name for s in specs], (before, after), interface.variances
    )
    inputs = describe_inputs(network.example, specs)
    if before:
        require_scalable(inputs, before)
    # Not twice: a `train()` of the user's own may rescale weights each time it is called.
    if any(module.training for module in network.model.modules()):
        network.model.eval()
    network.find_packing(inputs)
    return network, inputs


def _plain(
    probe: Probe, reference: EvalMode, specs: Sequence[TensorSpec], limits: Mapping[str, int]
) -> Plain:
    maker = Trials(probe.network.example, specs, limits, reference)
    trials = maker.standard()
    comparison = _comparison(probe, reference.policy, trials)
    reference.require_repeatable(trials, comparison)
    reference.require_steady_axes(trials)
    if match_fast_path(probe, reference.policy, specs, trials, comparison):
        trials = [replace(trial, expected=reference(trial.inputs)) for trial in trials]

    example = trials[0]
    inputs = tuple(with_ranges(spec, reference.ranges) for spec in specs)
    captured = capture(probe, reference.policy, example.inputs, inputs)
    markers = filter(is_marker, captured.model.graph.all_nodes())
    if draws := [captured.draws[node.attributes["site"].as_int()] for node in markers]:
        raise StochasticModelError(
            f"The model is random in eval mode on a path that the example does not take:\n"
            f"{listing(draws)}\nDraw only under `if self.training:`."
        )
    make_plain(captured.model)
    tidy(captured.model, list(example.expected))
    crossings, limits = cross_guards(captured.guards, maker, example, limits)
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


def _comparison(probe: Probe, policy: Policy, trials: Sequence[Trial]) -> Comparison:
    measured: dict[int, dict[str, float]] = {}

    def rounding(inputs: Arrays | None) -> dict[str, float]:
        """Trials live as long as the comparison, so their identity names them."""
        inputs = inputs or trials[0].inputs
        if id(inputs) not in measured:
            measured[id(inputs)] = probe.rounding(inputs, policy)
        return measured[id(inputs)]

    return Comparison([trial.expected for trial in trials], rounding)
