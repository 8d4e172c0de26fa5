"""Follow draws through torch's operators, to learn which reach an output and how."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch._ops import HigherOrderOperator
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from ..run.draws import Draw
from ..run.locations import Place, Places
from .lookups import Lookups, storage_of

# The lowest bit of a mark says that the value depends on the inputs.
_DATA = 1
_SHAPE_ONLY = {"empty_like", "zeros_like", "ones_like", "full_like", "fill", "zero"}
# Noise that meets only these, on its way to the activations, can be replaced by its mean.
_LINEAR = {"add", "sub", "rsub", "mul", "neg", "copy", "clone", "repeat", "cat", "stack", "ne"}
_SELECTING = {"where", "masked_fill", "ne"}


def is_draw(operator: Any, arguments: dict[str, Any]) -> bool:
    """Whether this call draws. Attention, for one, is tagged as random whatever its rate."""
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return False
    switches = ("train", "training", "dropout_p", "dropout")
    certain = "bernoulli" in operator.__name__ and _is_certain(arguments.get("p"))
    return not certain and all(arguments.get(switch, True) for switch in switches)


def _is_certain(probability: Any) -> bool:
    return isinstance(probability, float | int) and probability in (0, 1)


def arguments_of(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    declared = operator._schema.arguments
    defaults = {one.name: one.default_value for one in declared if one.has_default_value()}
    return defaults | {one.name: arg for one, arg in zip(declared, args, strict=False)} | kwargs


class Taint(TorchDispatchMode):
    """Marks each tensor's storage with one bit for each draw that its values depend on."""

    supports_higher_order_operators = True

    def __init__(
        self, places: Places, lookups: Lookups, on_escape: Callable[[set[Draw]], None]
    ) -> None:
        super().__init__()
        self.draws: list[Draw] = []
        # Draws that went through a nonlinear function, or a selection, before meeting the data.
        self.nonlinear: set[Draw] = set()
        self.selecting: set[Draw] = set()
        # Normalisation that used the batch's statistics although it has learned ones.
        self.unfrozen: list[Place] = []
        # Calls of `squeeze()` with no axis, which also remove a batch of one.
        self.squeezes: list[Place] = []
        self._places, self._lookups, self._on_escape = places, lookups, on_escape
        self._marks: dict[StorageWeakRef, int] = {}

    def add_inputs(self, tensors: Iterable[torch.Tensor]) -> None:
        self._add(tensors, _DATA)

    def add_draw(self, draw: Draw, tensors: Iterable[torch.Tensor]) -> None:
        self.draws.append(draw)
        self._add(tensors, 1 << len(self.draws))

    def draws_in(self, tensors: Iterable[torch.Tensor]) -> set[Draw]:
        return self._decode(self._read(tensors))

    def escape(self, tensors: Iterable[torch.Tensor]) -> None:
        """Their values are leaving torch for Python."""
        if draws := self.draws_in(tensors):
            self._on_escape(draws)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        inputs = list(_tensors([*args, *kwargs.values()]))
        outputs = list(_tensors([result]))
        if isinstance(func, HigherOrderOperator):
            # A draw inside `torch.cond` is not seen here, but it stays in the graph's check.
            self._add(outputs, self._read(inputs))
            return result
        name = func.overloadpacket.__name__.rstrip("_")
        if isinstance(result, bool | int | float):
            self.escape(inputs)
        if name == "squeeze" and len(args) == 1 and not kwargs:
            self.squeezes.append(Places().next())
        self._lookups.see(func, args, kwargs.get("out"), result, self.is_data)
        if name in _SHAPE_ONLY or name.startswith("new_"):
            return result

        if name == "copy" and inputs[0].nbytes == inputs[0].untyped_storage().nbytes():
            # What it held is gone.
            self._marks[storage_of(inputs[0])] = self._read(inputs[1:])
        marks = [self._marks.get(storage_of(tensor), 0) for tensor in inputs]
        noise = self._decode(_union(mark for mark in marks if not mark & _DATA))
        if noise and outputs:
            if name in _SELECTING:
                self.selecting |= noise
            elif not _is_linear(func, name, marks, outputs[0]):
                self.nonlinear |= noise
        seeded = torch.Tag.nondeterministic_seeded in func.tags
        if func._schema.is_mutable or seeded or "batch_norm" in name:
            outputs += self._inspect(func, name, arguments_of(func, args, kwargs), outputs)
        self._add(outputs, _union(marks))
        return result

    def _inspect(
        self, func: Any, name: str, arguments: dict[str, Any], outputs: list[torch.Tensor]
    ) -> list[torch.Tensor]:
        """Note what this call says about the model, and return the arguments that it wrote."""
        writes = [a.name for a in func._schema.arguments if a.alias_info and a.alias_info.is_write]
        written = list(_tensors([arguments.get(argument) for argument in writes]))
        if is_draw(func, arguments):
            self.add_draw(Draw(self._places.next(), name), outputs + written)
        elif arguments.get("training") and arguments.get("running_mean") is not None:
            self.unfrozen.append(Places().next())
        return written

    def is_data(self, value: Any) -> bool:
        return self._read(_tensors([value])) > 0

    def _read(self, tensors: Iterable[torch.Tensor]) -> int:
        return _union(self._marks.get(storage_of(tensor), 0) for tensor in tensors)

    def _add(self, tensors: Iterable[torch.Tensor], mark: int) -> None:
        for storage in map(storage_of, tensors) if mark else ():
            self._marks[storage] = self._marks.get(storage, 0) | mark

    def _decode(self, mark: int) -> set[Draw]:
        if mark <= _DATA:
            return set()
        return {draw for bit, draw in enumerate(self.draws, 1) if mark >> bit & 1}


def _is_linear(func: Any, name: str, marks: list[int], output: torch.Tensor) -> bool:
    if name == "div":
        return not any(mark > _DATA for mark in marks[1:])
    return func.is_view or name in _LINEAR or (name == "_to_copy" and output.is_floating_point())


def _tensors(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            if value.layout == torch.strided:
                yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _union(marks: Iterable[int]) -> int:
    total = 0
    for mark in marks:
        total |= mark
    return total
