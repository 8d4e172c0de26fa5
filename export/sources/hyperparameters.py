"""A state dict holds no rates, so a model is rebuilt with the settings its checkpoint saved."""

import re
from argparse import Namespace
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

from ...errors import ExportError

# Where Lightning, timm's and torchvision's scripts, and many others, keep their settings.
# A later one wins.
_SECTIONS = (
    *("args", "cfg", "config", "hparams", "hyperparameters", "hyper_parameters"),
    *("model_config", "model_args", "model_kwargs"),
)
# These say how a training run began, not what its network is.
_CIRCUMSTANCES = ("device", "pretrained", "weights")
_RATE = re.compile(r"drop(?!_last)|survival|stochastic_depth", re.IGNORECASE)
_REJECTED_KEYWORD = re.compile(r"(?:unexpected|multiple values for) keyword argument '(\w+)'")


def saved_settings(checkpoint: Any) -> dict[str, Any]:
    """Every setting in a checkpoint, by name. A section also stands whole, under its own name."""
    if not isinstance(checkpoint, Mapping):
        return {}
    settings = {key: value for key, value in checkpoint.items() if not _holds_weights(value)}
    # Lightning records which of the constructor's parameters took all the rest.
    if "hparams_name" in settings and "hyper_parameters" in settings:
        settings[settings["hparams_name"]] = settings["hyper_parameters"]
    for name in _SECTIONS:
        section = settings.get(name)
        if isinstance(section, Namespace | SimpleNamespace):
            section = vars(section)
        if isinstance(section, Mapping):
            settings.update(section)
    return {
        key: value.item() if isinstance(value, np.generic) else value
        for key, value in settings.items()
        if isinstance(key, str) and key not in _CIRCUMSTANCES
    }


def _holds_weights(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(_holds_weights, value.values()))
    return isinstance(value, torch.Tensor | nn.Module)


def is_rate(name: str) -> bool:
    return bool(_RATE.search(name))


def require_agreement(arguments: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    def plain(value: Any) -> Any:
        return [plain(item) for item in value] if isinstance(value, list | tuple) else value

    for key, value in arguments.items():
        if saved.get(key) is not None and plain(saved[key]) != plain(value):
            raise ExportError(
                f"--arg {key}={value!r} contradicts the checkpoint, which was trained with "
                f"{key}={saved[key]!r}. Leave that --arg out."
            )


def construct(
    constructor: Callable[..., Any], arguments: Mapping[str, Any], offered: Mapping[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """Call with `arguments` and the `offered` settings that it takes, which are returned too.

    No signature says what lies behind `**kwargs`, so a setting is withdrawn when it is rejected.
    """
    taken = dict(offered)
    while True:
        try:
            return constructor(**{**taken, **arguments}), taken
        except TypeError as error:
            rejected = _REJECTED_KEYWORD.search(str(error))
            if not rejected or rejected[1] not in taken or rejected[1] in arguments:
                raise
            del taken[rejected[1]]


def settings_notes(taken: Mapping[str, Any], saved: Mapping[str, Any]) -> list[str]:
    def spelled(settings: Mapping[str, Any]) -> str:
        return ", ".join(f"{key}={value!r:.60}" for key, value in settings.items())

    notes = [f"Settings from the checkpoint: {spelled(taken)}."] if taken else []
    unused = {
        key: value
        for key, value in saved.items()
        if is_rate(key) and key not in taken and isinstance(value, float) and value
    }
    if unused and not any(section in taken for section in _SECTIONS):
        notes.append(
            f"The checkpoint also saved {spelled(unused)}, which the constructor does not take by "
            "that name. Compare the rates below, and pass any that differs with --arg."
        )
    return notes
