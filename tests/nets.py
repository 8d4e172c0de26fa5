"""Small networks for the export and runtime tests, and ways to compare them with bundles."""

import copy

import numpy as np
import onnx
import torch
from torch import nn

import dropserve
from dropserve.export import export_model


class Net(nn.Module):
    """Linear(8, 16), then `middle(self, h)`, then Linear(16, 3). `parts` become attributes."""

    def __init__(self, middle, **parts):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.block, self.head = nn.Linear(8, 16), nn.Linear(16, 16), nn.Linear(16, 3)
        for layer in (self.stem, self.block, self.head):
            nn.init.kaiming_normal_(layer.weight)
        self.middle = middle
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.head(self.middle(self, self.stem(x)))


def rows(*shape, seed=1):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def exported(model, example, folder, **options):
    export_model(model, example, folder / "bundle", **options)
    return dropserve.load(folder / "bundle", device="cpu", threads=1)


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def assert_matches_torch(bundle, model, *inputs):
    with torch.no_grad():
        expected = copy.deepcopy(model).eval()(*inputs)
    np.testing.assert_allclose(bundle.predict(inputs)["output"], expected, rtol=1e-4, atol=1e-5)


def assert_same_moments(estimate, draws):
    """Mean and variance agree with independent `draws`, within five standard errors of each."""
    draws = np.asarray(draws, np.float64)
    squares = (draws - draws.mean(0)) ** 2
    margin = 5 * np.sqrt(1 / len(draws) + 1 / estimate.samples_used.min())
    assert squares.mean() > 1e-8
    assert np.all(np.abs(estimate.mean - draws.mean(0)) <= margin * draws.std(0) + 1e-5)
    assert np.all(
        np.abs(estimate.variance - squares.mean(0))
        <= margin * squares.std(0) + 1e-3 * squares.mean(0) + 1e-7
    )


def training_draws(model, *inputs, count=1500):
    """Torch's own samples: training mode, with the batch norms frozen."""
    model = copy.deepcopy(model).train()
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.eval()
    torch.manual_seed(0)
    with torch.no_grad():
        return torch.stack([model(*inputs) for _ in range(count)])
