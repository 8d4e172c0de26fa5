"""Weights as users save them."""

import argparse
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from sourcing import load
from torch import nn
from torch.optim.swa_utils import AveragedModel

from dropserve import ExportError

CODE = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, width=4, rate=0.0, device="cpu"):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, width, device=device), nn.BatchNorm1d(width))
        self.drop = nn.Dropout(rate)
        self.head = nn.Linear(width, 2)

    def forward(self, x):
        return self.head(self.drop(self.body(x)))

def forwarding(**settings):
    return Net(**settings)

def configured(config):
    return Net(rate=config["p"])

def compiled():
    return torch.compile(Net(), backend="eager")

def tied():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = model[0].weight
    return model

def lazy():
    return nn.Sequential(nn.LazyLinear(2))

def fourier():
    model = Net()
    model.register_buffer("basis", torch.randn(3), persistent=False)
    return model

def normalised():
    return nn.Sequential(nn.utils.weight_norm(nn.Linear(3, 2)))
"""


@pytest.fixture(scope="module")
def code(tmp_path_factory):
    path = tmp_path_factory.mktemp("code") / "saved_net.py"
    path.write_text(CODE)
    return path


@pytest.fixture
def make(code):
    """A model of `code` with weights of its own."""

    def make(name="Net", **arguments):
        options = {"inputs": ("x:float32[batch,3]",), "random_weights": True}
        model = load(f"{code}:{name}", arguments=arguments, **options).model
        for weight in model.parameters():
            nn.init.normal_(weight)
        return model

    return make


@pytest.fixture
def restore(code, tmp_path):
    def restore(saved, name="Net", **options):
        if not isinstance(saved, Path):
            torch.save(saved, tmp_path / "saved.ckpt")
            saved = tmp_path / "saved.ckpt"
        return load(f"{code}:{name}", weights=saved, inputs=("x:float32[batch,3]",), **options)

    return restore


def assert_same_weights(source, model):
    torch.testing.assert_close(
        list(source.model.parameters()), list(model.parameters()), rtol=0, atol=0
    )


def under(prefix, model):
    return {prefix + key: value for key, value in model.state_dict().items()}


def compile_body(model):
    model.body = torch.compile(model.body, backend="eager")
    return model.state_dict()


SAVERS = {
    "state dict": lambda model: model.state_dict(),
    "DataParallel": lambda model: nn.DataParallel(model).state_dict(),
    "compiled": lambda model: torch.compile(model, backend="eager").state_dict(),
    "compiled in part": compile_body,
    "averaged and compiled": lambda model: under("_orig_mod.", AveragedModel(model)),
    "Lightning": lambda model: {"epoch": 3, "state_dict": under("model.", model)},
    "beside an epoch": lambda model: {**model.state_dict(), "epoch": 3},
    "tutorial": lambda model: {
        "model_state_dict": model.state_dict(),
        "optimizer_state_dict": torch.optim.Adam(model.parameters()).state_dict(),
        "loss": torch.tensor(0.1),
        "best": np.float64(0.9),
        "history": np.arange(3.0),
        "args": argparse.Namespace(data=Path("data"), lr=0.1),
    },
}


@pytest.mark.parametrize("saver", SAVERS)
@pytest.mark.parametrize("name", ["Net", "compiled"])
def test_weights_load_however_they_were_saved(make, restore, saver, name):
    model = make()
    assert_same_weights(restore(SAVERS[saver](model), name), model)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("name", ["Net", "tied", "normalised"])
def test_safetensors_load(make, restore, tmp_path, name):
    model = make(name)
    safetensors.torch.save_model(model, tmp_path / "w.safetensors")
    assert_same_weights(restore(tmp_path / "w.safetensors", name), model)


def test_lazy_layers_take_their_shape_from_the_weights(restore):
    model = nn.Sequential(nn.Linear(3, 2))
    assert_same_weights(restore(model.state_dict(), "lazy"), model)


BOTH = {
    "timm": (
        lambda raw, mean: {"state_dict": raw.state_dict(), "state_dict_ema": mean.state_dict()},
        "state_dict",
    ),
    "torchvision": (
        lambda raw, mean: {
            "model": raw.state_dict(),
            "model_ema": AveragedModel(mean).state_dict(),
        },
        "model",
    ),
    "one dict": (
        lambda raw, mean: {"state_dict": under("net.", raw) | under("slow.", AveragedModel(mean))},
        "net",
    ),
    "inside the model": (lambda raw, mean: {"w": raw.state_dict() | under("ema.", mean)}, "w"),
}


@pytest.mark.parametrize("layout", BOTH)
def test_averaged_weights_are_taken_and_named_unless_a_key_chooses(make, restore, layout):
    raw, mean = make(), make()
    save, key = BOTH[layout]
    source = restore(save(raw, mean))
    assert_same_weights(source, mean)
    assert "(the averaged weights)" in source.notes[0]
    assert "--weights-key" in source.notes[0]
    assert_same_weights(restore(save(raw, mean), weights_key=key), raw)


def test_lightning_keeps_its_average_in_state_dict(make, restore):
    raw, mean = make(), make()
    source = restore({"state_dict": mean.state_dict(), "current_model_state": raw.state_dict()})
    assert_same_weights(source, mean)
    assert "(the averaged weights)" in source.notes[0]


def test_two_sets_of_raw_weights_need_a_key(make, restore):
    teacher = make()
    saved = {"student": make().state_dict(), "teacher": teacher.state_dict()}
    with pytest.raises(ExportError, match=r"student, teacher\. Choose one with --weights-key"):
        restore(saved)
    with pytest.raises(ExportError, match=r"under pupil\. It has: student, teacher"):
        restore(saved, weights_key="pupil")
    assert_same_weights(restore(saved, weights_key="teacher"), teacher)


def test_every_key_that_does_not_fit_is_listed(make, restore):
    state = make().state_dict()
    state["extra.weight"] = state.pop("body.0.bias")
    state["head.bias"] = torch.zeros(7)
    with pytest.raises(ExportError) as refusal:
        restore(state)
    assert str(refusal.value).splitlines()[1:4] == [
        "  missing: body.0.bias",
        "  unexpected: extra.weight",
        "  other shape: head.bias (saved [7], model [2])",
    ]


def test_part_of_a_larger_model_is_taken_only_on_request(make, restore):
    model = make()
    saved = {"state_dict": under("backbone.", model) | {"top.weight": torch.ones(2)}}
    with pytest.raises(ExportError, match=r"top.weight\n.*--weights-key state_dict.backbone"):
        restore(saved)
    assert_same_weights(restore(saved, weights_key="state_dict.backbone"), model)


@pytest.mark.parametrize("name", ["Net", "forwarding"])
def test_saved_hyperparameters_build_the_model(make, restore, name):
    settings = {"width": 6, "rate": 0.3, "lr": 0.1, "device": "cuda"}
    saved = {"state_dict": make(width=6).state_dict(), "hyper_parameters": settings}
    source = restore(saved, name)
    assert source.model.drop.p == 0.3
    assert source.notes[1] == "Settings from the checkpoint: width=6, rate=0.3."
    assert restore(saved, name, arguments={"rate": 0.3}).model.drop.p == 0.3
    with pytest.raises(ExportError, match=r"rate=0.5 contradicts.*rate=0.3"):
        restore(saved, name, arguments={"rate": 0.5})


def test_a_saved_configuration_is_passed_whole(make, restore):
    saved = {"model": make().state_dict(), "config": {"p": 0.25}}
    assert restore(saved, "configured").model.drop.p == 0.25


def test_a_saved_rate_that_the_constructor_does_not_take_is_pointed_out(make, restore):
    source = restore({"model": make().state_dict(), "args": argparse.Namespace(dropout=0.4)})
    assert "dropout=0.4" in source.notes[-1]


def test_a_random_buffer_that_no_state_dict_restores_is_refused(make, restore):
    with pytest.raises(ExportError, match="draws basis at random"):
        restore(make("fourier").state_dict(), "fourier")


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        import os

        return os.makedirs, (str(self.path),)


def test_a_file_runs_code_only_when_trusted(make, restore, tmp_path):
    saved = {"model": make().state_dict(), "extra": MakesFolder(tmp_path / "ran")}
    with pytest.raises(ExportError, match=r"os.makedirs.*--trust-pickle"):
        restore(saved)
    assert not (tmp_path / "ran").exists()
    restore(saved, trust_pickle=True)
    assert (tmp_path / "ran").exists()


def test_a_pickled_model_gives_its_weights_and_holds_the_source_to_its_rates(make, restore):
    model = make(rate=0.3)
    with pytest.raises(ExportError, match=r"drop.p \(saved 0.3, model 0.0\)"):
        restore(model, trust_pickle=True)
    assert_same_weights(restore(model, trust_pickle=True, arguments={"rate": 0.3}), model)


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
@pytest.mark.parametrize("content", [b"", b"version https://git-lfs", b"PK\x03\x04cut short"])
def test_a_damaged_file_is_named(restore, tmp_path, suffix, content):
    path = tmp_path / f"broken{suffix}"
    path.write_bytes(content)
    with pytest.raises(ExportError, match=f"broken{suffix}"):
        restore(path)


def test_a_file_without_a_state_dict_says_so(restore):
    with pytest.raises(ExportError, match="holds no state dict"):
        restore(torch.zeros(3))
