"""Inputs, outputs and shapes as models really have them."""

import copy
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from nets import (
    Net,
    assert_matches_torch,
    assert_same_moments,
    exported,
    operators,
    rows,
    training_draws,
)
from torch import nn
from torch.nn import functional as F

from dropserve import ExportError, InputError
from dropserve.export import export_model
from dropserve.export.graph import editing
from dropserve.export.reference.comparison import Comparison
from dropserve.models import MLP, ResNet

X = rows(3, 8)
Pair = namedtuple("Pair", ["label", "x"])


@dataclass
class Answer:
    logits: torch.Tensor
    extra: Pair
    missing: torch.Tensor | None = None


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.head = nn.Embedding(20, 8), nn.Linear(8, 3)

    def forward(self, ids, x=None, mask=None, scale=1.0):
        logits = self.head(F.dropout(self.words(ids), 0.2, self.training)) * mask[..., None] * scale
        return Answer(logits, Pair(logits.argmax(-1), x + 1))


def test_inputs_and_outputs_keep_their_names_and_types(tmp_path):
    ids, model = torch.arange(5)[None], Tagger()
    example = {"mask": ids > 0, "ids": ids, "x": np.ones((1, 2)), "scale": 2.0}
    specs = ["ids:int64[batch,tokens]", "mask:bool[batch,tokens]"]
    bundle = exported(model, example, tmp_path, inputs=specs, task="classification", class_axis=-1)

    assert [str(spec) for spec in bundle.manifest.inputs + bundle.manifest.outputs] == [
        *("ids:int64[batch,tokens]", "x:float32[batch,2]", "mask:bool[batch,tokens]"),
        *("logits:float32[batch,tokens,3]", "extra_label:int64[batch,tokens]"),
        "extra_x:float32[batch,2]",
    ]
    inputs = torch.arange(18).reshape(2, 9), rows(2, 2), rows(2, 9) > 0
    expected = model.eval()(*inputs, scale=2.0).logits.detach()
    np.testing.assert_allclose(bundle.predict(inputs)["logits"], expected, atol=1e-5)
    estimates = bundle.uncertainty(inputs)
    assert list(estimates) == ["logits", "extra_x"]
    assert estimates["logits"].entropy.shape == (2, 9)
    assert estimates["extra_x"].entropy is None
    with pytest.raises(InputError, match="outside 0 to 19"):
        bundle.predict((inputs[0] - 1, *inputs[1:]))


class Echo(nn.Module):
    def forward(self, batch):
        return {"image": F.dropout(batch["image"], 0.5, self.training), "same": batch["image"]}


def test_a_dict_argument_and_an_output_named_like_an_input(tmp_path):
    bundle = exported(Echo(), {"image": X}, tmp_path)
    np.testing.assert_array_equal(bundle.predict({"image": X})["image"], X)
    estimates = bundle.uncertainty(X)
    np.testing.assert_allclose(estimates["image"].variance, X**2, rtol=1e-5)
    np.testing.assert_array_equal(estimates["same"].variance, 0)


class TimeFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 6, num_layers=2, dropout=0.3)

    def forward(self, x):
        states, (last, _) = self.lstm(x)
        return states, last


def test_a_batch_axis_that_is_not_the_first_and_a_dynamic_length(tmp_path):
    model = TimeFirst()
    bundle = exported(model, rows(5, 1, 4), tmp_path, inputs=["x:float32[time,batch,4]"])
    x = rows(11, 3, 4)
    last = model.eval()(x)[1].detach()
    np.testing.assert_allclose(bundle.predict(x)["output_1"], last, atol=1e-5)
    whole, alone = (bundle.uncertainty(part)["output_0"] for part in (x, x[:7, 2:]))
    np.testing.assert_allclose(whole.variance[:7, 2:], alone.variance, atol=1e-6)


REFUSED = {
    "a squeeze": (lambda self, h: h.squeeze(), r"batch = 1.*\n.*test_interfaces\.py:\d+"),
    "a branch on values": (lambda self, h: h if h.sum() > 0 else -h, "torch.where"),
    "a loop over rows": (
        lambda self, h: torch.stack([row + 1 for row in h]),
        r"loops over.*\n +test_interfaces\.py:\d+",
    ),
    "a branch at one row": (lambda self, h: h if h.shape[0] > 1 else -h, "batch = 1"),
    "a branch at many rows": (lambda self, h: -h if h.shape[0] > 100 else h, "batch = 101"),
    "a branch at a multiple": (lambda self, h: h if h.shape[0] % 16 else -h, "batch = 16"),
    "a fixed batch": (lambda self, h: h.view(3, 16), "any number of rows"),
    "nan": (lambda self, h: h * torch.nan, "NaN"),
}


@pytest.mark.parametrize(("middle", "message"), REFUSED.values(), ids=REFUSED)
def test_a_model_that_one_graph_cannot_hold_is_refused(middle, message, tmp_path):
    with pytest.raises(ExportError, match=message):
        export_model(Net(middle), X, tmp_path / "bundle")
    assert not list(tmp_path.iterdir())


def bounded(self, h):
    assert h.shape[0] <= 50
    return h


def test_a_size_that_the_model_refuses_becomes_a_limit(tmp_path):
    bundle = exported(Net(bounded), X, tmp_path)
    with pytest.raises(InputError, match="limit 50"):
        bundle.predict(rows(51, 8))


@pytest.mark.parametrize(("scale", "offset"), [(1e-8, 0), (1, 1000)])
def test_a_small_error_is_caught_at_any_scale_and_offset(scale, offset, tmp_path):
    model = Net(lambda self, h: h * 1.01 if torch.compiler.is_exporting() else h)
    with torch.no_grad():
        model.head.weight.mul_(scale)
        model.head.bias.fill_(offset)
    with pytest.raises(ExportError, match="does not match torch"):
        export_model(model, X, tmp_path / "bundle")


