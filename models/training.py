"""A short training routine for data that fits in memory."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import InputError


def train(
    model: nn.Module,
    inputs: Tensor | np.ndarray,
    targets: Tensor | np.ndarray,
    *,
    epochs: int = 10,
    batch_size: int = 64,
    learning_rate: float = 1e-2,
    loss: Callable[[Tensor, Tensor], Tensor] = nn.functional.cross_entropy,
    seed: int = 0,
) -> list[float]:
    """Fit `model` in place by AdamW on one cycle, and leave it in eval mode.

    Returns each epoch's mean loss. `seed` fixes the order of the rows, the gates and the masks.
    """
    x, y = torch.as_tensor(inputs), torch.as_tensor(targets)
    if len(x) != len(y) or len(x) == 0:
        raise InputError(f"Got {len(x)} rows and {len(y)} targets. Give one target for each row.")
    if epochs < 1 or batch_size < 1:
        raise InputError("epochs and batch_size must each be at least 1.")
    weight = next(model.parameters())
    batches = math.ceil(len(x) / batch_size)
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, learning_rate, total_steps=epochs * batches
    )

    def placed(batch: Tensor) -> Tensor:
        return batch.to(weight.device, weight.dtype if batch.is_floating_point() else torch.int64)

    history = []
    model.train()
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        for _ in range(epochs):
            total = 0.0
            # Even batches, since a last one of a single row would upset batch normalisation.
            for rows in torch.randperm(len(x)).tensor_split(batches):
                error = loss(model(placed(x[rows])), placed(y[rows]))
                optimizer.zero_grad()
                error.backward()
                optimizer.step()
                schedule.step()
                total += error.item() * len(rows)
            history.append(total / len(x))
    model.eval()
    return history
