"""Every kind of site is sampled as torch samples it, or uncertainty is refused with the reason."""

import random

import numpy as np
import pytest
import torch
from nets import Net, assert_matches_torch, assert_same_moments, exported, rows, training_draws
from timm.layers import DropBlock2d
from torch import nn
from torch.nn import functional as F

from dropserve import UncertaintyUnavailableError
from dropserve.models import StochasticDepth

X = rows(2, 8)


def in_training(noisy):
    return lambda self, h: noisy(self, h) if self.training else h


def layer(module, shape=(16,)):
    return Net(lambda self, h: self.layer(h.unflatten(1, shape)).flatten(1), layer=module)


def recurrent(kind, **options):
    torch.manual_seed(0)
    size = 2 if options.get("bidirectional") else 4
    rnn = kind(4, size, num_layers=3, dropout=0.3, batch_first=True, **options)
    return Net(lambda self, h: self.rnn(h.unflatten(1, (4, 4)))[0].flatten(1), rnn=rnn)


def attention(self, h):
    tokens = h.unflatten(1, (4, 4)).transpose(0, 1)
    return self.attend(tokens, tokens, tokens)[0].transpose(0, 1).flatten(1)


def causal_attention(self, h):
    q = h.unflatten(1, (2, 4, 2))
    rate = 0.3 * self.training
    mixed = F.scaled_dot_product_attention(q, q[:, :1], q[:, 1:], None, rate, True, enable_gqa=True)
    return mixed.flatten(1)


def interleaved(self, h):
    folded = h.unflatten(1, (4, 4)).transpose(0, 1).reshape(-1, 4)
    return F.dropout(folded, 0.3, self.training).view(4, -1, 4).transpose(0, 1).flatten(1)


def branch_skip(self, h):
    if not self.training:
        return (h + 0.6 * self.block(h)).relu()
    if torch.rand(1) > 0.6:
        return h.relu()
    return (h + self.block(h)).relu()


def clamped_in_training(self, h):
    h = F.dropout(h, 0.3, self.training)
    if self.training and not torch.isfinite(h).all():
        h = h.clamp(-1e4, 1e4)
    return h


def assigned(self, h):
    h[torch.rand_like(h) < 0.3] = 0
    return h / 0.7


def depth(convention, mode):
    torch.manual_seed(0)
    return layer(StochasticDepth(nn.Linear(16, 16), 0.7, convention=convention, mode=mode))


# The model, its kind of site, and the mode in which its sampler can run.
SAMPLED = {
    "in place": (layer(nn.Dropout(0.3, inplace=True)), "mask", "shared"),
    "channels": (layer(nn.Dropout1d(0.3), (4, 4)), "mask", "shared"),
    "channel alpha": (layer(nn.FeatureAlphaDropout(0.3), (4, 2, 2)), "mask", "shared"),
    "dropblock": (layer(DropBlock2d(0.3, block_size=3), (1, 4, 4)), "mask", "rows"),
    "lstm both ways": (recurrent(nn.LSTM, bidirectional=True), "mask", "shared"),
    "gru": (recurrent(nn.GRU), "mask", "shared"),
    "rnn": (recurrent(nn.RNN, nonlinearity="relu", bias=False), "mask", "shared"),
    "attention": (Net(attention, attend=nn.MultiheadAttention(4, 2, 0.3)), "mask", "shared"),
    "causal attention": (Net(causal_attention), "mask", "shared"),
    "interleaved rows": (Net(interleaved), "mask", "single"),
    "weights": (
        Net(lambda self, h: F.linear(h, F.dropout(self.block.weight, 0.3, self.training))),
        "mask",
        "rows",
    ),
    "one mask for a batch": (
        Net(in_training(lambda self, h: h * h.new_empty(16).bernoulli_(0.7) / 0.7)),
        "mask",
        "shared",
    ),
    "gaussian": (
        Net(in_training(lambda s, h: h * (1 + torch.randn_like(h) / 3))),
        "mask",
        "shared",
    ),
    "learned rates": (
        Net(in_training(lambda s, h: h * torch.bernoulli(s.block.bias.sigmoid().expand_as(h)) * 2)),
        "mask",
        "shared",
    ),
    "masked fill": (
        Net(in_training(lambda s, h: h.masked_fill(torch.rand_like(h) < 0.3, 0) / 0.7)),
        "mask",
        "shared",
    ),
    "floor": (
        Net(in_training(lambda s, h: h.div(0.7) * (0.7 + torch.rand(len(h), 1)).floor_())),
        "gate",
        "shared",
    ),
    "a tensor of one rate": (
        Net(in_training(lambda s, h: h * torch.bernoulli(h.new_full((len(h), 1), 0.7)) / 0.7)),
        "gate",
        "shared",
    ),
    "assignment": (Net(in_training(assigned)), "mask", "shared"),
    "huang by batch": (depth("huang", "batch"), "gate", "shared"),
    "inverted by row": (depth("inverted", "row"), "gate", "shared"),
    "a python if": (Net(branch_skip), "gate", "shared"),
    "a check in training": (Net(clamped_in_training), "mask", "shared"),
}


