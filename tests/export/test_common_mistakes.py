"""Ways in which real models stay random after `eval()`, and ordinary ones that only look so."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from nets import Net, assert_matches_torch, assert_same_moments, exported, rows, training_draws
from timm.layers import DropPath
from torch import nn
from torch.nn import functional as F
from torch.optim.swa_utils import AveragedModel
from torchvision.ops import StochasticDepth

from dropserve import StochasticModelError, load
from dropserve.export import export_model

X = rows(3, 8)


def attention(self, h):
    tokens = h.view(-1, 1, 4, 4)
    return F.scaled_dot_product_attention(tokens, tokens, tokens, dropout_p=0.2).flatten(1)


def numpy_mask(self, h):
    return h * torch.from_numpy(self.generator.random(16) > 0.3)


def python_skip(self, h):
    return h + self.block(h) if random.random() < 0.8 else h


STILL_RANDOM = {
    "a flag that eval() does not reach": Net(
        lambda self, h: F.dropout(h, 0.3, self.config.train), config=SimpleNamespace(train=True)
    ),
    "layers in a plain list": Net(lambda self, h: self.drops[0](h), drops=[nn.Dropout(0.3)]),
    "attention with a fixed rate": Net(attention),
    "a mask from NumPy": Net(numpy_mask, generator=np.random.default_rng(0)),
    "a skip in every mode": Net(python_skip),
    "a drop path in every mode": Net(
        lambda self, h: h + self.block(h) * h.new_empty(len(h), 1).bernoulli_(0.8) / 0.8
    ),
}


@pytest.mark.parametrize("model", STILL_RANDOM.values(), ids=STILL_RANDOM)
def test_a_model_that_stays_random_is_refused_and_leaves_nothing(model, tmp_path):
    with pytest.raises(StochasticModelError, match=r"test_common_mistakes\.py:\d+"):
        exported(model, X, tmp_path)
    assert not list(tmp_path.iterdir())


def residual(drop):
    return Net(lambda self, h: h + self.drop(self.block(h)), drop=drop)


def layer(module):
    return Net(lambda self, h: self.layer(h), layer=module)


class FrozenBlock(Net):
    def train(self, mode=True):
        super().train(mode)
        self.frozen.eval()
        return self


class Auxiliary(Net):
    def forward(self, x):
        logits = super().forward(x)
        return (logits, self.block(self.stem(x))) if self.training else logits


ORDINARY = {
    "timm's drop path": residual(DropPath(0.3)),
    "torchvision's, by batch": residual(StochasticDepth(0.3, "batch")),
    "one layer called twice": Net(
        lambda self, h: self.drop(self.block(self.drop(h))), drop=nn.Dropout(0.3)
    ),
    "alpha dropout": layer(nn.Sequential(nn.SELU(), nn.AlphaDropout(0.2))),
    "random slopes": layer(nn.RReLU()),
    "a train() of its own": FrozenBlock(
        lambda self, h: self.drop(self.frozen(h)), frozen=nn.Dropout(0.6), drop=nn.Dropout(0.1)
    ),
}


@pytest.mark.parametrize("model", ORDINARY.values(), ids=ORDINARY)
def test_an_ordinary_model_is_exported_and_sampled_as_torch_samples_it(model, tmp_path):
    bundle = exported(model, X[:1], tmp_path)
    assert_matches_torch(bundle, model, X)
    assert_same_moments(bundle.uncertainty(X, 2048)["output"], training_draws(model, X))


def normalised(self, h, training):
    h = F.batch_norm(h, self.norm.running_mean, self.norm.running_var, training=training)
    return F.dropout(h, 0.3, self.training)


def test_one_flag_for_a_norm_and_a_dropout_samples_only_the_dropout(tmp_path):
    norm = nn.BatchNorm1d(16, affine=False)
    bundle = exported(Net(lambda s, h: normalised(s, h, s.training), norm=norm), X, tmp_path)
    frozen = Net(lambda s, h: normalised(s, h, False), norm=norm)
    assert_same_moments(bundle.uncertainty(X, 2048)["output"], training_draws(frozen, X))


DISGUISES = {
    "an output for training alone": lambda model: Auxiliary(model.middle, layer=model.layer),
    "averaged and compiled": lambda model: torch.compile(AveragedModel(model)),
}


@pytest.mark.parametrize("disguise", DISGUISES.values(), ids=DISGUISES)
def test_what_surrounds_a_network_changes_no_answer(disguise, tmp_path):
    model = layer(nn.Dropout(0.3))
    bundle = exported(disguise(model), X, tmp_path)
    assert_matches_torch(bundle, model, X)
    assert_same_moments(bundle.uncertainty(X, 2048)["output"], training_draws(model, X))


def test_options_may_be_none_and_a_bare_sequential_shows_no_line_of_torchs(tmp_path):
    options = dict.fromkeys(["inputs", "strip", "always_on", "precision", "max_change"])
    net = nn.Sequential(nn.Linear(8, 2), nn.Dropout(0.2))
    report = str(export_model(net, X, tmp_path / "bundle", **options))
    assert "dropout, p=0.2" in report
    assert ".py" not in report


def test_take_along_dim_is_exported_with_torchs_indices(tmp_path):
    class Picking(nn.Module):
        def forward(self, x, index):
            picked = torch.take_along_dim(x, index[..., None], dim=1)
            return F.dropout(picked, 0.1, self.training)

    x, net = torch.rand(3, 5, 4), Picking().eval()
    export_model(net, (x[:2], torch.tensor([[0, 1], [4, 2]])), tmp_path / "bundle")
    index = torch.tensor([[3, -1], [7, 0], [-6, 2]])
    found = load(tmp_path / "bundle").predict({"x": x.numpy(), "index": index.numpy()})
    np.testing.assert_array_equal(found["output"], net(x, index))
