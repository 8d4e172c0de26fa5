"""A copy of the caller's model that the export may switch, move and run."""

import copy
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch._dynamo import OptimizedModule

from ....errors import ExportError

# Each module of a copy carries its own path, because tracing replaces modules with proxies.
PATH = "_dropserve_path"


def private_copy(model: nn.Module) -> nn.Module:
    """On the CPU, widened from half precision, and without compiling or parallel wrappers."""
    if not isinstance(model, nn.Module):
        raise ExportError(f"Expected a torch.nn.Module, but got {type(model).__name__}.")
    for path, module in all_modules(model):
        if isinstance(module, torch.jit.ScriptModule):
            raise ExportError(
                f"{path or 'The model'} is TorchScript, whose draws and modes cannot be inspected. "
                "Export the module that it was made from."
            )
    for name, tensor in model.state_dict(keep_vars=True).items():
        if nn.parameter.is_lazy(tensor) or getattr(tensor, "is_meta", False):
            raise ExportError(f"{name} has no values yet. Load the trained weights first.")

    twin = _unwrap(deep_copy(model))
    for path, module in all_modules(twin):
        for name, child in module._modules.items():
            module._modules[name] = None if child is None else _unwrap(child)
        module._compiled_call_impl = None
        module._apply(_for_export, recurse=False)
        attributes = vars(module)
        attributes |= {k: _for_export(v) for k, v in attributes.items() if type(v) is torch.Tensor}
        attributes[PATH] = path
    return twin


def all_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """As `named_modules`, but also those kept in plain lists and dicts, which `eval()` misses."""
    seen = set()

    def walk(path: str, value: Any) -> Iterator[tuple[str, nn.Module]]:
        if not isinstance(value, nn.Module | dict | list | tuple) or id(value) in seen:
            return
        seen.add(id(value))
        if isinstance(value, nn.Module):
            yield path, value
            loose = {name: held for name, held in vars(value).items() if name != "_modules"}
            value = value._modules | loose
        for key, held in value.items() if isinstance(value, dict) else enumerate(value):
            yield from walk(f"{path}.{key}" if path else str(key), held)

    return walk("", model)


def _unwrap(module: nn.Module) -> nn.Module:
    if isinstance(module, OptimizedModule):
        return _unwrap(module._orig_mod)
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrap(module.module)
    return module


def _for_export(tensor: torch.Tensor) -> torch.Tensor:
    half = tensor.dtype in (torch.float16, torch.bfloat16)
    return tensor.to("cpu", torch.float32 if half else tensor.dtype)


def deep_copy(model: nn.Module, sharing: Iterable[Any] = ()) -> nn.Module:
    model = _unwrap(model)
    attributes = [value for _, module in all_modules(model) for value in vars(module).values()]
    # deepcopy refuses computed tensors, such as a weight norm's weight or a saved activation.
    memo: dict[int, Any] = {
        id(value): value.detach().clone()
        for value in attributes
        if isinstance(value, torch.Tensor) and not value.is_leaf
    }
    memo |= {id(value): value for value in sharing}
    shared = dict(memo)
    try:
        twin = copy.deepcopy(model, memo)
    except Exception:
        # Locks, open files and imported modules cannot be copied, and need not be.
        modules = {id(module): module for _, module in all_modules(model)}
        memo = shared | {id(v): v for v in attributes if not _can_copy(v, shared | modules)}
        try:
            twin = copy.deepcopy(model, memo)
        except Exception as error:
            raise ExportError(f"The model cannot be copied for export: {error}") from error
    for _, module in all_modules(twin):
        holders: list[Any] = [vars(module), *vars(module).values()]
        for holder in holders:
            if isinstance(holder, dict | list):
                _rebind_functions(holder, memo)
    return twin


def _rebind_functions(holder: Any, memo: dict[int, Any]) -> None:
    for key, value in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
        if isinstance(value, types.FunctionType):
            holder[key] = _rebind(value, memo)


def _can_copy(value: Any, memo: dict[int, Any]) -> bool:
    try:
        copy.deepcopy(value, memo)
    except Exception:
        return False
    return True


def _rebind(function: types.FunctionType, memo: dict[int, Any]) -> types.FunctionType:
    """deepcopy shares functions, so a lambda or hook would go on using the caller's modules."""

    def rebound(cell: types.CellType) -> types.CellType:
        if cell == types.CellType() or id(cell.cell_contents) not in memo:
            return cell
        return types.CellType(memo[id(cell.cell_contents)])

    defaults = tuple(memo.get(id(value), value) for value in function.__defaults__ or ())
    closure = tuple(map(rebound, function.__closure__ or ()))
    twin = types.FunctionType(function.__code__, function.__globals__, None, defaults, closure)
    twin.__kwdefaults__ = function.__kwdefaults__
    vars(twin).update(vars(function))
    return twin
