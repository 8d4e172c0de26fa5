"""Heads that predict a distribution, and their way back to the targets' units."""

import numpy as np
import pytest
import torch
from nets import Net, exported, rows
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from torch import distributions as laws
from torch import nn
from torch.nn import functional as F

from dropserve import ExportError
from dropserve.export import export_model
from dropserve.export.interface.scalers import read_scaler
from dropserve.export.interface.variances import read_variances

X = rows(5, 8)
TARGETS = rows(50, 3).numpy() * [0.1, 100, 1e4] + [0, 5e3, 1e6]


class Head(nn.Module):
    """`finish` makes the answer from three free values and three positive ones."""

    def __init__(self, finish):
        super().__init__()
        self.body = Net(lambda self, h: F.dropout(h.relu(), 0.3, self.training))
        self.finish = finish

    def forward(self, x):
        values = self.body(x)
        return self.finish(values, F.softplus(values.flip(1)) + 0.1)


def many(free, positive):
    normal = laws.Normal(free, positive, validate_args=True)
    return {
        "independent": laws.Independent(normal, 1),
        "laplace": laws.Laplace(free, positive),
        "student": laws.StudentT(2 + positive, free, positive),
        "gamma": laws.Gamma(positive, 2.0),
        "counts": laws.NegativeBinomial(positive, logits=free),
        "joint": laws.MultivariateNormal(free, scale_tril=torch.diag_embed(positive)),
        "mixture": laws.MixtureSameFamily(laws.Categorical(logits=free), normal),
        "kind": laws.Categorical(logits=free),
        "loc": normal.loc,
        "scale": normal.scale,
    }


def test_a_head_exports_whether_it_returns_a_distribution_or_its_parameters(tmp_path, monkeypatch):
    # torch.compile, in another test, turns the checks off for the whole process.
    monkeypatch.setattr(laws.Distribution, "_validate_args", True)
    model = Head(many)
    options = {"task": {"kind": "classification"}, "variance": "loc=scale:std"}
    bundle = exported(model, X[:2], tmp_path, **options)
    answer, estimates = bundle.predict(X), bundle.uncertainty(X, return_samples=True)
    with torch.no_grad():
        expected = model.eval()(X)
    np.testing.assert_allclose(answer["kind"], expected.pop("kind").logits, 1e-4, 1e-5)
    noise = estimates["independent"].noise_variance
    np.testing.assert_allclose(estimates["loc"].noise_variance, noise, rtol=1e-4)
    for name in expected.keys() - {"loc", "scale"}:
        np.testing.assert_allclose(answer[name], expected[name].mean, 1e-4, 1e-5)
        np.testing.assert_allclose(answer[f"{name}_variance"], expected[name].variance, 1e-3)
        each = estimates[f"{name}_variance"].samples
        np.testing.assert_allclose(estimates[name].noise_variance, each.mean(0), rtol=1e-4)
    with pytest.raises(ValueError, match="scale"):
        laws.Normal(0.0, -1.0)


def test_a_distribution_without_a_mean_is_refused(tmp_path):
    model = Head(lambda free, positive: laws.RelaxedBernoulli(torch.tensor(1.0), logits=free))
    with pytest.raises(ExportError, match="RelaxedBernoulli, for which torch knows no mean"):
        export_model(model, X, tmp_path / "bundle")


@pytest.mark.parametrize(
    ("finish", "variance"),
    [
        (laws.Normal, None),
        (lambda mean, std: torch.cat([mean, 2 * std.log()], 1), "second_half:log_variance"),
    ],
    ids=["a distribution", "second half"],
)
def test_a_bundle_answers_in_the_targets_units(finish, variance, tmp_path):
    scaler = StandardScaler().fit(TARGETS)
    bundle = exported(Head(finish), X, tmp_path, variance=variance, target_scaler=scaler)
    found = bundle.uncertainty(X)["output"]
    means = bundle.predict(X)["output"][:, :3]
    with torch.no_grad():
        law = Head(laws.Normal).eval()(X)
    np.testing.assert_allclose(means, scaler.inverse_transform(law.mean), rtol=1e-4)
    # The second half of each sample's values is a function of its first.
    samples = bundle.uncertainty(X, return_samples=True)["output"].samples
    stds = F.softplus(torch.tensor((samples - scaler.mean_) / scaler.scale_).flip(2)) + 0.1
    np.testing.assert_allclose(
        found.noise_variance, (stds.numpy() ** 2).mean(0) * scaler.var_, rtol=1e-3
    )


@pytest.mark.parametrize("columns", [1, 3])
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(
    ("form", "of_std"),
    {
        "std": np.abs,
        "variance": np.square,
        "log_std": np.log,
        "log_variance": lambda std: 2 * np.log(std),
    }.items(),
)
def test_a_scaler_carries_each_form(form, of_std, shared, columns):
    scaler = MinMaxScaler().fit(TARGETS[:, :columns])
    std = rows(5, 1 if shared else 3).exp().numpy()
    outputs = {"spread": torch.tensor(of_std(std)), "mean": rows(5, 3)}
    choices = read_variances(f"spread:{form}", None)
    found = read_scaler(scaler, "target_scaler").unscale(outputs, choices)
    assert list(found) == list(outputs)
    np.testing.assert_allclose(found["spread"], of_std(std / scaler.scale_), 1e-5, 1e-5)
    np.testing.assert_allclose(
        found["mean"], (rows(5, 3).numpy() - scaler.min_) / scaler.scale_, 1e-5
    )


@pytest.mark.parametrize(
    ("shapes", "columns", "offer"),
    [([1, 1], 1, "output_1"), ([2], 1, "second_half"), ([6], 3, "second_half")],
)
def test_a_doubtful_scaler_is_refused_with_an_offer(shapes, columns, offer):
    scaling = read_scaler(StandardScaler().fit(TARGETS[:, :columns]), "target_scaler")
    with pytest.raises(ExportError, match=f'variance="{offer}:log_variance"'):
        scaling.unscale({f"output_{k}": rows(5, size) for k, size in enumerate(shapes)})