@pytest.mark.parametrize(("model", "kind", "mode"), SAMPLED.values(), ids=SAMPLED)
def test_a_site_is_sampled_as_torch_samples_it(model, kind, mode, tmp_path):
    bundle = exported(model, X, tmp_path)
    assert_matches_torch(bundle, model, X)
    estimate = bundle.uncertainty(X, samples=1024)["output"]
    assert {site.kind for site in bundle.manifest.sampler.sites} == {kind}
    assert bundle.manifest.sampler.mode == mode
    alone = bundle.uncertainty(X[1:], samples=1024)["output"]
    np.testing.assert_allclose(alone.mean, estimate.mean[1:], atol=1e-5)
    assert_same_moments(alone, training_draws(model, X[1:]))


def python_skip(self, h):
    h = self.drop(h)
    if self.training and random.gauss() < 0.3:
        return h
    return h + self.block(h)


def test_a_skip_that_cannot_be_sampled_refuses_uncertainty_until_it_is_stripped(tmp_path):
    model = Net(python_skip, drop=nn.Dropout(0.3))
    bundle = exported(model, X, tmp_path)
    assert_matches_torch(bundle, model, X)
    reason = r"test_sites\.py:\d+ +if self.training and random[\s\S]*StochasticDepth.*--strip model"
    with pytest.raises(UncertaintyUnavailableError, match=reason):
        bundle.uncertainty(X)

    bundle = exported(model, X, tmp_path, strip=["model"])
    assert bundle.manifest.stripped == ("model",)
    twin = Net(lambda self, h: (h := self.drop(h)) + self.block(h), drop=nn.Dropout(0.3))
    assert_same_moments(bundle.uncertainty(X, samples=1024)["output"], training_draws(twin, X))


def test_stripping_one_site_samples_the_others(tmp_path):
    parts = {"first": nn.Dropout(0.5), "second": nn.Dropout(0.2)}
    model = Net(lambda self, h: self.second(self.block(self.first(h))), **parts)
    bundle = exported(model, X, tmp_path, strip=["first"])
    model.first.p = 0
    assert_same_moments(bundle.uncertainty(X, samples=1024)["output"], training_draws(model, X))


class Auxiliary(nn.Module):
    """Its only dropout lies on a path that also changes what it returns."""

    def __init__(self):
        super().__init__()
        self.net = Net(lambda self, h: self.drop(h), drop=nn.Dropout(0.3))

    def forward(self, x):
        if self.training:
            return self.net(F.dropout(x, 0.2)), x.sum()
        return self.net(x)


REFUSED = {
    "no site": (Net(lambda self, h: F.dropout(h, 0.0, self.training)), "Nothing can be sampled"),
    "mixed conventions": (
        Net(lambda self, h: F.dropout(h, 0.3) if self.training else h * 0.7),
        "differs from eval mode by more than its noise",
    ),
    "a permutation": (Net(in_training(lambda s, h: h[:, torch.randperm(16)])), "randperm"),
    "a lost site": (Auxiliary(), r"F\.dropout\(x, 0\.2\)"),
}


@pytest.mark.parametrize(("model", "reason"), REFUSED.values(), ids=REFUSED)
def test_without_a_sampler_the_plain_model_works_and_says_why(model, reason, tmp_path):
    bundle = exported(model, X, tmp_path)
    assert_matches_torch(bundle, model, X)
    with pytest.raises(UncertaintyUnavailableError, match=reason):
        bundle.uncertainty(X)
    assert not (tmp_path / "bundle/sampler.onnx").exists()
