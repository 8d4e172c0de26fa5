"""Call a network under a policy. The probe and the capture both run it this way."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from ....models.depth import computing_every_branch
from .draws import Draw
from .locations import Place, Places
from .means import HeldAtMeans
from .network import Network
from .policy import ModuleCall, Policy, Read
from .private_copy import PATH, all_modules
from .rewriter import NoiseSupplier, Rewriter
from .training_mode import answering_reads

# Whether the caller has torch's fast path for attention on, which `plain_torch` hides.
CALLER_FUSES = ContextVar("caller_fuses", default=True)


@dataclass
class Run:
    outputs: dict[str, Tensor] = field(default_factory=dict)
    reads: list[Read] = field(default_factory=list)
    asked: dict[Place, Draw] = field(default_factory=dict)
    split: set[Place] = field(default_factory=set)
    # Every call of a module as it begins, with the calls that it is inside.
    calls: list[tuple[ModuleCall, tuple[ModuleCall, ...]]] = field(default_factory=list)
    # The draws, and the paths of those calls, in the order in which they came.
    steps: list[Place | str] = field(default_factory=list)


def run(
    network: Network,
    tensors: Sequence[Tensor],
    policy: Policy,
    source: NoiseSupplier,
    places: Places,
    on_escape: Callable[[list[Tensor]], None] = lambda tensors: None,
) -> Run:
    result = Run(steps=places.steps)
    with ExitStack() as stack:
        if means := {place: m for place, m in policy.means.items() if place in policy.held}:
            source = stack.enter_context(HeldAtMeans(means)).before(source)
            policy = replace(
                policy, held={p: at for p, at in policy.held.items() if p not in means}
            )
        rewriter = Rewriter(places, source, policy, on_escape)
        reads = stack.enter_context(answering_reads(policy.pinned))
        stack.enter_context(computing_every_branch())
        if policy.answers:
            stack.enter_context(_following_calls(network.model, policy, rewriter, result))
        with rewriter:
            result.outputs = network.forward(*tensors)
    result.reads = list(reads)
    result.asked = {place: draw for place, (draw, _) in rewriter.asked.items()}
    result.split = rewriter.split
    return result


@contextmanager
def _following_calls(
    model: nn.Module, policy: Policy, rewriter: Rewriter, result: Run
) -> Iterator[None]:
    """Record the calls, and apply each skip's gate to the call that it stands for."""
    counts: Counter[str] = Counter()
    open_calls: list[ModuleCall] = []

    def before(module: nn.Module, args: Any) -> None:
        path = vars(module)[PATH]
        counts[path] += 1
        result.steps.append(path)
        result.calls.append(((path, counts[path]), tuple(open_calls)))
        open_calls.append((path, counts[path]))

    def after(module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        call = open_calls.pop()
        for place, skip in policy.skips.items():
            if call in skip.calls:
                noise = rewriter.asked[place][1]
                kept = noise if policy.answers[place] == "b" else 1 - noise
                given = next(v for v in (*args, *kwargs.values()) if isinstance(v, Tensor))
                output = _gated(output, kept, given if skip.gives == "input" else None)
        return output

    with ExitStack() as hooks:
        for _, module in all_modules(model):
            if PATH in vars(module):
                hooks.enter_context(module.register_forward_pre_hook(before))
                hooks.enter_context(module.register_forward_hook(after, with_kwargs=True))
        yield


def _gated(output: Any, kept: Tensor, otherwise: Tensor | None) -> Any:
    if isinstance(output, tuple | list):
        return _gated(output[0], kept, otherwise), *output[1:]
    return output * kept if otherwise is None else output * kept + otherwise * (1 - kept)


@contextmanager
def plain_torch() -> Iterator[None]:
    """No gradients, and no compiler or fused path to hide operators. The caller's seed is kept."""
    fused = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with (
            CALLER_FUSES.set(fused),
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            torch.compiler.set_stance("force_eager"),
            torch.random.fork_rng(devices=[]),
        ):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fused)
