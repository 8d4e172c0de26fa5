"""Training mode for the draws alone.

One flag can drive dropout, normalisation and a branch that only training takes. So the flag is
answered for each line that reads it, and a pinned line hears what it would hear in eval mode.
"""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from .policy import EVERY_READ, Read
from .private_copy import all_modules

_IN_EVAL = "_dropserve_training_in_eval"
_BATCH_STATISTICS = {F.batch_norm: "training", F.instance_norm: "use_input_stats"}


def enter_training(model: nn.Module) -> None:
    """Switch a model that is in eval mode, and remember each module's flag."""
    for _, module in all_modules(model):
        vars(module)[_IN_EVAL] = module.training
    model.train()


@contextmanager
def answering_reads(pinned: frozenset[Read] | None) -> Iterator[dict[Read, None]]:
    """Yield the reads that get a different answer from eval mode's, in order, as they happen."""
    switched: dict[Read, None] = {}
    if pinned is None:
        yield switched
        return

    def read(module: nn.Module) -> bool:
        flags = vars(module)
        if "training" not in flags:
            raise AttributeError("training")
        if flags.get(_IN_EVAL, flags["training"]) == flags["training"]:
            return flags["training"]
        frame = sys._getframe(1)
        while "getattr" in frame.f_code.co_name and frame.f_back:
            frame = frame.f_back  # Tracing puts its own attribute lookups in between.
        line = frame.f_code.co_filename, frame.f_lineno
        if line in pinned or pinned is EVERY_READ:
            return flags[_IN_EVAL]
        switched[line] = None
        return flags["training"]

    def write(module: nn.Module, value: bool) -> None:
        vars(module)["training"] = value

    nn.Module.training = property(read, write)  # type: ignore[assignment]
    try:
        with _FrozenNorms():
            yield switched
    finally:
        del nn.Module.training


class _FrozenNorms(TorchFunctionMode):
    """Normalisation that has learned statistics uses them, whatever flag it is passed."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func not in _BATCH_STATISTICS:
            return func(*args, **kwargs or {})
        call = inspect.signature(func).bind(*args, **kwargs or {})
        if call.arguments.get("running_mean") is not None:
            call.arguments[_BATCH_STATISTICS[func]] = False
        return func(*call.args, **call.kwargs)
