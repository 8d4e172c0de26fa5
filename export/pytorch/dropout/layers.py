"""Torch's random layers, written out so that their noise comes from a `Drawer`.

Each function has the signature of the torch function that it stands for, after the drawer.
"""

import math
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from ....runtime.bundle.manifest import Noise

# The value that SELU tends to, which alpha dropout gives a dropped unit.
_SELU_FLOOR = -1.7580993408473766


class Drawer(Protocol):
    def layer_noise(
        self,
        operator: str,
        noise: Noise,
        neutral: float | None,
        shape: Sequence[int],
        like: Tensor,
    ) -> Tensor | None:
        """The noise, or None where the site is held and the layer takes its eval-mode form."""


def _inverted(drawer: Drawer, operator: str, x: Tensor, p: float, shape: Sequence[int]) -> Tensor:
    if p == 1:
        return x * 0
    noise = Noise(law="bernoulli", a=0, b=1 / (1 - p), rate=p)
    mask = drawer.layer_noise(operator, noise, 1, shape, x) if p else None
    return x if mask is None else x * mask


def _alpha(drawer: Drawer, x: Tensor, p: float, shape: Sequence[int]) -> Tensor:
    if p == 1:
        return x * 0
    noise = Noise(law="bernoulli", a=0, b=1, rate=p)
    kept = drawer.layer_noise("alpha dropout", noise, None, shape, x) if p else None
    if kept is None:
        return x
    gain = 1 / math.sqrt((_SELU_FLOOR**2 * p + 1) * (1 - p))
    return x * (kept * gain) + (1 - p - kept) * (_SELU_FLOOR * gain)


def _channels(x: Tensor) -> list[int]:
    return [*x.shape[:2], *[1] * (x.ndim - 2)]


def dropout(drawer: Drawer, input: Tensor, p: float, train: bool) -> Tensor:
    return _inverted(drawer, "dropout", input, float(p) if train else 0, input.shape)


def feature_dropout(drawer: Drawer, input: Tensor, p: float, train: bool) -> Tensor:
    return _inverted(drawer, "channel dropout", input, float(p) if train else 0, _channels(input))


def alpha_dropout(drawer: Drawer, input: Tensor, p: float, train: bool) -> Tensor:
    return _alpha(drawer, input, float(p) if train else 0, input.shape)


def feature_alpha_dropout(drawer: Drawer, input: Tensor, p: float, train: bool) -> Tensor:
    return _alpha(drawer, input, float(p) if train else 0, _channels(input))


def rrelu(
    drawer: Drawer,
    input: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    generator: Any = None,
) -> Tensor:
    middle, noise = (lower + upper) / 2, Noise(law="uniform", a=lower, b=upper)
    slope = drawer.layer_noise("rrelu", noise, middle, input.shape, input) if training else None
    if slope is None:
        return F.leaky_relu(input, middle)
    return torch.where(input > 0, input, input * slope)


def scaled_dot_product_attention(
    drawer: Drawer,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    mask = None
    if 0 < dropout_p < 1:
        noise = Noise(law="bernoulli", a=0, b=1 / (1 - dropout_p), rate=dropout_p)
        shape = [*query.shape[:-1], key.shape[-2]]
        mask = drawer.layer_noise("attention dropout", noise, 1, shape, query)
    if mask is None:
        plain = F.scaled_dot_product_attention(
            query, key, value, attn_mask, 0.0, is_causal, **options
        )
        return plain * 0 if dropout_p == 1 else plain

    if options.get("enable_gqa"):
        groups = query.shape[-3] // key.shape[-3]
        key, value = key.repeat_interleave(groups, -3), value.repeat_interleave(groups, -3)
    scale = options.get("scale")
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.transpose(-2, -1)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is None:
        return (scores.softmax(-1) * mask) @ value
    if attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -math.inf).to(scores.dtype)
    # Torch answers zero, not NaN, for a query that may attend to nothing.
    attends = attn_mask.amax(-1, keepdim=True) > -math.inf
    weights = (scores + torch.where(attends, attn_mask, 0.0)).softmax(-1)
    return (weights * mask) @ value * attends.to(scores.dtype)


LAYERS = {
    layer.__name__: layer
    for layer in (
        *(dropout, feature_dropout, alpha_dropout, feature_alpha_dropout),
        *(rrelu, scaled_dot_product_attention),
    )
}
