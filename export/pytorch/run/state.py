"""Remember a model's state, so that what one forward pass changes can be seen and undone."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from .private_copy import all_modules

# A change is repeated this often to see whether a long-running model would answer differently.
_MANY_CALLS = 10**9


class Snapshot:
    """Attributes, buffers and the contents of plain containers. Parameters are too big to keep."""

    def __init__(self, model: nn.Module) -> None:
        self._holders: list[tuple[str, Any, Any]] = []
        self._tensors: list[tuple[str, torch.Tensor, torch.Tensor]] = []
        for path, module in all_modules(model):
            prefix = f"{path}." if path else ""
            self._keep(prefix, vars(module))
            for name, value in vars(module).items():
                if isinstance(value, dict | list) and (value or not name.endswith("_hooks")):
                    self._keep(prefix if name == "_buffers" else f"{prefix}{name}.", value)
                elif not callable(value) and type(getattr(value, "__dict__", None)) is dict:
                    self._keep(f"{prefix}{name}.", vars(value))

    def _keep(self, prefix: str, holder: dict[Any, Any] | list[Any]) -> None:
        self._holders.append((prefix, holder, holder.copy()))
        for key, value in _items(holder):
            if type(value) is torch.Tensor and value.layout == torch.strided:
                self._tensors.append((f"{prefix}{key}", value, value.detach().clone()))

    def changed(self) -> list[str]:
        names = [name for name, _, _ in self._written()]
        for prefix, holder, saved in self._holders:
            before = dict(_items(saved))
            names += [f"{prefix}{k}" for k, v in _items(holder) if not _same(before.get(k), v)]
        return names

    def restore(self) -> None:
        for _, holder, saved in self._holders:
            if isinstance(holder, list):
                holder[:] = saved
            elif holder.keys() != saved.keys() or any(holder[k] is not saved[k] for k in saved):
                holder.clear()
                holder.update(saved)
        for _, tensor, saved in self._written():
            tensor.data = saved.clone()

    def fast_forward(self) -> None:
        """Move each counter on as if the passes since the snapshot had been made many times."""
        for _, tensor, saved in self._written():
            if tensor.shape == saved.shape and tensor.dtype != torch.bool:
                tensor.data = tensor + (tensor - saved) * _MANY_CALLS
        for _, holder, saved in self._holders:
            before = dict(_items(saved))
            for key, value in list(_items(holder)):
                old: Any = before.get(key)
                if type(value) is type(old) and type(value) in (int, float) and value != old:
                    holder[key] = value + (value - old) * _MANY_CALLS

    def _written(self) -> list[tuple[str, torch.Tensor, torch.Tensor]]:
        def equal(a: torch.Tensor, b: torch.Tensor) -> bool:
            return a.equal(b) or (a.shape == b.shape and a.allclose(b, 0, 0, equal_nan=True))

        return [entry for entry in self._tensors if not equal(*entry[1:])]


def _items(holder: dict[Any, Any] | list[Any]) -> Iterator[tuple[Any, Any]]:
    return iter(holder.items()) if isinstance(holder, dict) else enumerate(holder)


def _same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and type(old) in (int, float, str) and old == new)
