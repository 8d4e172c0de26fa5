"""`dropserve export`, from each kind of source to a bundle that answers."""

import subprocess
import sys

import numpy as np
import pytest
import timm
import torch
from sourcing import encoded, letter_tokenizer, picture, save_bert

import dropserve
from dropserve.cli.main import main

LAYERS = """\
from torch import nn
from torch.nn import functional as F

class Head(nn.Linear):
    def forward(self, x):
        return super().forward(F.dropout(x, 0.5))
"""
NET = """\
from torch import nn
from command_layers import Head

class Net(nn.Module):
    def __init__(self, rate=0.0, faulty=False):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Dropout(rate))
        self.head = (Head if faulty else nn.Linear)(16, 3)

    def forward(self, x):
        return self.head(self.body(x))
"""
X = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    (folder / "command_layers.py").write_text(LAYERS)
    (folder / "command_net.py").write_text(NET)
    generator = torch.Generator().manual_seed(0)
    shapes = {"body.0.weight": (16, 4), "body.0.bias": 16, "head.weight": (3, 16), "head.bias": 3}
    state = {key: torch.randn(shape, generator=generator) for key, shape in shapes.items()}
    torch.save(state, folder / "state.pt")
    wrapped = {f"model._orig_mod.{key}": value for key, value in state.items()}
    torch.save({"state_dict": wrapped, "hyper_parameters": {"rate": 0.25}}, folder / "last.ckpt")
    np.save(folder / "x.npy", X.astype(np.float64))
    return folder


def expected(project):
    w1, b1, w2, b2 = (value.numpy() for value in torch.load(project / "state.pt").values())
    return np.tanh(X @ w1.T + b1) @ w2.T + b2


def export(source, bundle, *options):
    return main(["export", str(source), "-o", str(bundle), *map(str, options)])


def test_a_checkpoint_exports_with_its_saved_rate(project, tmp_path):
    (tmp_path / "labels.txt").write_text("a\nb\nc\n")
    options = ["--weights", project / "last.ckpt", "--example", project / "x.npy"]
    options += ["--task", "classification", "--labels", tmp_path / "labels.txt"]
    assert export(f"{project}/command_net.py:Net", tmp_path / "m", *options) == 0
    model = dropserve.load(tmp_path / "m")
    np.testing.assert_allclose(model.predict(X)["output"], expected(project), atol=1e-5)
    assert [site.noise.rate for site in model.manifest.sampler.sites] == [pytest.approx(0.25)]
    assert model.manifest.outputs[0].labels == ("a", "b", "c")


def test_rates_at_zero_are_reported_with_how_to_pass_them(project, tmp_path, capsys):
    options = ["--weights", project / "state.pt", "--input", "x:float32[batch,4]"]
    assert export(f"{project}/command_net.py:Net", tmp_path / "m", *options) == 0
    assert "--arg" in capsys.readouterr().out
    with pytest.raises(dropserve.UncertaintyUnavailableError):
        dropserve.load(tmp_path / "m").uncertainty(X)


def test_a_draw_in_eval_mode_is_refused_at_its_line_until_stripped(project, tmp_path, capsys):
    source, bundle = f"{project}/command_net.py:Net", tmp_path / "m"
    options = ["--weights", project / "state.pt", "--input", "x:float32[batch,4]"]
    options += ["--arg", "faulty=True"]
    assert export(source, bundle, *options) == 1
    assert "command_layers.py:6" in capsys.readouterr().err
    assert not bundle.exists()
    assert export(source, bundle, *options, "--strip", "head", "--no-uncertainty") == 0
    predicted = dropserve.load(bundle).predict(X)["output"]
    np.testing.assert_allclose(predicted, expected(project), atol=1e-5)


def test_a_timm_bundle_takes_an_image_file(tmp_path):
    net = timm.create_model("test_resnet", num_classes=3).eval()
    torch.save(net.state_dict(), tmp_path / "w.pt")
    options = ["--weights", tmp_path / "w.pt", "--arg", "num_classes=3"]
    assert export("timm:test_resnet", tmp_path / "m", *options) == 0
    image = picture(211, 180)
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=net))
    predicted = dropserve.load(tmp_path / "m").predict(encoded(image))["output"]
    np.testing.assert_allclose(predicted, net(transform(image)[None]).detach(), atol=1e-5)


def test_a_transformers_bundle_takes_text_without_torch(tmp_path):
    net = save_bert(tmp_path / "bert", id2label={0: "no", 1: "yes"})
    assert export(f"hf:{tmp_path / 'bert'}", tmp_path / "m") == 0
    texts = ["Short.", "A longer text, padded."]
    script = f"""
import sys, numpy, dropserve
model = dropserve.load({str(tmp_path / "m")!r})
numpy.save({str(tmp_path / "logits.npy")!r}, model.predict({texts!r})["logits"])
assert model.uncertainty({texts!r})["logits"].variance.all()
assert model.manifest.outputs[0].labels == ("no", "yes")
assert not {{"torch", "transformers"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    logits = net(**letter_tokenizer()(texts, padding=True, return_tensors="pt")).logits
    np.testing.assert_allclose(np.load(tmp_path / "logits.npy"), logits.detach(), atol=1e-5)


SEQUENCES = """\
import torch
from torch import nn

def build():
    torch.manual_seed(0)
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, norm_first=True), 1)
"""


@pytest.fixture
def sequences(tmp_path):
    (tmp_path / "sequences.py").write_text(SEQUENCES)
    return f"{tmp_path}/sequences.py:build", tmp_path / "m", "--input", "src:float32[steps,batch,4]"


def test_a_limit_bounds_its_axis_and_no_library_has_a_word_to_add(sequences, tmp_path):
    source, bundle, *options = sequences
    script = "from dropserve.cli.main import main; raise SystemExit(main())"
    command = [sys.executable, "-c", script, "export", source, "-o", bundle, *options]
    done = subprocess.run([*command, "--limit", "steps=6"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    model = dropserve.load(bundle)
    assert model.predict(np.ones((6, 1, 4)))["output"].shape == (6, 1, 4)
    with pytest.raises(dropserve.InputError, match="steps = 7, above the limit 6"):
        model.predict(np.ones((7, 1, 4)))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--limit", "tokens=6"], "tokens names no dynamic axis"),
        (["--limit", "steps=0"], "is not AXIS=N"),
        (["--limit", "steps"], "is not AXIS=N"),
        (["--limit", "steps=6", "--limit", "steps=7"], "given twice"),
        (["--input", "src:float32[9,batch,4]"], "described twice"),
    ],
)
def test_a_limit_or_an_input_in_doubt_is_refused(options, cause, sequences, capsys):
    assert export(*sequences, *options) == 1
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    "words",
    [
        "export net.py:Net -o m --weights a.pt --weights b.pt",
        "export net.py:Net -o m --output n",
        "export net.py:Net -o m --precision fp32 --precision fp16",
        "serve m --port 3000 --port 3001",
        "score m data.csv -o a.csv -o b.csv",
    ],
)
def test_no_option_replaces_an_earlier_one(words, capsys):
    with pytest.raises(SystemExit):
        main(words.split())
    assert "is given twice" in capsys.readouterr().err
