"""The networks of the speed goals, with inputs that are new on every call."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
import timm
import torch
from sklearn.datasets import load_sample_images
from torch import nn

TOKENS = 64
_RANDOM = np.random.default_rng(0)
_TEXT = (
    "The film opens well and the two leads are a pleasure to watch, but the second half loses its "
    "way, the jokes wear thin, and the ending arrives long after one has stopped caring. Still, "
    "the music is lovely, the streets of the old town have never looked better, and a few scenes "
    "near the middle are as tender and as funny as anything made this year, good or bad."
)


@dataclass(frozen=True)
class Network:
    build: Callable[[], nn.Module]
    inputs: Callable[[int], tuple[torch.Tensor, ...]]
    options: dict[str, Any] = field(default_factory=dict)


@cache
def _photographs() -> np.ndarray:
    pixels = np.stack(load_sample_images().images) / 255
    return ((pixels - timm.data.IMAGENET_DEFAULT_MEAN) / timm.data.IMAGENET_DEFAULT_STD).astype("f")


def images(rows: int) -> tuple[torch.Tensor, ...]:
    """Random crops of scikit-learn's two sample photographs."""
    corners = _RANDOM.integers((2, 427 - 224, 640 - 224), size=(rows, 3))
    crops = np.stack([_photographs()[n, y : y + 224, x : x + 224] for n, y, x in corners])
    # In NumPy: torch's threads would go on spinning into the next timing.
    return (torch.from_numpy(crops.transpose(0, 3, 1, 2).copy()),)


def _timm(name: str, **rates: float) -> nn.Module:
    """A name with a tag is pretrained. Random weights take as long, with their norms settled."""
    torch.manual_seed(0)
    model = timm.create_model(name, pretrained="." in name, **rates)
    if "." not in name:
        # Left at their initial statistics, batch norms shrink activations into slow denormals.
        torch.optim.swa_utils.update_bn([images(4)[0]], model)
    return model.eval()


class _Logits(nn.Module):
    NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

    def __init__(self) -> None:
        from transformers import AutoModelForSequenceClassification

        super().__init__()
        self.model = AutoModelForSequenceClassification.from_pretrained(self.NAME)

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return self.model(ids, mask).logits


@cache
def _words() -> list[int]:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(_Logits.NAME)(_TEXT).input_ids


def sentences(rows: int) -> tuple[torch.Tensor, ...]:
    """Random stretches of one review."""
    first, *words, last = _words()
    starts = _RANDOM.integers(len(words), size=rows)
    ids = torch.tensor([[first, *np.roll(words, -start)[: TOKENS - 2], last] for start in starts])
    return ids, torch.ones_like(ids)


NETWORKS = {
    "resnet50": Network(lambda: _timm("resnet50.a1_in1k", drop_path_rate=0.05), images),
    "efficientnet": Network(lambda: _timm("efficientnet_b0", drop_path_rate=0.2), images),
    "convnext": Network(lambda: _timm("convnext_tiny", drop_path_rate=0.1), images),
    "vit": Network(lambda: _timm("vit_small_patch16_224", drop_path_rate=0.1), images),
    "head-only": Network(lambda: _timm("resnet18.a1_in1k", drop_rate=0.2), images),
    "distilbert": Network(
        lambda: _Logits().eval(),
        sentences,
        {"inputs": ["ids:int64[batch,tokens]", "mask:int64[batch,tokens]"]},
    ),
}
