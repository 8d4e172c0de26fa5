"""Make the graph refuse an index wherever torch does, however that index is computed.

ONNX counts a negative index from the end, so we send it far beyond the table instead, where ONNX
Runtime's CPU provider raises. A GPU provider answers with zeros or a neighbouring row, so what was
looked up is also divided by zero there: an answer that is not finite is never served as one.
"""

import inspect
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ....runtime.engine.failures import BEYOND_ANY_TABLE

# By function: the position and the keyword of its table, its axis and its index.
_BY_ROW = ((1, "weight"), None, (0, "input"))
_NATIVE = ((0, "weight"), None, (1, "indices"))
_ALONG = ((0, "input"), (1, "dim"), (2, "index"))
_FUNCTIONS = {F.embedding: _BY_ROW, F.embedding_bag: _BY_ROW}
_WRITING = ("scatter", "scatter_add", "scatter_reduce", "index_add", "index_copy")
_NAMES = {"embedding": _NATIVE, "embedding_bag": _NATIVE}
_NAMES_ALONG = ("index_select", "gather", *_WRITING)


class IndexGuards(TorchFunctionMode):
    """`checked` are the inputs that the runtime holds to their tables before any device runs."""

    def __init__(self, checked: Collection[Tensor]) -> None:
        super().__init__()
        self._checked = checked

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        given: dict[Any, Any] = dict(enumerate(args)) | (kwargs or {})
        name = getattr(func, "__name__", "").split(".")[0].removesuffix("_")
        if name == "one_hot":
            return self._one_hot(*given.values())
        if name == "take_along_dim":
            return _take_along_dim(*args, **kwargs or {})
        if func is F.embedding_bag and args[0].ndim == 2:
            return self._bags(*args, **kwargs or {})
        places = _FUNCTIONS.get(func) or (_ALONG if name in _NAMES_ALONG else _NAMES.get(name))
        if places is None:
            return func(*args, **kwargs or {})
        table, axis, at = (p and next((k for k in p if k in given), None) for p in places)
        index, axis = given[at], 0 if axis is None else given[axis]
        given[at] = torch.where(index < 0, BEYOND_ANY_TABLE, index)
        result = func(*[given.pop(position) for position in range(len(args))], **given)
        if name in _WRITING or any(index is one for one in self._checked):
            return result
        source = args[table] if isinstance(table, int) else given[table]
        if not (isinstance(result, Tensor) and result.is_floating_point() and source.ndim):
            return result
        inside = _aligned((index >= 0) & (index < source.shape[axis]), name, axis, result)
        return result if inside is None else result / inside.to(result.dtype)

    def _bags(self, *args: Any, **kwargs: Any) -> Tensor:
        """Bags of one length are a lookup and a sum. Torch would export a loop over the rows."""
        call = inspect.signature(F.embedding_bag).bind(*args, **kwargs)
        call.apply_defaults()
        given = call.arguments
        index, table, padding = given["input"], given["weight"], given["padding_idx"]
        options = {"max_norm": given["max_norm"], "norm_type": given["norm_type"]}
        rows = self.__torch_function__(F.embedding, (), (index, table), options)
        if given["per_sample_weights"] is not None:
            rows = rows * given["per_sample_weights"].unsqueeze(-1)
        kept = (index != (BEYOND_ANY_TABLE if padding is None else padding % len(table))).unsqueeze(
            -1
        )
        count = kept.long().sum(1)
        if given["mode"] == "max":
            return rows.masked_fill(~kept, -torch.inf).amax(1).masked_fill(count == 0, 0)
        total = rows.masked_fill(~kept, 0).sum(1)
        return total if given["mode"] == "sum" else total / count.clamp(min=1)

    def _one_hot(self, index: Tensor, classes: int = -1) -> Tensor:
        """Traced as it is, it compares and looks nothing up, and gives zeros for a stray class."""
        if isinstance(classes, int) and classes < 0:
            return F.one_hot(index)
        looked_up = F.embedding(
            torch.where(index < 0, BEYOND_ANY_TABLE, index), torch.arange(classes).unsqueeze(1)
        )
        return (looked_up == torch.arange(classes)).long()


def _take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    """Torch's own turns sizes into plain numbers. Like it, this wraps every index round."""
    if dim is None:
        return input.flatten().gather(0, indices.flatten() % input.numel())
    dim %= input.ndim
    sizes = [*torch.broadcast_shapes(*(one.narrow(dim, 0, 1).shape for one in (input, indices)))]
    sizes[dim] = -1
    return input.expand(sizes).gather(dim, indices.expand(sizes) % input.shape[dim])


def _aligned(inside: Tensor, name: str, axis: int, result: Tensor) -> Tensor | None:
    """A flag for each index, in the shape that spreads it over what that index looked up."""
    if name == "embedding":
        return inside.unsqueeze(-1)
    if name == "embedding_bag":
        return None  # Its indices are those of all the bags, end to end.
    if name == "index_select":
        return inside.reshape(-1, *[1] * (result.ndim - 1 - axis % result.ndim))
    return inside
