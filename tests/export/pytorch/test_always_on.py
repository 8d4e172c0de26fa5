"""Noise that stays on in eval mode on purpose is held for predictions, and sampled."""

import copy
import math
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from nets import (
    Net,
    assert_matches_torch,
    assert_same_moments,
    exported,
    operators,
    rows,
    training_draws,
)
from scipy.integrate import quad
from scipy.special import expit, logit
from torch import nn
from torch.nn import functional as F

import dropserve
from dropserve import ExportError, StochasticModelError, UncertaintyUnavailableError
from dropserve.export import export_model
from dropserve.export.pytorch.probe.eval_mode import EvalMode
from dropserve.export.pytorch.probe.probe import Probe
from dropserve.export.pytorch.run.forward import plain_torch
from dropserve.export.pytorch.run.network import Network
from dropserve.export.pytorch.run.private_copy import private_copy

X = rows(3, 8)


def own_draws(model, x, count=1500):
    model = copy.deepcopy(model).eval()
    torch.manual_seed(0)
    with torch.no_grad():
        return torch.stack([model(x) for _ in range(count)])


def assert_samples_like(bundle, draws, x=X):
    assert_same_moments(bundle.uncertainty(x, samples=2048)["output"], draws)


class Subclass(nn.Dropout):
    def forward(self, x):
        return F.dropout(x, self.p, True)


def other_rate_in_training(self, h):
    if self.training:
        return F.dropout(h, 0.1)
    return F.dropout(h, 0.4, True)


def concrete(self, h):
    u = torch.rand_like(h)
    dropped = torch.sigmoid((self.logit + torch.log(u + 1e-7) - torch.log(1 - u + 1e-7)) / 0.7)
    return h * (1 - dropped) / (1 - self.logit.sigmoid())


def mean_drop(rate_logit, temperature=0.7):
    return quad(lambda u: expit((rate_logit + logit(u)) / temperature), 0, 1)[0]


LOGITS = np.linspace(-2, 0.5, 16)


def mask_by_distribution(self, h):
    law = torch.distributions.RelaxedBernoulli(torch.tensor(0.7), logits=self.logit)
    return h * law.rsample(h.shape)


# Each with its parts, and the mean of the factor that it puts on the activations.
KINDS = {
    "several layers": (
        lambda self, h: F.dropout(self.drop(F.dropout(h, 0.1, self.training or self.mc)), 0.2),
        {"drop": Subclass(0.3), "mc": True},
        1,
    ),
    "another rate in training": (other_rate_in_training, {}, 1),
    "gaussian": (
        lambda self, h: h * (1 + self.std * torch.randn_like(h)),
        {"std": nn.Parameter(torch.tensor(0.5))},
        1,
    ),
    "log-normal": (lambda self, h: h * (0.5 * torch.randn_like(h)).exp(), {}, math.exp(0.125)),
    "not inverted": (lambda self, h: h * (torch.rand_like(h) > 0.3), {}, 0.7),
    "a tensor of rates": (lambda self, h: h * torch.bernoulli(torch.ones_like(h) * 0.6), {}, 0.6),
    "a learnt threshold": (
        lambda self, h: h.masked_fill(torch.rand_like(h) < self.logit.sigmoid(), 0),
        {"logit": nn.Parameter(torch.tensor(-1.0))},
        expit(1),
    ),
    "concrete, by channel": (
        concrete,
        {"logit": nn.Parameter(torch.tensor(LOGITS).float())},
        [(1 - mean_drop(one)) / expit(-one) for one in LOGITS],
    ),
    "a relaxed distribution": (
        mask_by_distribution,
        {"logit": nn.Parameter(torch.tensor(1.0))},
        mean_drop(1),
    ),
}


@pytest.mark.parametrize(("middle", "parts", "mean"), KINDS.values(), ids=KINDS)
def test_a_site_is_held_at_its_true_mean_and_sampled(middle, parts, mean, tmp_path):
    model = Net(middle, **parts)
    bundle = exported(model, X, tmp_path, always_on="*")
    assert_matches_torch(bundle, Net(lambda self, h: h * torch.tensor(mean).float()), rows(5, 8))
    assert not {"Log", "Exp", "Sigmoid", "Less"} & {*operators(tmp_path / "bundle/model.onnx")}
    assert_samples_like(bundle, own_draws(model, X))


@settings(max_examples=8, derandomize=True, deadline=None)
@given(st.floats(-4, 2), st.floats(0.1, 2))
def test_a_relaxed_mask_is_held_at_its_integral_whatever_its_rate(rate_logit, temperature):
    class Relaxed(nn.Module):
        def forward(self, x):
            return (
                x
                * torch.empty_like(x)
                .uniform_()
                .logit_()
                .add_(rate_logit)
                .div_(temperature)
                .sigmoid_()
            )

    network = Network(private_copy(Relaxed()).eval(), torch.ones(2, 3))
    with plain_torch():
        held = EvalMode(Probe(network), [], ["*"])(network.example)["output"]
    np.testing.assert_allclose(held, mean_drop(rate_logit, temperature), rtol=1e-4)


@pytest.mark.parametrize(
    "middle",
    [
        lambda self, h: h * torch.rand_like(h).softmax(-1),
        lambda self, h: h / (torch.rand_like(h).exp() + 1),
        lambda self, h: h * (torch.rand_like(h) < h.sigmoid()),
        lambda self, h: h * (torch.rand_like(h).log() - torch.rand_like(h).log()).sigmoid(),
    ],
)
def test_a_mask_whose_mean_we_cannot_find_is_refused(middle, tmp_path):
    with pytest.raises(StochasticModelError, match="nor can --always-on"):
        exported(Net(middle), X, tmp_path, always_on=["*"])


