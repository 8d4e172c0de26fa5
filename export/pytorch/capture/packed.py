"""Trace packed sequences with their padding left in, for ONNX's recurrent operators to skip.

In a trace a `PackedSequence` holds every row's padded steps end to end, and its `batch_sizes` are
the rows' lengths. So it has torch's axes, no size depends on a value, and no row is moved.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn.utils.rnn import PackedSequence

from ..run.packing import PACK, PAD, Packing


@contextmanager
def tracing_packed(packing: Packing | None) -> Iterator[None]:
    if packing is None:
        yield
        return
    traced = {PACK: _pack, PAD: partial(_pad, packing.full_width)}
    with ExitStack() as stack:
        stack.enter_context(patch.object(packing, "traced", traced))
        for kind in nn.LSTM, nn.GRU, nn.RNN:
            stack.enter_context(patch.object(kind, "forward", _taking_packed(kind.forward)))
        stack.enter_context(patch.object(FakeTensor, "tolist", _kept_whole(FakeTensor.tolist)))
        stack.enter_context(patch.object(FakeTensor, "numpy", _kept_whole(FakeTensor.numpy)))
        yield


def _kept_whole(real: Any) -> Any:
    """Lengths are often made a list only to be packed by, and a list would fix the batch."""
    return lambda tensor: (
        tensor if tensor.ndim == 1 and isinstance(tensor.shape[0], torch.SymInt) else real(tensor)
    )


def _pack(
    input: Tensor, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True
) -> PackedSequence:
    rows = input if batch_first else input.transpose(0, 1)
    return PackedSequence(rows.flatten(0, 1), torch.as_tensor(lengths).long())


def _pad(
    full_width: bool,
    sequence: PackedSequence,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> tuple[Tensor, Tensor]:
    lengths = sequence.batch_sizes
    rows = sequence.data.unflatten(0, (lengths.shape[0], -1))
    steps = torch.arange(rows.shape[1] if total_length is None else total_length)
    if total_length is None and not full_width:
        longest: Any = lengths.max().item()
        torch._check(longest > 0)
        steps = torch.arange(longest)
    if not statically_known_true(steps.shape[0] == rows.shape[1]):
        rows = rows.index_select(1, steps.clamp(max=rows.shape[1] - 1))
    padding = (steps >= lengths.unsqueeze(1))[..., *[None] * (rows.ndim - 2)]
    rows = rows.masked_fill(padding, padding_value)
    return rows if batch_first else rows.transpose(0, 1), lengths


def _taking_packed(real: Any) -> Any:
    def forward(self: Any, input: Any, hx: Any = None) -> Any:
        if not isinstance(input, PackedSequence):
            return real(self, input, hx)
        self._update_flat_weights()
        data, lengths, is_lstm = input.data, input.batch_sizes, self.mode == "LSTM"
        if hx is None:
            first = self.num_layers * (1 + self.bidirectional), lengths.shape[0]
            hx = data.new_zeros(*first, self.proj_size or self.hidden_size)
            hx = (hx, data.new_zeros(*first, self.hidden_size)) if is_lstm else hx
        options = self.bias, self.num_layers, self.dropout, self.training, self.bidirectional
        layers = getattr(torch, self.mode.lower())
        data, *final = layers(data, lengths, hx, self._flat_weights, *options)
        return input._replace(data=data), tuple(final) if is_lstm else final[0]

    return forward
