"""A model as a function from named tensors to named tensors."""

import copy
import dataclasses
import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.distributions import Distribution
from torch.utils import _pytree as pytree

from ....errors import ExportError
from ....runtime.bundle.manifest import BATCH, TensorSpec
from ....runtime.rows import Arrays
from ...interface.scalers import Scaling
from ...interface.specs import DTYPES
from ...interface.variances import VarianceChoice, of_distributions
from .distributions import as_tensors
from .packing import Packing, width_is_idle
from .state import Snapshot

_NAMED = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Network(nn.Module):
    """Calls the model as the example did. Values of the example that are not tensors are fixed."""

    def __init__(
        self,
        model: nn.Module,
        example: Any,
        spec_names: Sequence[str] = (),
        scalings: tuple[Scaling | None, Scaling | None] = (None, None),
        variances: Sequence[VarianceChoice] = (),
    ) -> None:
        super().__init__()
        self.model = model
        self._scalings, self._variances = scalings, variances
        # Of the distributions that the last call returned: each variance's name by its mean's.
        self.distributions: dict[str, str] = {}

        # Set by `find_packing`, for a model that packs sequences.
        self.packing: Packing | None = None
        args, kwargs, names = _bind(model, example, spec_names)
        leaves, self._structure = pytree.tree_flatten_with_path((args, kwargs))
        double = any(weight.dtype == torch.float64 for weight in model.parameters())
        arrays, self._constants = {}, []
        # The example's values as they were given, which may be data frames.
        self.given: dict[str, Any] = {}
        for (where, argument, *inner), leaf in leaves:
            if _is_array(leaf):
                name = _key(argument) if _key(where) else names[_key(argument)]
                keys = [str(_key(step)) for step in inner]
                # A model that takes one dict is called with that dict's keys.
                alone = len(args) + len(kwargs) == 1 and keys and not keys[0].isdigit()
                name = "_".join(keys if alone else [name, *keys])
                arrays[name], self.given[name] = _to_array(name, leaf, double), leaf
            self._constants.append(... if _is_array(leaf) else leaf)
        if not any(array.ndim for array in arrays.values()):
            raise ExportError("The example holds no array. Pass a batch of the model's inputs.")
        self.example: Arrays = arrays

    def forward(self, *tensors: torch.Tensor) -> dict[str, torch.Tensor]:
        before, after = self._scalings
        given = iter([before.scale(tensors[0])] if before else tensors)
        leaves = [next(given) if leaf is ... else leaf for leaf in self._constants]
        args, kwargs = pytree.tree_unflatten(leaves, self._structure)
        with self.packing.standing_in() if self.packing else nullcontext():
            outputs, self.distributions = _name_outputs(self.model(*args, **kwargs))
        if after is None:
            return outputs
        return after.unscale(outputs, [*of_distributions(self.distributions), *self._variances])

    def around(self, model: nn.Module) -> Network:
        """The same call, made of a copy of the model."""
        twin = copy.copy(self)
        twin._modules = {"model": model}
        return twin

    def find_packing(self, specs: Sequence[TensorSpec]) -> None:
        """The model must be in eval mode."""
        if not any(isinstance(module, nn.RNNBase) for module in self.model.modules()):
            return
        self.packing, state = Packing.found(), Snapshot(self.model)

        def run(arrays: Arrays) -> dict[str, torch.Tensor]:
            try:
                # Dropout that is always on must not pass for an effect of the padding.
                torch.default_generator.manual_seed(0)
                return self(*self.tensors(arrays))
            finally:
                state.restore()

        # An example often has a row that fills its width, and then both widths are one.
        wider = {spec.name: _widened(self.example[spec.name], spec) for spec in specs}
        idle = [width_is_idle(self.packing, partial(run, a)) for a in (wider, self.example)]
        self.packing.full_width = all(idle)
        if not self.packing.packed:
            self.packing = None

    def tensors(self, arrays: Arrays) -> list[torch.Tensor]:
        """Copies, since a model may write to its inputs."""
        return [torch.tensor(arrays[name]) for name in self.example]


def _widened(array: np.ndarray, spec: TensorSpec) -> np.ndarray:
    gaps = [(0, isinstance(axis, str) and axis != BATCH) for axis in spec.shape]
    return np.pad(array, np.array(gaps, int)) if gaps else array


