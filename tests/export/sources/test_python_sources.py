"""`file.py:callable`, and the options that describe a model's inputs."""

import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from sourcing import load

from dropserve import ExportError
from dropserve.export.sources import parse_arguments

INPUT = ("x:float32[batch,3]",)
CODE = """
from pathlib import Path
import numpy as np
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(3, 4), nn.Linear(4, 2)

    def forward(self, x, y=None):
        return self.head(self.body(x))

def seeded():
    torch.manual_seed(5)
    return Net()

def trained():
    model = Net()
    model.load_state_dict(torch.load(Path(__file__).with_suffix(".pt")))
    return model

def new_head():
    model = trained()
    model.head = nn.Linear(4, 5, bias=False)
    return model

def from_numpy():
    model = trained()
    model.shift = [torch.tensor(np.random.rand(2))]
    return model

def returns_global():
    return untrained

def not_a_model():
    return {}

untrained = Net()
ready = seeded()
"""


@pytest.fixture(autouse=True)
def own_imports(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", list(sys.path))
    before = set(sys.modules)
    yield
    for name in set(sys.modules) - before:
        if str(tmp_path) in (getattr(sys.modules[name], "__file__", None) or ""):
            del sys.modules[name]


@pytest.fixture
def code(tmp_path):
    path = tmp_path / "own_net.py"
    path.write_text(CODE)
    torch.save(load(f"{path}:seeded", inputs=INPUT).model.state_dict(), path.with_suffix(".pt"))
    return path


@pytest.mark.parametrize("name", ["seeded", "trained", "ready"])
def test_a_model_that_brings_its_weights_needs_none(code, name):
    model = load(f"{code}:{name}", inputs=INPUT).model
    torch.testing.assert_close(model.state_dict(), torch.load(code.with_suffix(".pt")))


@pytest.mark.parametrize(
    ("name", "fresh"),
    [
        ("Net", "body.weight, body.bias, head.weight, head.bias"),
        ("untrained", "body.weight, body.bias, head.weight, head.bias"),
        ("returns_global", "body.weight, body.bias, head.weight, head.bias"),
        ("new_head", "head.weight"),
        ("from_numpy", "shift[0]"),
    ],
)
def test_random_weights_are_exported_only_on_request(code, name, fresh):
    with pytest.raises(ExportError, match="--random-weights") as refusal:
        load(f"{code}:{name}", inputs=INPUT)
    assert f"not trained ones: {fresh}." in str(refusal.value)
    assert "random" in load(f"{code}:{name}", inputs=INPUT, random_weights=True).notes[0]


@pytest.mark.parametrize(
    ("source", "statement", "package"),
    [
        ("project/own_nets/main.py", "from parts import build", False),
        ("project/own_nets/main.py", "from .parts import build", True),
        ("project/own_nets/main.py", "from .parts import build", False),
        ("project/own_nets/main.py", "from own_nets.parts import build", True),
        ("project/own_nets/main.py", "from project.own_nets.parts import build", False),
        ("project/own_nets/random.py", "from parts import build", False),
        ("project/own_nets/net-v1.2.py", "from parts import build", False),
        ("project/json/main.py", "from .parts import build", False),
        ("project.own_nets.main", "from .parts import build", True),
    ],
)
def test_a_file_imports_its_siblings(tmp_path, monkeypatch, source, statement, package):
    folder = tmp_path / "project" / ("json" if "json" in source else "own_nets")
    folder.mkdir(parents=True)
    (folder / "parts.py").write_text("import torch\ndef build(): return torch.nn.Dropout(0.125)")
    (tmp_path / source if "/" in source else folder / "main.py").write_text(statement)
    if package:
        (folder / "__init__.py").touch()
    monkeypatch.chdir(tmp_path)
    assert load(f"{source}:build", inputs=INPUT).model.p == 0.125


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("{code}", {}, "own_net.py:Net"),
        ("{code}:Nett", {}, "It defines: Net, seeded"),
        ("{code}:not_a_model", {}, "gave a dict"),
        ("{code}:seeded", {"arguments": {"depth": 2}}, "unexpected keyword argument 'depth'"),
        ("{code}:seeded", {"weights_key": "ema"}, "Pass both"),
        ("{code}:seeded", {}, "--input"),
        ("{code.parent}/own_net.pt", {}, "--weights"),
        ("{code.parent}/none.py:Net", {}, "does not exist"),
        ("{code.parent}/none.onnx", {}, "does not exist"),
        ("no_such_package.net:Net", {}, "No module named"),
        ("resnet50", {}, "timm:NAME"),
    ],
)
def test_a_source_that_cannot_be_loaded_says_what_to_do(code, source, options, message):
    with pytest.raises(ExportError, match=message):
        load(source.format(code=code), **options)


def test_an_example_is_read_from_each_format(code, tmp_path):
    x = np.arange(6.0).reshape(2, 3)
    ids, tensor = np.arange(2), torch.tensor(x, dtype=torch.float32)
    np.save(tmp_path / "x.npy", x)
    np.savez(tmp_path / "ordered.npz", x, ids)
    np.savez(tmp_path / "named.npz", y=ids, x=x)
    torch.save((tensor, torch.arange(2)), tmp_path / "x.pt")
    safetensors.torch.save_file({"x": tensor}, tmp_path / "x.safetensors")
    expected = {
        "x.npy": (x,),
        "ordered.npz": (x, ids),
        "named.npz": {"x": x, "y": ids},
        "x.pt": (tensor, torch.arange(2)),
        "x.safetensors": {"x": tensor},
    }
    for name, example in expected.items():
        torch.testing.assert_close(load(f"{code}:seeded", example=tmp_path / name).example, example)


def test_an_example_is_not_unpickled_without_trust(code, tmp_path):
    np.save(tmp_path / "x.npy", np.array([{}], object))
    with pytest.raises(ExportError, match="pickle"):
        load(f"{code}:seeded", example=tmp_path / "x.npy")


def test_labels_are_read_as_windows_saves_them(code, tmp_path):
    (tmp_path / "labels.txt").write_bytes("\ufeffcafé\r\nsea lion \r\n\r\n".encode())
    source = load(f"{code}:seeded", inputs=INPUT, labels=tmp_path / "labels.txt")
    assert source.labels == ("café", "sea lion")


def test_an_argument_is_a_literal_or_a_string():
    texts = ["p=0.1", "sizes=(1, 2)", "pool=avg", "bias=false", "none=None", "rule=a=b", "empty="]
    values = [0.1, (1, 2), "avg", False, None, "a=b", ""]
    assert list(parse_arguments(texts).values()) == values
    for bad in (["p"], ["=1"], ["p=1", "p=2"]):
        with pytest.raises(ExportError, match="--arg"):
            parse_arguments(bad)
