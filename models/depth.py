"""Stochastic depth: a residual branch that training drops at random."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, get_args

import torch
from torch import Tensor, nn

from ..errors import InputError

Convention = Literal["huang", "inverted"]
Mode = Literal["row", "batch"]

_every_branch = ContextVar("every_branch", default=False)


@contextmanager
def computing_every_branch() -> Iterator[None]:
    """Within this, a per-batch gate only multiplies its branch, so a trace can see the draw."""
    token = _every_branch.set(True)
    try:
        yield
    finally:
        _every_branch.reset(token)


def _may_skip() -> bool:
    # A captured graph cannot branch on a draw. Asked first, as Dynamo cannot read a ContextVar.
    return not (torch.compiler.is_compiling() or torch.jit.is_tracing() or _every_branch.get())


def linear_survival(blocks: int, last: float = 0.5) -> list[float]:
    """Huang's schedule: block l of L survives with probability `1 - l / L * (1 - last)`."""
    _require_survival(last)
    if blocks < 0:
        raise InputError(f"blocks is {blocks}, and cannot be negative.")
    return [1 - block / blocks * (1 - last) for block in range(1, blocks + 1)]


class StochasticDepth(nn.Module):
    """`skip + gate * branch(x)`. In training the branch is kept with probability `survival`.

    convention  gate in training      gate in eval
    huang       0 or 1                survival
    inverted    0 or 1 / survival     1

    `mode` draws a gate for each row, or one for the batch. A branch that is dropped for the whole
    batch is not computed.
    """

    def __init__(
        self, branch: nn.Module, survival: float, *, convention: Convention, mode: Mode = "batch"
    ) -> None:
        super().__init__()
        _require_survival(survival)
        for name, value, choices in ("convention", convention, Convention), ("mode", mode, Mode):
            if value not in get_args(choices):
                raise InputError(f"{name} is {value!r}. Choose from {get_args(choices)}.")
        self.branch = branch
        self.survival = float(survival)
        self.convention = convention
        self.mode = mode

    def forward(self, x: Tensor, skip: Tensor | None = None) -> Tensor:
        """Pass `skip` where the branch changes the shape of `x`."""
        skip = x if skip is None else skip
        if self.survival == 1 or (not self.training and self.convention == "inverted"):
            return skip + self.branch(x)
        if not self.training:
            return skip + self.survival * self.branch(x)

        rows = skip.shape[0] if self.mode == "row" else 1
        gate = skip.new_empty((rows,) + (1,) * (skip.ndim - 1)).bernoulli_(self.survival)
        if self.mode == "batch" and _may_skip() and not gate.item():
            # A copy, or an in-place activation after this layer would overwrite its input.
            return skip.clone()
        if self.convention == "inverted":
            gate = gate / self.survival
        return skip + gate * self.branch(x)

    def extra_repr(self) -> str:
        return f"survival={self.survival:g}, convention={self.convention!r}, mode={self.mode!r}"


def _require_survival(survival: float) -> None:
    if not 0 < survival <= 1:
        raise InputError(
            f"survival is {survival}. It is the probability that a branch is kept, so it must be "
            "above 0 and at most 1."
        )
