"""Run torch's own layers on given noise: the reference for the sampler graph.

Only the primitive draws are replaced, so this shares no logic with the rewriting that it checks.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ....runtime.rows import Arrays
from ..run.draws import Draw
from ..run.forward import run
from ..run.locations import Place, Places
from ..run.training_mode import answering_reads
from .probe import Probe, to_arrays
from .sites import Sites
from .taint import arguments_of, is_draw

# A site's noise, for a draw of that shape.
type AtPlace = Callable[[Place, Sequence[int]], np.ndarray]


def replay(probe: Probe, sites: Sites, arrays: Arrays, given: AtPlace) -> Arrays:
    network, policy = probe.network, sites.policy
    tensors = network.tensors(arrays)

    def source(draw: Draw, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        if sites.draws.get(draw.place) != draw:
            return torch.zeros(shape, dtype=dtype)
        return torch.tensor(given(draw.place, shape), dtype=dtype)

    try:
        if policy.held:
            # Torch cannot be made to draw a mean, so stripped sites need the rewriting.
            answers = {p: answer for p, answer in policy.answers.items() if p not in sites.draws}
            skips = {p: skip for p, skip in policy.skips.items() if p in answers}
            real_ifs = replace(policy, answers=answers, skips=skips)
            return to_arrays(run(network, tensors, real_ifs, source, Places()).outputs)
        with answering_reads(policy.pinned), _Injector(sites.draws, given):
            return to_arrays(network(*tensors))
    finally:
        probe.state.restore()


class _Injector(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, draws: dict[Place, Draw], given: AtPlace) -> None:
        super().__init__()
        self._draws, self._given, self._places = draws, given, Places()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in getattr(func, "tags", ()):
            return func(*args, **kwargs)
        arguments = arguments_of(func, args, kwargs)
        draw = self._draws.get(self._places.next()) if is_draw(func, arguments) else None
        if draw is None:
            return func(*args, **kwargs)
        first = args[0].clone() if isinstance(args[0], torch.Tensor) else None
        result = func(*args, **kwargs)
        values = self._given(draw.place, result.shape)
        if draw.raw and draw.noise:
            values = np.where(values == np.float32(draw.noise.a), *draw.raw)
        noise = torch.tensor(values)
        name = func.overloadpacket.__name__
        chance = None if draw.is_toss else arguments.get("p", first)
        if name.startswith("rrelu") and first is not None:
            noise = torch.where(first > 0, first, first * noise)
        elif name.startswith("bernoulli") and isinstance(chance, torch.Tensor):
            noise = noise < chance
        elif name == "normal":
            noise = arguments["mean"] + arguments["std"] * noise
        return result.copy_(noise)
