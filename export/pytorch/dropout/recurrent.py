"""LSTM, GRU and RNN stacks as single layers, with their dropout as sites in between."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .layers import Drawer, dropout

# Torch's function: ONNX's operator, and where each of its gates lies in torch's weights.
RECURRENT = {
    "lstm": ("LSTM", (0, 3, 1, 2)),
    "gru": ("GRU", (1, 0, 2)),
    "rnn_tanh": ("RNN", (0,)),
    "rnn_relu": ("RNN", (0,)),
}

# From an input, its first states and its weights, to an output and the last states.
type RecurrentLayer = Callable[[Tensor, list[Tensor], Sequence[Tensor]], Sequence[Tensor]]


def stack(drawer: Drawer, kind: str, x: Tensor, *args: Any) -> tuple[Tensor, ...]:
    """Takes the arguments of torch's function, for padded steps or for packed ones."""
    packed = not isinstance(args[2], bool)
    args = (*args, False) if packed else (None, *args)
    sizes, initial, weights, biased, layers, rate, train, bidirectional, batch_first = args
    states = [initial] if isinstance(initial, Tensor) else list(initial)
    directions, each = 1 + bidirectional, len(weights) // layers

    def in_torch(x: Tensor, start: list[Tensor], own: Sequence[Tensor]) -> Any:
        given = start if kind == "lstm" else start[0], own, biased, 1, 0.0, False, bidirectional
        return getattr(torch, kind)(x, *((sizes, *given) if packed else (*given, False)))

    apply: RecurrentLayer = in_torch
    if torch.compiler.is_exporting():
        apply = partial(_packed_layer if packed else _onnx_layer, kind, sizes)
    x = x.transpose(0, 1) if batch_first else x
    finals = []
    for layer in range(layers):
        x = dropout(drawer, x, rate, train and layer > 0)
        start = [state[layer * directions : (layer + 1) * directions] for state in states]
        x, *final = apply(x, start, weights[layer * each : (layer + 1) * each])
        finals.append(final)
    return x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*finals, strict=True))


def _packed_layer(
    kind: str, lengths: Tensor, x: Tensor, start: list[Tensor], weights: Sequence[Tensor]
) -> list[Tensor]:
    """In a trace, packed data is every row's padded steps end to end."""
    x = x.unflatten(0, (lengths.shape[0], -1)).transpose(0, 1)
    # ONNX Runtime refuses a negative length, as torch does one that is zero or too long.
    lengths = torch.where((lengths < 1) | (lengths > x.shape[0]), -1, lengths)
    y, *final = _onnx_layer(kind, lengths, x, start, weights)
    return [y.transpose(0, 1).flatten(0, 1), *final]


def _onnx_layer(
    kind: str, lengths: Tensor | None, x: Tensor, start: list[Tensor], weights: Sequence[Tensor]
) -> list[Tensor]:
    """ONNX's own operator. Torch's exporter would unroll the layer, and so fix the length."""
    operator, order = RECURRENT[kind]
    directions, size = start[0].shape[0], start[-1].shape[-1]
    each = len(weights) // directions

    def stacked(index: int) -> Tensor:
        parts = [weight.chunk(len(order)) for weight in weights[index::each]]
        return torch.stack([torch.cat([gates[gate] for gate in order]) for gates in parts])

    forward, recurrence = stacked(0), stacked(1)
    projection = torch.stack(list(weights[each - 1 :: each])) if each % 2 else None
    if projection is not None:
        # ONNX's LSTM has no projection, so its state is the one before it. No such state need
        # project to the first one, which therefore enters as more inputs of the first step.
        x = torch.cat([x, *_at_first_step(start[0], x.shape[0], lengths)], dim=2)
        own = [recurrence * flag.view(-1, 1, 1) for flag in torch.eye(directions, dtype=x.dtype)]
        forward, recurrence = torch.cat([forward, *own], dim=2), recurrence @ projection
        start = [torch.zeros_like(start[1]), start[1]]
    bias = torch.cat([stacked(2), stacked(3)], dim=1) if each > 3 else None
    attributes: dict[str, Any] = {"hidden_size": size}
    attributes["direction"] = "bidirectional" if directions == 2 else "forward"
    if kind == "gru":
        attributes["linear_before_reset"] = 1
    if kind == "rnn_relu":
        attributes["activations"] = ["Relu"] * directions
    y, *final = torch.onnx.ops.symbolic_multi_out(
        operator,
        [x, forward, recurrence, bias, None if lengths is None else lengths.int(), *start],
        attributes,
        dtypes=[x.dtype] * (1 + len(start)),
        shapes=[[x.shape[0], directions, x.shape[1], size], *[state.shape for state in start]],
    )
    if projection is None:
        return [y.transpose(1, 2).flatten(2), *final]
    projected = [y[:, way] @ projection[way].T for way in range(directions)]
    return [torch.cat(projected, dim=2), final[0] @ projection.transpose(1, 2), final[1]]


def _at_first_step(states: Tensor, steps: int, lengths: Tensor | None) -> list[Tensor]:
    """For each direction: its state at the step where it begins, and zeros at the others."""
    step = torch.arange(steps).view(-1, 1, 1)
    begins = 0, steps - 1 if lengths is None else lengths.view(-1, 1) - 1
    return [states[way] * (step == begins[way]) for way in range(states.shape[0])]
