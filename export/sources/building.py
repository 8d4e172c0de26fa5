"""Build a model with its trained weights, and refuse one that is left with random ones."""

import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from ...errors import ExportError
from .checkpoints import Checkpoint, load_weights
from .hyperparameters import construct, require_agreement, settings_notes
from .request import Request, explained, listed

RANDOM_NOTE = "Weights: random wherever the source leaves them so (--random-weights)."


def build(
    constructor: Callable[..., Any],
    request: Request,
    checkpoint: Checkpoint | None,
    offered: Mapping[str, Any],
    fix: str = "",
) -> tuple[nn.Module, list[str]]:
    """The model, and notes on where its weights and settings came from.

    `offered` are the checkpoint's settings under the constructor's names. The model is built
    twice, under two seeds: a tensor that differs between the two was never trained or loaded.
    """
    require_agreement(request.arguments, offered)

    def build_with(seed: int) -> tuple[nn.Module, list[str]]:
        with seeded(seed), explained(f"{request.source} could not be built", fix):
            model, taken = construct(constructor, request.arguments, offered)
        if not isinstance(model, nn.Module):
            raise ExportError(
                f"{request.source} gave a {type(model).__name__}. It must give a torch.nn.Module."
            )
        if checkpoint is None:
            return model, []
        return model, [load_weights(model, checkpoint), *settings_notes(taken, checkpoint.settings)]

    model, notes = build_with(0)
    if request.random_weights:
        return model, [RANDOM_NOTE]
    tensors = dict(named_tensors(model))
    if checkpoint is None or tensors.keys() - model.state_dict().keys():
        twin = dict(named_tensors(build_with(1)[0]))
        differing = [name for name in tensors if not _same(tensors[name], twin.get(name))]
        if differing and checkpoint:
            raise ExportError(
                f"{request.source} draws {listed(differing)} at random when it is built, and no "
                "state dict restores that, so the export would not be the network you validated. "
                "Seed the draw as training did, or save it as a persistent buffer."
            )
        if differing:
            raise untrained(request, differing)
    return model, notes


def untrained(request: Request, names: Iterable[str]) -> ExportError:
    return ExportError(
        f"{request.source} has newly initialised weights, not trained ones: {listed(names, 6)}.\n"
        "Pass the trained ones with --weights FILE, or --random-weights to export it as it is."
    )


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng():
        random.seed(seed)
        np.random.seed(seed)
        torch.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def named_tensors(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Parameters and buffers, and those held in a plain attribute, list or dict."""
    yield from model.named_parameters()
    yield from model.named_buffers()
    registered = set(model.modules())
    for path, module in model.named_modules(remove_duplicate=True):
        # A hook such as weight_norm's recomputes its attribute before every call.
        if module._forward_pre_hooks and module._parameters:
            continue
        for name, value in vars(module).items():
            if name in ("_parameters", "_buffers", "_modules"):
                continue
            for keys, leaf in torch.utils._pytree.tree_leaves_with_path(value):
                where = f"{path}.{name}{torch.utils._pytree.keystr(keys)}".lstrip(".")
                if isinstance(leaf, nn.Module) and leaf not in registered:
                    yield from leaf.named_parameters(prefix=where)
                elif isinstance(leaf, torch.Tensor) and not isinstance(leaf, nn.Parameter):
                    yield where, leaf


def _same(one: torch.Tensor, other: torch.Tensor | None) -> bool:
    if other is None or nn.parameter.is_lazy(one) or one.is_meta or one.shape != other.shape:
        return False
    one, other = one.detach().to_dense(), other.detach().to_dense()
    return torch.equal(one, other) or bool(((one == other) | (one.isnan() & other.isnan())).all())