@pytest.mark.parametrize(
    ("middle", "deliberate"),
    [
        (lambda self, h: self.drop(h), True),
        (lambda self, h: F.dropout(h, 0.5, training=True), True),
        (lambda self, h: F.dropout(h, 0.5, self.mc), True),
        (concrete, True),
        (lambda self, h: F.dropout(h, 0.5), False),
        (lambda self, h: h * (torch.rand(len(h), 1) > 0.2), False),
    ],
)
def test_the_refusal_leads_with_the_likely_fix(middle, deliberate, tmp_path):
    model = Net(middle, drop=Subclass(), mc=True, logit=torch.tensor(0.0))
    with pytest.raises(StochasticModelError) as refusal:
        exported(model, X, tmp_path)
    first, second, last = str(refusal.value).splitlines()[-3:]
    assert "--always-on" in (first if deliberate else second)
    assert last.startswith("--strip")
    assert "shrink the spread" in last


def mixed():
    parts = {"first": Subclass(0.2), "second": Subclass(0.3), "usual": nn.Dropout(0.4)}
    return Net(lambda self, h: self.usual(self.second(self.first(h))), **parts)


def test_the_narrower_pattern_wins_and_the_report_names_every_site(tmp_path):
    report = export_model(mixed(), X, tmp_path / "b", always_on=["*"], strip=["first"])
    assert [site.name for site in report.sites] == ["second", "usual"]
    for part in ("Stripped: first\nThe spread", "predictions: second.", "draws them: usual."):
        assert part in str(report)


def test_a_site_that_no_pattern_or_both_name_is_refused(tmp_path):
    with pytest.raises(StochasticModelError, match="--always-on second:"):
        exported(mixed(), X, tmp_path, always_on=["first"])
    with pytest.raises(ExportError, match=r"Both --strip \* and --always-on \*"):
        exported(mixed(), X, tmp_path, always_on=["*"], strip=["*"])
    with pytest.raises(ExportError, match="--always-on third names no site"):
        exported(mixed(), X, tmp_path, always_on=["*", "third"])


def skipped_with_its_dropout(self, h):
    for block in self.blocks:
        if self.training and random.random() < 0.5:
            continue
        h = h + block(h)
    return h


class AlwaysOn(nn.Dropout):
    def forward(self, x):
        return F.dropout(x, self.p, True)


def test_a_skip_around_such_a_site_is_sampled_whatever_it_first_draws(tmp_path):
    blocks = nn.ModuleList(nn.Sequential(nn.Linear(16, 16), AlwaysOn(0.1)) for _ in range(3))
    model, x = Net(skipped_with_its_dropout, blocks=blocks), rows(2, 8)
    random.seed(1)  # Its first draw skips.
    bundle = exported(model, x, tmp_path, always_on=["*"])
    assert [site.kind for site in bundle.manifest.sampler.sites].count("gate") == 3
    assert_same_moments(bundle.uncertainty(x, 2048)["output"], training_draws(model, x))


def test_a_site_that_training_mode_loses_is_never_left_out(tmp_path):
    class Switched(Net):
        def train(self, mode=True):
            self.sampling = not mode
            return super().train(mode)

    model = Switched(lambda self, h: F.dropout(self.drop(h), 0.5, self.sampling), drop=nn.Dropout())
    bundle = exported(model, X, tmp_path, always_on=["*"])
    with pytest.raises(UncertaintyUnavailableError, match="always on, but training mode"):
        bundle.uncertainty(X)


@pytest.mark.filterwarnings("ignore:`structlog.threadlocal`")
def test_a_transformer_that_baal_patched(tmp_path):
    from baal.bayesian.dropout import patch_module

    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.2)
    plain = nn.Sequential(nn.Unflatten(1, (3, 8)), Swapped(layer), nn.Flatten(), nn.Linear(24, 2))
    model, x = patch_module(plain, inplace=False), rows(2, 24)
    bundle = exported(model, x, tmp_path, always_on=["*"], strip=["*self_attn"])
    assert_matches_torch(bundle, plain, x)
    assert_samples_like(bundle, own_draws(model, x), x)


class Swapped(nn.Module):
    """Puts the tokens first, which keeps torch's fused path from skipping baal's layers."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x.transpose(0, 1)).transpose(0, 1)


def small_cnn():
    torch.manual_seed(0)
    features = nn.Conv2d(1, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.Dropout2d(0.3), nn.Flatten()
    return nn.Sequential(*features, nn.Dropout(0.4), nn.Linear(24, 3))


IMAGES = rows(2, 1, 4, 4)


def test_baals_module(tmp_path):
    from baal.bayesian.dropout import MCDropoutModule

    model = MCDropoutModule(small_cnn())
    bundle = exported(model, IMAGES, tmp_path, always_on=["*"])
    assert_matches_torch(bundle, small_cnn(), IMAGES)
    assert_samples_like(bundle, own_draws(model, IMAGES), IMAGES)


@pytest.mark.parametrize("options", [{}, {"last_layer": True, "on_batch": False}], ids=str)
def test_torch_uncertaintys_wrapper_answers_each_row_once(options, tmp_path):
    from torch_uncertainty.models import mc_dropout

    model = mc_dropout(small_cnn(), num_estimators=50, **options)
    with pytest.raises(StochasticModelError, match=r"\nIf the noise is meant.*\nIf it is not"):
        export_model(model, IMAGES, tmp_path / "b")
    report = export_model(model, IMAGES, tmp_path / "b", always_on=["*"])
    assert "num_estimators" in str(report)
    assert model.num_estimators == 50
    bundle = dropserve.load(tmp_path / "b", device="cpu")
    assert_matches_torch(bundle, small_cnn(), IMAGES)
    assert_samples_like(bundle, own_draws(model, IMAGES, 30).reshape(-1, 2, 3), IMAGES)
