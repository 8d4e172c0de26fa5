"""Masks made the old way, as `x.new().resize_(shape)`. A trace cannot change a tensor's shape."""

from typing import Any

from torch import SymInt, Tensor
from torch.utils import _pytree as pytree


class Resizing:
    """A resized empty tensor is a new one, which every later call is given in its place."""

    def __init__(self) -> None:
        # By the old one's identity, which is kept alive.
        self._successors: dict[int, tuple[Tensor, Tensor]] = {}

    def current[Arguments](self, arguments: Arguments) -> Arguments:
        if not self._successors:
            return arguments
        return pytree.tree_map_only(
            Tensor, lambda one: self._successors.get(id(one), (one, one))[1], arguments
        )

    def make(self, name: str, args: tuple[Any, ...]) -> Tensor | None:
        """The result of such a call; None for any other."""
        if name == "new" and args[1:] and all(type(size) in (int, SymInt) for size in args[1:]):
            return args[0].new_empty(args[1:])
        if name not in ("resize_", "resize_as_") or len(args) < 2:
            return None
        old, sizes = args[:2]
        if not any(type(size) is int and size == 0 for size in old.shape):
            return None
        if name == "resize_as_":
            sizes = sizes.shape
        new = old.new_empty(sizes if isinstance(sizes, tuple | list) else args[1:])
        self._successors[id(old)] = old, new
        return new
