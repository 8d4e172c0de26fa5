"""Find a model's weights in whatever a training run saved, and load them strictly."""

import re
from collections import Counter, OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from ...errors import ExportError
from .files import read_tensors
from .hyperparameters import saved_settings
from .request import Request, explained, listed

# What DataParallel, AveragedModel, torch.compile, FSDP and activation checkpointing add to a key.
_WRAPPERS = {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
# Training's own counters, which no prediction reads.
_COUNTERS = ("n_averaged", "num_batches_tracked")
_AVERAGED = re.compile(r"(?<![a-z])(ema|swa|avg|averaged?)(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True)
class Checkpoint:
    name: str
    content: Any
    key: str | None
    settings: dict[str, Any]


@dataclass(frozen=True)
class _Candidate:
    """The entries under `prefix` of the state dict that lies at `path` in a checkpoint."""

    path: str
    prefix: str
    state: Mapping[str, Any]
    holder: Any
    matches: int
    averaged: bool

    @property
    def name(self) -> str:
        return ".".join(filter(None, [self.path, self.prefix.rstrip(".")]))


def read_checkpoint(request: Request) -> Checkpoint | None:
    if request.weights is None:
        return None
    content = read_tensors(request.weights, trust_pickle=request.trust_pickle)
    return Checkpoint(str(request.weights), content, request.weights_key, saved_settings(content))


def load_weights(model: nn.Module, checkpoint: Checkpoint) -> str:
    """Fill every weight of `model` from `checkpoint`, and say which of its weights were taken."""
    own = model.state_dict(keep_vars=True)
    candidates = _candidates(checkpoint, {_bare(key) for key in own})
    chosen = _choose(candidates, checkpoint)
    rivals = [other for other in candidates if other is not chosen]

    # An explicit key may name one part of a larger state dict. Otherwise the rest is unexpected.
    state, strays = _renamed(chosen, rivals, own)
    if checkpoint.key is not None and _unwrapped(checkpoint.key) != _unwrapped(chosen.path):
        strays = []
    _load_strictly(model, state, strays, chosen, checkpoint)
    if isinstance(chosen.holder, nn.Module):
        _require_same_rates(model, chosen, checkpoint)

    note = f"Weights: {checkpoint.name}"
    if chosen.name:
        note += f", entry {chosen.name}"
    if chosen.averaged:
        note += " (the averaged weights)"
    if rivals:
        note += f". It also holds {listed(other.name for other in rivals)}; --weights-key chooses"
    return f"{note}."


def _unwrapped(path: str) -> str:
    return ".".join(part for part in path.split(".") if part not in _WRAPPERS)


def _bare(key: str) -> str:
    path, _, leaf = key.rpartition(".")
    return f"{_unwrapped(path)}.{leaf}".lstrip(".")


def _renamed(
    chosen: _Candidate, rivals: list[_Candidate], own: Mapping[str, Any]
) -> tuple[dict[str, Any], list[str]]:
    """The chosen weights by the model's names, and the keys that belong to no set of weights."""
    own_names = {_bare(key): key for key in own}
    prefixes = [one.prefix for one in (chosen, *rivals) if one.path == chosen.path]
    state: Any = OrderedDict()
    strays = []
    for key, value in chosen.state.items():
        bare = _bare(key)
        prefix = max(filter(bare.startswith, prefixes), key=len, default=None)
        name = bare.removeprefix(chosen.prefix)
        name = key if key in own and not chosen.prefix else own_names.get(name, name)
        if prefix is None or (prefix == chosen.prefix and name in state):
            strays.append(key)
        elif prefix == chosen.prefix:
            state[name] = value
    # Layers read their format's version here. A renamed or bare dict is taken to be current.
    current = getattr(own, "_metadata", None)
    unrenamed = state.keys() == chosen.state.keys()
    state._metadata = getattr(chosen.holder, "_metadata", current) if unrenamed else current
    return state, strays


def _state_dicts(content: Any, path: str = "") -> Iterator[tuple[str, dict[str, Any], Any]]:
    entries = content.state_dict() if isinstance(content, nn.Module) else content
    if not isinstance(entries, Mapping):
        return
    state = {}
    for key, value in entries.items():
        if not isinstance(key, str):
            continue
        if isinstance(value, torch.Tensor) or key.endswith("_extra_state"):
            state[key] = value
        elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            state[key] = torch.tensor(value)
        else:
            yield from _state_dicts(value, f"{path}.{key}".lstrip("."))
    if state:
        yield path, state, content


def _candidates(checkpoint: Checkpoint, wanted: set[str]) -> list[_Candidate]:
    """The sets of weights that fit the model best, and any averaged set that fits it in part."""
    found = []
    for path, state, holder in _state_dicts(checkpoint.content):
        matches = Counter({"": 0})
        for key in map(_bare, state):
            starts = [0, *(dot.end() for dot in re.finditer(r"\.", key))]
            matches.update(key[:start] for start in starts if key[start:] in wanted)
        counted = {_bare(key).removesuffix("n_averaged") for key in state}
        # Lightning's WeightAveraging puts the average in state_dict, and moves the raw weights.
        moved = path == "state_dict" and "current_model_state" in checkpoint.content
        for prefix, count in matches.items():
            averaged = moved or prefix in counted or bool(_AVERAGED.search(f"{path}.{prefix}"))
            found.append(_Candidate(path, prefix, state, holder, count, averaged))
    if not found:
        raise ExportError(f"{checkpoint.name} holds no state dict. Save model.state_dict().")
    best = max(found, key=lambda candidate: (candidate.matches, len(candidate.state)))
    if not best.matches:
        return [best]
    # A missing counter must not make one copy of the weights fit better than another.
    slack = sum(key.endswith(_COUNTERS) for key in wanted)
    return [
        candidate
        for candidate in found
        if 2 * candidate.matches > best.matches - slack
        and candidate.matches
        and (candidate.matches >= best.matches - slack or candidate.averaged)
    ]


def _choose(candidates: list[_Candidate], checkpoint: Checkpoint) -> _Candidate:
    names = listed(candidate.name or "(the top level)" for candidate in candidates)
    if checkpoint.key is not None:
        key = _unwrapped(checkpoint.key)
        exact = [one for one in candidates if one.name in (key, checkpoint.key)]
        candidates = exact or [one for one in candidates if f".{key}." in f".{one.name}."]
        if not candidates:
            raise ExportError(
                f"{checkpoint.name} has no weights for this model under {checkpoint.key}. "
                f"It has: {names}."
            )
    if len(candidates) == 1:
        return candidates[0]
    # The average is what training validates and ships, as timm's own loader has it.
    preferred = [one for one in candidates if one.averaged]
    if len(preferred) != 1:
        raise ExportError(
            f"{checkpoint.name} holds several sets of weights for this model: {names}. "
            "Choose one with --weights-key."
        )
    return preferred[0]


def _load_strictly(
    model: nn.Module,
    state: dict[str, Any],
    strays: list[str],
    chosen: _Candidate,
    checkpoint: Checkpoint,
) -> None:
    own = model.state_dict(keep_vars=True)
    misshapen = {
        key: f"{key} (saved {list(value.shape)}, model {list(own[key].shape)})"
        for key, value in state.items()
        if isinstance(own.get(key), torch.Tensor)
        and not nn.parameter.is_lazy(own[key])
        and value.shape != own[key].shape
    }
    for key in misshapen:
        del state[key]
    with explained(f"The model refused the weights in {checkpoint.name}"):
        result = model.load_state_dict(state, strict=False)
    # safetensors keeps one name of a tied weight.
    filled = {id(own[key]) for key in state if key in own}
    missing = [
        key
        for key in result.missing_keys
        if key not in misshapen and id(own.get(key)) not in filled
    ]
    faults = {
        "missing": [key for key in missing if not key.endswith(_COUNTERS)],
        "unexpected": [
            key for key in (*result.unexpected_keys, *strays) if not key.endswith(_COUNTERS)
        ],
        "other shape": list(misshapen.values()),
    }
    lines = [f"  {kind}: {listed(keys)}" for kind, keys in faults.items() if keys]
    if not lines:
        return
    fix = "Build the model as it was trained: name the same SOURCE, and its settings with --arg."
    if misshapen and len(lines) == 1:
        fix += " A head of another size often needs --arg num_classes=N."
    if strays and len(lines) == 1 and not result.unexpected_keys:
        fix = f"If the model is meant to be only that part, pass --weights-key {chosen.name}."
    entry = f" (entry {chosen.name})" if chosen.name else ""
    raise ExportError("\n".join([f"{checkpoint.name}{entry} does not fit the model.", *lines, fix]))


def _require_same_rates(model: nn.Module, chosen: _Candidate, checkpoint: Checkpoint) -> None:
    """A pickled model, unlike a state dict, knows its rates."""

    def settings(root: nn.Module) -> dict[str, float]:
        return {
            _bare(f"{path}.{name}".lstrip(".")): value
            for path, module in root.named_modules()
            for name, value in vars(module).items()
            if isinstance(value, float) and name != "momentum"
        }

    saved = settings(chosen.holder)
    differing = [
        f"{name} (saved {saved[chosen.prefix + name]}, model {value})"
        for name, value in settings(model).items()
        if saved.get(chosen.prefix + name, value) != value
    ]
    if differing:
        raise ExportError(
            f"The model pickled in {checkpoint.name} has other settings: {listed(differing)}. "
            "Pass the saved ones with --arg."
        )