def _signature(model: nn.Module) -> inspect.Signature:
    """That of `forward`, or of the one module to which a wrapper passes everything on."""
    signature = inspect.signature(model.forward)
    children = list(model.children())
    passes_on = all(
        p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in signature.parameters.values()
    )
    return _signature(children[0]) if passes_on and len(children) == 1 else signature


def _bind(
    model: nn.Module, example: Any, spec_names: Sequence[str]
) -> tuple[tuple[Any, ...], dict[str, Any], list[str]]:
    signature = _signature(model)
    parameters = signature.parameters
    names = [name for name, parameter in parameters.items() if parameter.kind in _NAMED]
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = {}
    if not isinstance(example, Mapping):
        many = isinstance(example, list) and len(names) != 1 and all(map(_is_array, example))
        args = tuple(example) if many or isinstance(example, tuple) else (example,)
        args = tuple(np.asarray(arg) if _is_numbers(arg) else arg for arg in args)
    elif len(parameters) == 1 == len(names) and names[0] not in example and not spec_names:
        args = (dict(example),)
    elif spec_names and not any(name in parameters for name in example):
        # Specs may give the inputs names of their own; they then go in order.
        args, names = tuple(example.values()), list(example)
    else:
        # In the order of `forward`, so that a tuple of inputs means the same to the bundle.
        kwargs = {name: example[name] for name in parameters if name in example} | dict(example)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise ExportError(
            f"The example does not fit {type(model).__name__}.forward{signature}: {error}."
        ) from None
    extra = ["input"] if len(args) == 1 else [f"input_{index}" for index in range(len(args))]
    return args, kwargs, names + extra[len(names) :]


def _key(step: Any) -> Any:
    return next(getattr(step, field) for field in ("idx", "key", "name") if hasattr(step, field))


def _is_array(value: Any) -> bool:
    return hasattr(value, "__array__") and not isinstance(value, np.generic)


def _is_numbers(value: Any) -> bool:
    """Whether this is a table written as nested lists."""
    if not (isinstance(value, list) and value and isinstance(value[0], list)):
        return False
    return all(isinstance(leaf, int | float) for leaf in pytree.tree_leaves(value))


def _to_array(name: str, value: Any, double: bool) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        value = value.float() if value.dtype == torch.bfloat16 else value
    array = np.asarray(value)
    if array.dtype == object and hasattr(value, "columns"):
        # A frame of numbers and yes/no columns has no common type but that.
        columns = [np.asarray(value[column]) for column in value.columns]
        array = np.stack(columns, axis=1) if all(c.ndim == 1 for c in columns) else array
    if array.dtype.name not in DTYPES:
        odd = [
            str(c) for c in getattr(value, "columns", ()) if np.asarray(value[c]).dtype == object
        ]
        where = f" Leave out or encode: {', '.join(odd)}." if odd else " Convert it to floats."
        raise ExportError(
            f"The example's {name} has type {array.dtype}, which is not a number.{where}"
        )
    if array.dtype.kind == "f":
        array = array.astype(np.float64 if double else np.float32)
    return np.array(array, order="C")


def _name_outputs(result: Any) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """The tensors by name and, for each distribution, the names of its mean and its variance."""
    found = list(_leaves(result, ()))
    if not found:
        raise ExportError("The model returns no tensor.")
    outputs, distributions = {}, {}
    for path, leaf in found:
        if len(found) == 1 and all(isinstance(step, int) for step in path):
            path = ()
        named = path and isinstance(path[0], str)
        name = "_".join(map(str, path if named else ("output", *path)))
        outputs[name], variance = (
            as_tensors(leaf) if isinstance(leaf, Distribution) else (leaf, None)
        )
        if variance is not None:
            distributions[name] = f"{name}_variance"
            outputs[distributions[name]] = variance
    if len(outputs) < len(found) + len(distributions):
        raise ExportError("Two of the model's outputs would have the same name. Rename one.")
    return outputs, distributions


def _leaves(value: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(value, torch.Tensor | Distribution):
        yield path, value
        return
    items: Any
    if isinstance(value, Mapping):
        items = [(str(key), item) for key, item in value.items()]
    elif dataclasses.is_dataclass(value):
        items = [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    elif isinstance(value, tuple | list):
        items = zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    elif value is None or isinstance(value, str):
        return
    else:
        raise ExportError(
            f"The model returns a {type(value).__name__}"
            f"{' at ' + '.'.join(map(str, path)) if path else ''}, and a graph can return only "
            "tensors. Return tensors, distributions, or a tuple, dict or dataclass of them."
        )
    for key, item in items:
        yield from _leaves(item, (*path, key))
