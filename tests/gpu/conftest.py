import os
import shutil
import sys
from functools import cache

import pytest
import recording_cuda
import timm
import torch
import transformers
from nets import rows
from torch import nn

from dropserve import DeviceError
from dropserve.export import export_model
from dropserve.models import MLP, ResNet
from dropserve.runtime.engine.backends import choose_device

GPUS = "cuda", "webgpu"
CLASSES = {"task": "classification", "class_axis": -1}


def bert():
    sizes = {"vocab_size": 50, "dim": 16, "n_heads": 2, "hidden_dim": 32, "n_layers": 3}
    config = transformers.DistilBertConfig(**sizes, initializer_range=0.3)
    ids = torch.arange(35).reshape(5, 7)
    example = {"input_ids": ids, "attention_mask": (ids % 7 < 5).long()}
    specs = [f"{name}:int64[batch,tokens]" for name in example]
    return transformers.DistilBertForSequenceClassification(config), example, {"inputs": specs}


NETWORKS = {
    "masks": lambda: (MLP(), rows(5, 64), {}),
    "gates": lambda: (ResNet(), rows(5, 1, 8, 8), {}),
    "fp16": lambda: (ResNet(), rows(16, 1, 8, 8), {"precision": "fp16"}),
    "attention": bert,
    "pixels": lambda: (
        nn.Sequential(nn.Conv2d(1, 4, 3), nn.Dropout(0.3), nn.Conv2d(4, 3, 1)),
        rows(5, 1, 9, 12),
        {"inputs": ["input:float32[batch,1,height,width]"], "class_axis": 1},
    ),
    "resnet50": lambda: (
        timm.create_model("resnet50", drop_path_rate=0.05, zero_init_last=False),
        rows(2, 3, 224, 224),
        {},
    ),
}


@pytest.fixture(scope="session")
def network(tmp_path_factory):
    """By name: a bundle, and its example."""

    @cache
    def made(name):
        torch.manual_seed(0)
        model, example, options = NETWORKS[name]()
        export_model(
            model, example, folder := tmp_path_factory.mktemp("gpu") / name, **CLASSES | options
        )
        if isinstance(example, dict):
            return folder, {name: tensor.numpy() for name, tensor in example.items()}
        return folder, example.numpy()

    return made


@pytest.fixture
def exported(request, network):
    return network(request.param)


def absence(device):
    try:
        choose_device(device)
    except DeviceError as error:
        return str(error)
    return None


def pytest_generate_tests(metafunc):
    """Each kind of GPU that this machine has."""
    if "gpu" in metafunc.fixturenames:
        found = [device for device in GPUS if not absence(device)]
        metafunc.parametrize("gpu", found or [None], indirect=True, scope="session")


@pytest.fixture(scope="session")
def gpu(request):
    if request.param is None:
        stop = pytest.fail if os.environ.get("DROPSERVE_REQUIRE_GPU") else pytest.skip
        stop("The GPU tests need a CUDA card or a WebGPU adapter, and there is neither.")
    return request.param


@pytest.fixture(scope="session")
def card(tmp_path_factory):
    if (sys.platform, os.uname().machine) != ("linux", "x86_64") or not shutil.which("cc"):
        pytest.skip("The stand-in for CUDA needs Linux on x86-64, and a C compiler.")
    return recording_cuda.build(tmp_path_factory.mktemp("card"))
