"""Run torch's own layers on given noise: the reference for the sampler graph.

Only the primitive draws are replaced, so this shares no logic with the rewriting that it checks.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from ....runtime.rows import Arrays
from ..dropout.scalars import is_one_per_layer
from ..run.draws import Draw
from ..run.forward import run
from ..run.locations import Place, Places
from ..run.packing import Packing
from ..run.training_mode import answering_reads
from .probe import Probe, to_arrays
from .sites import Sites
from .taint import arguments_of, is_draw

# A site's noise, for a draw of that shape.
type AtPlace = Callable[[Place, Sequence[int]], np.ndarray]


def replay(
    probe: Probe, sites: Sites, skipped: Mapping[Place, set[Place]], arrays: Arrays, noise: AtPlace
) -> Arrays:
    """`skipped` has, for a gate, the draws that are not made when it drops."""
    network, policy, places = probe.network, sites.policy, Places()
    tensors = network.tensors(arrays)
    noise = partial(_packed_too, network.packing, noise) if network.packing else noise

    def given(place: Place, shape: Sequence[int]) -> np.ndarray:
        values = noise(place, shape)
        if place in skipped:
            kept = getattr(sites.draws[place].noise, policy.answers[place])
            if (values != np.float32(kept)).all():
                places.absent |= skipped[place]
        return values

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
            with probe.lifting(policy):
                return to_arrays(run(network, tensors, real_ifs, source, places).outputs)
        with (
            probe.lifting(policy, numbers=True),
            answering_reads(policy.pinned),
            _Injector(sites, given, places),
        ):
            return to_arrays(network(*tensors))
    finally:
        probe.state.restore()


def _packed_too(packing: Packing, given: AtPlace, place: Place, shape: Sequence[int]) -> np.ndarray:
    """Torch draws for the real steps of packed data, and the graph for the padded ones too."""
    with _disable_current_modes():
        packed = packing.places(shape[0]) if len(shape) == 2 else None
    if packed is None:
        return given(place, shape)
    return given(place, (packed[1], shape[1]))[packed[0].numpy()]


class _Injector(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, sites: Sites, given: AtPlace, places: Places) -> None:
        super().__init__()
        self._draws, self._given, self._places = sites.draws, given, places
        self._lifted = sites.policy.lifted

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in getattr(func, "tags", ()):
            return func(*args, **kwargs)
        arguments = arguments_of(func, args, kwargs)
        if not is_draw(func, arguments):
            return func(*args, **kwargs)
        place = self._places.next()
        first = args[0].clone() if isinstance(args[0], torch.Tensor) else None
        result = func(*args, **kwargs)
        if place.file_line in self._lifted and is_one_per_layer(result.shape):
            for index in range(len(result)):
                if draw := self._draws.get(self._places.next() if index else place):
                    result[index] = self._raw(draw, ())
            return result
        if (draw := self._draws.get(place)) is None:
            return result
        noise = self._raw(draw, result.shape)
        name = func.overloadpacket.__name__
        chance = None if draw.is_toss else arguments.get("p", first)
        if name.startswith("rrelu") and first is not None:
            noise = torch.where(first > 0, first, first * noise)
        elif name.startswith("bernoulli") and isinstance(chance, torch.Tensor):
            noise = noise < chance
        elif name == "normal":
            noise = arguments["mean"] + arguments["std"] * noise
        return result.copy_(noise)

    def _raw(self, draw: Draw, shape: Sequence[int]) -> torch.Tensor:
        values = self._given(draw.place, shape)
        if draw.raw and draw.noise:
            values = np.where(values == np.float32(draw.noise.a), *draw.raw)
        return torch.tensor(values)
