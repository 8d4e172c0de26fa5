"""Real exports, each made on first use, and one server for the tests that leave it as it was."""

from functools import cache

import pytest
import torch
from serving import FEATURES, LABELS, rows, serving
from sourcing import save_bert
from torch import nn

import dropserve
from dropserve.cli.main import main
from dropserve.export import export_model
from dropserve.models import MLP


class Pair(nn.Module):
    """Two inputs, one with a dynamic length, and two outputs, one of which may be NaN."""

    def __init__(self):
        super().__init__()
        self.table, self.drop = nn.Embedding(20, 4), nn.Dropout(0.3)

    def forward(self, ids, gain):
        return {"tokens": self.drop(self.table(ids)) * gain[:, None, None], "root": gain.sqrt()}


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


class Lookup(nn.Module):
    """It fails inside the network, on inputs that pass validation."""

    def forward(self, x):
        return x.gather(1, x[:, :1].abs().long())


def export(name, folder):
    torch.manual_seed(len(name))
    if name in ("mlp", "other"):
        network = MLP(FEATURES, len(LABELS), width=32)
        export_model(network, rows(2), folder, task="classification", labels=LABELS)
    elif name == "pair":
        example = torch.ones(2, 5, dtype=torch.int64), torch.ones(2)
        export_model(Pair(), example, folder, inputs=["ids:int64[batch,length]"])
    elif name in ("centred", "lookup"):
        export_model((Centred if name == "centred" else Lookup)(), rows(2), folder)
    elif name == "image":
        options = ["--random-weights", "--arg", "drop_rate=0.2", "--arg", "num_classes=7"]
        assert main(["export", "timm:test_resnet", *options, "-o", str(folder)]) == 0
    else:
        save_bert(source := folder.with_name("bert"))
        assert main(["export", f"hf:{source}", "-o", str(folder)]) == 0


@pytest.fixture(scope="session")
def bundle(tmp_path_factory):
    root = tmp_path_factory.mktemp("bundles")

    @cache
    def bundle(name):
        export(name, root / name)
        return root / name

    return bundle


@pytest.fixture(scope="session")
def model(bundle):
    return cache(lambda name: dropserve.load(bundle(name), threads=1))


@pytest.fixture(scope="session")
def server(bundle):
    with serving(*map(bundle, ("mlp", "pair", "centred", "lookup"))) as server:
        yield server
        assert "Traceback" not in server.log.read_text()
        assert server.metric("errors_total", status="500") == 0
