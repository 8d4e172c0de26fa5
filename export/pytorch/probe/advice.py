"""What to tell a user whose model is random in eval mode."""

import re
import shlex
from collections.abc import Collection, Mapping, Sequence

from torch import nn
from torch.nn.modules.dropout import _DropoutNd

from ..run.draws import Draw
from ..run.locations import Place
from ..run.private_copy import all_modules

# In a draw's line or its module's class. This only orders the advice.
_ON_PURPOSE = re.compile(
    r"\bTrue\b|\btraining\s*=|(?<![a-z])mc(?![a-z])|^MC|(?i:always|bayes|monte|concrete|variational)"
)


def advice(
    model: nn.Module, draws: Sequence[Draw], holdable: Collection[Draw], names: Mapping[Place, str]
) -> str:
    repairs = ". ".join(list(dict.fromkeys(_repair(model, draw) for draw in draws))[:3])
    if not all(draw in holdable for draw in draws):
        return (
            f"{repairs}. --strip cannot help, nor can --always-on, as this draw has no mean to "
            "replace it with."
        )
    sites = list(dict.fromkeys(names[draw.place] for draw in draws))

    def flags(flag: str) -> str:
        return " ".join(f"{flag} {shlex.quote(s)}" for s in (sites if len(sites) < 5 else ["*"]))

    keep = (
        f"If the noise is meant to stay on, export with {flags('--always-on')}: predictions then "
        "hold it at its mean, and uncertainty samples it."
    )
    strip = f"{flags('--strip')} would leave it out of uncertainty too, and so shrink the spread."
    if any(_looks_deliberate(model, draw) for draw in draws):
        return f"{keep}\nIf it is not: {repairs}.\n{strip}"
    return f"{repairs}.\n{keep}\n{strip}"


def missed_by_eval(model: nn.Module, place: Place) -> str:
    if _owner(model, place).training:
        return (
            "eval() did not reach that module. Register it as a child (nn.ModuleList, not a list), "
            "and call super().train(mode) in any train() of your own"
        )
    return "Pass training=self.training there"


def _repair(model: nn.Module, draw: Draw) -> str:
    if _owner(model, draw.place).training:
        return missed_by_eval(model, draw.place)
    if draw.operator == "attention dropout":
        return "Pass dropout_p=p if self.training else 0.0 there"
    return (
        missed_by_eval(model, draw.place) if draw.layer else "Draw only under `if self.training:`"
    )


def _looks_deliberate(model: nn.Module, draw: Draw) -> bool:
    owner = _owner(model, draw.place)
    if owner.training:
        # A train() of the user's own turned it back on, and nothing around it.
        parents = [module for module in model.modules() if owner in module.children()]
        return isinstance(owner, _DropoutNd) and any(not parent.training for parent in parents)
    named = any(map(_ON_PURPOSE.search, (draw.place.code, type(owner).__name__)))
    return named or isinstance(owner, _DropoutNd) or not (draw.layer or draw.is_toss)


def _owner(model: nn.Module, place: Place) -> nn.Module:
    return dict(all_modules(model))[place.module]
