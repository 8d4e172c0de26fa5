"""Ways to write a size or a tensor that a trace cannot follow, and their equals that it can."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch.autograd import Variable
from torch.overrides import TorchFunctionMode

from ..python_draws.monitor import Callee
from ..python_draws.stand_ins import standing_in


@contextmanager
def traceable_spellings(namespaces: Iterable[dict[str, Any]]) -> Iterator[None]:
    """`namespaces` are the globals of the user's code."""
    namespaces = list(namespaces)
    classes = [Callee(kind, None) for kind in (Variable, torch.FloatTensor)]
    with (
        _symbolic_len(namespaces),
        standing_in(classes, [*namespaces, vars(torch.autograd)], _construct),
        _DataDetaches(),
    ):
        yield


@contextmanager
def _symbolic_len(namespaces: Iterable[dict[str, Any]]) -> Iterator[None]:
    """Python's `len` must return a plain number, so `len(x)` would fix the batch."""

    def symbolic(value: Any) -> Any:
        return value.shape[0] if isinstance(value, torch.Tensor) and value.ndim else len(value)

    patched = [namespace for namespace in namespaces if "len" not in namespace]
    for namespace in patched:
        namespace["len"] = symbolic
    try:
        yield
    finally:
        for namespace in patched:
            del namespace["len"]


def _construct(frame: FrameType, kind: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Torch's old constructors make their tensor out of the tracer's sight."""
    if kind is Variable and args:
        return args[0]
    sizes = args[0] if len(args) == 1 and isinstance(args[0], torch.Size) else args
    if sizes and all(type(size) in (int, torch.SymInt) for size in sizes):
        return torch.empty(sizes, dtype=torch.float32)
    return kind(*args, **kwargs)


class _DataDetaches(TorchFunctionMode):
    """So does `x.data`."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "__self__", None) is torch.Tensor.data and func.__name__ == "__get__":
            return args[0].detach()
        return func(*args, **kwargs or {})
