"""On a real GPU, every kind of graph gives the CPU's answers. `make test-gpu` runs these."""

import numpy as np
import pytest
from nets import exported, rows
from torch import nn

import dropserve
from dropserve.models import MLP, ResNet

pytestmark = pytest.mark.gpu

NETWORKS = {
    "dense masks": (MLP, (64,), []),
    "gates": (ResNet, (1, 8, 8), []),
    "masks expanded in the graph": (
        lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
        (5, 8),
        ["src:float32[batch,tokens,8]"],
    ),
}


@pytest.mark.parametrize(("build", "shape", "specs"), NETWORKS.values(), ids=NETWORKS)
def test_a_model_on_the_gpu_exports_and_is_served_there(build, shape, specs, tmp_path):
    model, x = build().cuda(), rows(5, *shape)
    options = {"inputs": specs, "task": "classification", "class_axis": -1}
    on_cpu = exported(model, x.cuda(), tmp_path, **options)
    on_gpu = dropserve.load(tmp_path / "bundle")
    assert on_gpu.device == "cuda:0"
    assert next(model.parameters()).is_cuda
    np.testing.assert_allclose(on_gpu.predict(x)["output"], on_cpu.predict(x)["output"], atol=1e-4)
    actual, expected = (
        m.uncertainty(x, 70, return_samples=True)["output"] for m in (on_gpu, on_cpu)
    )
    for name, array in expected.arrays().items():
        np.testing.assert_allclose(actual.arrays()[name], array, atol=1e-4)