def test_rounding_that_a_deep_network_amplifies_is_not_refused(tmp_path):
    def chaotic(self, h):
        for _ in range(11):
            h = (2 * self.block(h)).sin()
        return h

    report = export_model(Net(chaotic), X, tmp_path / "bundle")
    assert report.largest_difference > 5e-4


@pytest.mark.parametrize(
    "middle",
    [
        lambda self, h: F.dropout(h.softmax(0), 0.3, self.training),
        lambda self, h: F.dropout(torch.where(h.max() > 1e6, h / 255, h), 0.3, self.training),
    ],
)
def test_rows_that_affect_each_other_are_found(middle, tmp_path):
    model = Net(middle)
    bundle = exported(model, X, tmp_path)
    assert not bundle.manifest.batchable
    mean = bundle.uncertainty(X, samples=320)["output"].mean
    np.testing.assert_allclose(mean, model.eval()(X).detach(), atol=0.1)


def test_an_output_without_rows(tmp_path):
    model = Net(lambda self, h: F.dropout(h, 0.3, self.training).sum(0))
    bundle = exported(model, X, tmp_path)
    assert not bundle.manifest.batchable
    assert bundle.uncertainty(X, return_samples=True)["output"].samples.shape == (32, 3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_precisions(dtype, tmp_path):
    model = Net(lambda self, h: F.dropout(h, 0.3, self.training)).to(dtype)
    bundle = exported(model, X.to(dtype), tmp_path)
    wide = torch.promote_types(dtype, torch.float32)
    assert model.head.weight.dtype == dtype
    assert_matches_torch(bundle, copy.deepcopy(model).to(wide), X.to(wide))
    assert bundle.uncertainty(X)["output"].variance.min() > 0


def test_a_conditional_after_a_site(tmp_path):
    def middle(self, h):
        h = F.dropout(h, 0.3, self.training)
        return torch.cond(h.square().sum() > 0, lambda h: h.sin(), lambda h: h.cos(), [h])

    twin = Net(lambda self, h: F.dropout(h, 0.3).sin())
    bundle = exported(Net(middle), X, tmp_path)
    assert bundle.manifest.no_sampler_reason is None
    assert_same_moments(bundle.uncertainty(X, samples=256)["output"], training_draws(twin, X))


def test_weights_too_large_for_protobuf_go_into_files_of_their_own(tmp_path, monkeypatch):
    monkeypatch.setattr(editing, "INLINE_BYTES", 0)
    model, x = MLP(), rows(2, 64)
    bundle = exported(model, x, tmp_path)
    for name in ("model.onnx.data", "sampler.onnx.data"):
        (tmp_path / "bundle" / name).write_bytes(b"")
    assert_matches_torch(bundle, model, x)
    assert bundle.uncertainty(x)["output"].variance.min() > 0


@pytest.mark.slow(seconds=90)
def test_weights_over_two_gigabytes(tmp_path):
    model = nn.Sequential(nn.Linear(16_500, 16_500), nn.Dropout(), nn.Linear(16_500, 16_500)).eval()
    x = rows(1, 16_500)
    bundle = exported(model, x, tmp_path)
    assert (tmp_path / "bundle/model.onnx.data").stat().st_size > 2**31
    np.testing.assert_allclose(bundle.predict(x)["output"], model(x).detach(), atol=1e-4)
    assert bundle.uncertainty(x)["output"].variance.min() > 0


@pytest.mark.parametrize("convention", ["huang", "inverted"])
@pytest.mark.parametrize(("network", "shape"), [(MLP, (64,)), (ResNet, (1, 8, 8))])
def test_the_plain_graph_is_that_of_a_twin_without_regularisers(
    network, shape, convention, tmp_path
):
    x = rows(2, *shape)
    model = network(survival=0.5, dropout=0.2, convention=convention)
    twin = network(survival=1, dropout=0).eval()
    for one in (model, twin):
        # Away from their initial values, which the optimiser would simplify.
        for weight in one.parameters():
            nn.init.uniform_(weight, -0.3, 0.3)
    bundle = exported(model, x, tmp_path, uncertainty=False)
    torch.onnx.export(twin, (x,), tmp_path / "twin.onnx", dynamic_shapes=({0: "batch"},))
    assert operators(tmp_path / "bundle/model.onnx") == operators(tmp_path / "twin.onnx")
    assert_matches_torch(bundle, model, x)
    assert b"networks.py" not in (tmp_path / "bundle/model.onnx").read_bytes()


def test_pooling_after_a_permutation_is_a_plain_mean(tmp_path):
    class Permuted(nn.Module):
        def forward(self, x):
            return F.adaptive_avg_pool2d(x.permute(0, 3, 1, 2), 1).flatten(1)

    x = rows(3, 5, 6, 4)
    assert_matches_torch(exported(Permuted(), x, tmp_path), Permuted(), x)
    assert operators(tmp_path / "bundle/model.onnx") == ["Transpose", "ReduceMean", "Reshape"]


def test_rounding_is_judged_on_the_input_at_hand():
    """A row far from the example can round a thousand times as much, and that excuses no other."""
    far, wanted = {"x": np.ones(1)}, {"y": np.array([[100, 0.1], [-100, 0.2]], np.float32)}
    comparison = Comparison([wanted], lambda inputs: {"y": 1e-4 if inputs is far else 1e-7})
    found = {"y": wanted["y"] + np.float32(1e-3)}
    assert comparison.mismatch(found, wanted, far) is None
    assert "differs by 0.001" in comparison.mismatch(found, wanted)
    assert "differs by 0.01" in comparison.mismatch({"y": wanted["y"] + 0.01}, wanted, far)
