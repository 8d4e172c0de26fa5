"""The demo's network and its data: the 8x8 digits that come with scikit-learn."""

from dataclasses import dataclass

import numpy as np
import torch

from .networks import ResNet
from .training import train


@dataclass(frozen=True)
class Digits:
    # float32 [rows, 1, 8, 8], from 0 to 1.
    images: np.ndarray
    # int64 [rows].
    labels: np.ndarray


def split_digits() -> tuple[Digits, Digits]:
    """The training digits and the held-out fifth. The split is always the same."""
    # Imported here, so that those who want only the layer do not wait for scikit-learn.
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    pixels, labels = load_digits(return_X_y=True)
    images = (pixels / 16).astype(np.float32).reshape(-1, 1, 8, 8)
    seen, held_out = train_test_split(
        np.arange(len(labels)), test_size=0.2, stratify=labels, random_state=0
    )
    return Digits(images[seen], labels[seen]), Digits(images[held_out], labels[held_out])


def train_digits(epochs: int = 15, seed: int = 0) -> tuple[ResNet, Digits]:
    """Train the default ResNet, and return it in eval mode with the digits that it has not seen."""
    seen, held_out = split_digits()
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        network = ResNet()
    train(network, seen.images, seen.labels, epochs=epochs, seed=seed)
    return network, held_out
