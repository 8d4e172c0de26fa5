"""LSTM, GRU and RNN stacks as single layers, with their dropout as sites in between."""

from collections.abc import Sequence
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


def stack(
    drawer: Drawer,
    kind: str,
    x: Tensor,
    initial: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    biased: bool,
    layers: int,
    rate: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    states = [initial] if isinstance(initial, Tensor) else list(initial)
    directions, each = 1 + bidirectional, len(weights) // layers
    projected = each > directions * (2 + 2 * biased)
    x = x.transpose(0, 1) if batch_first else x
    finals = []
    for layer in range(layers):
        x = dropout(drawer, x, rate, train and layer > 0)
        start = [state[layer * directions : (layer + 1) * directions] for state in states]
        own = weights[layer * each : (layer + 1) * each]
        if torch.compiler.is_exporting() and not projected:
            x, *final = _onnx_layer(kind, x, start, own, directions)
        else:
            hidden = start if kind == "lstm" else start[0]
            x, *final = getattr(torch, kind)(
                x, hidden, own, biased, 1, 0.0, False, bidirectional, False
            )
        finals.append(final)
    return x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*finals, strict=True))


def _onnx_layer(
    kind: str, x: Tensor, start: list[Tensor], weights: Sequence[Tensor], directions: int
) -> list[Tensor]:
    """ONNX's own operator. Torch's exporter would unroll the layer, and so fix the length."""
    operator, order = RECURRENT[kind]
    size, each = start[0].shape[-1], len(weights) // directions

    def stacked(index: int) -> Tensor:
        parts = [weight.chunk(len(order)) for weight in weights[index::each]]
        return torch.stack([torch.cat([gates[gate] for gate in order]) for gates in parts])

    bias = torch.cat([stacked(2), stacked(3)], dim=1) if each > 2 else None
    attributes: dict[str, Any] = {"hidden_size": size}
    attributes["direction"] = "bidirectional" if directions == 2 else "forward"
    if kind == "gru":
        attributes["linear_before_reset"] = 1
    if kind == "rnn_relu":
        attributes["activations"] = ["Relu"] * directions
    y, *final = torch.onnx.ops.symbolic_multi_out(
        operator,
        [x, stacked(0), stacked(1), bias, None, *start],
        attributes,
        dtypes=[x.dtype] * (1 + len(start)),
        shapes=[[x.shape[0], directions, x.shape[1], size], *[state.shape for state in start]],
    )
    return [y.transpose(1, 2).flatten(2), *final]
