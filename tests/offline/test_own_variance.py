"""A network trained after Kendall and Gal, from its export to intervals that hold evenly."""

import httpx
import numpy as np
import pyarrow.csv
import pytest
import torch
from scipy.stats import norm
from scoring import model, run
from torch import nn
from torch.nn import functional as F

from dropserve.cli.local_server import local_server
from dropserve.export import export_model
from dropserve.offline.evaluate import evaluate

FIELDS = ("mean", "noise_variance", "predictive_variance", "lower", "upper")


def table(count, seed):
    """Rows, their targets, and the noise's standard deviation, which varies tenfold."""
    random = np.random.default_rng(seed)
    x = random.uniform(-1, 1, (count, 4)).astype(np.float32)
    noise = 0.1 * 10 ** ((x[:, 1] + 1) / 2)
    return x, np.sin(2 * x[:, 0]) + x[:, 2] + noise * random.standard_normal(count), noise


X, Y, NOISE = table(8000, seed=2)


class KendallGal(nn.Module):
    def __init__(self):
        super().__init__()
        hidden = [nn.Linear(4, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 64), nn.ReLU()]
        self.body = nn.Sequential(*hidden, nn.Dropout(0.1))
        self.mean, self.log_variance = nn.Linear(64, 1), nn.Linear(64, 1)

    def forward(self, x):
        h = self.body(x)
        return self.mean(h), self.log_variance(h)


def trained():
    torch.manual_seed(0)
    network, (x, y, _) = KendallGal(), map(torch.tensor, table(4000, seed=0))
    optimiser = torch.optim.Adam(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.02, total_steps=1500)
    for batch in torch.randint(len(x), (1500, 128)):
        mean, log_variance = network(x[batch])
        optimiser.zero_grad()
        F.gaussian_nll_loss(mean, y[batch, None].float(), log_variance.exp()).backward()
        optimiser.step()
        schedule.step()
    return network


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """`own` knows of the variance and `blind` does not. Each has a calibrated twin."""
    folder, network = tmp_path_factory.mktemp("own_variance"), trained()
    export_model(network, X[:4], folder / "own", variance="output_1:log_variance")
    export_model(network, X[:4], folder / "blind", task={"output_0": "regression"})
    for name, (x, y, _) in {"held": table(4000, seed=1), "test": (X, Y, NOISE)}.items():
        np.savez(folder / f"{name}.npz", x=x, label=y)
    for name in ("own", "blind"):
        assert run("calibrate", folder / name, folder / "held.npz", "-o", folder / f"{name}90") == 0
    return folder


def by_quartile(estimate, key):
    inside = (estimate.lower[:, 0] <= Y) & (estimate.upper[:, 0] >= Y)
    return np.array([part.mean() for part in np.split(inside[np.argsort(key)], 4)])


def test_coverage_is_even_across_the_quartiles_of_the_noise(folder):
    own, blind = (
        model(folder / name).uncertainty(X, coverage=0.9)["output_0"]
        for name in ("own90", "blind90")
    )
    assert np.ptp(by_quartile(blind, NOISE)) > 0.2
    np.testing.assert_allclose(by_quartile(own, NOISE), 0.9, atol=0.04)
    assert (own.upper - own.lower).mean() < 0.9 * (blind.upper - blind.lower).mean()
    np.testing.assert_allclose(own.predictive_variance, own.variance + own.noise_variance, 1e-5)
    assert np.ptp((own.upper - own.mean) / own.predictive_variance**0.5) < 1e-3


def test_the_likelihood_is_that_of_the_networks_own_variance(folder):
    report = evaluate(folder / "own", folder / "test.npz", folder / "report")
    plain, estimate = model(folder / "own").predict(X), model(folder / "own").uncertainty(X)
    laws = {
        "plain": (plain["output_0"], np.exp(plain["output_1"] / 2)),
        "sampled": (estimate["output_0"].mean, estimate["output_0"].predictive_variance ** 0.5),
    }
    for side, law in laws.items():
        assert report[side]["nll"] == pytest.approx(-norm.logpdf(Y[:, None], *law).mean(), 1e-4)
    assert report["sampled"]["error_correlation"]["predictive_variance"] > 0.4
    assert "leaves out the noise" not in (folder / "report/report.html").read_text()


def test_the_report_of_any_regression_shows_coverage_by_width(folder):
    bundle = folder / "blind90"
    found = evaluate(bundle, folder / "test.npz", folder / "report")["sampled"]
    estimate = model(bundle).uncertainty(X, coverage=0.9)["output_0"]
    widths, parts = (estimate.upper - estimate.lower)[:, 0], found["coverage_by_width"]
    np.testing.assert_allclose(parts["coverage"], by_quartile(estimate, widths), atol=2e-3)
    np.testing.assert_allclose(parts["width"], np.sort(widths).reshape(4, -1).mean(1), rtol=1e-3)
    assert f"{parts['coverage'][0]:.1%}<br>" in (folder / "report/report.html").read_text()


def test_files_and_both_protocols_give_pythons_answer(folder):
    bundle, x = folder / "own90", X[:3]
    expected = model(bundle).uncertainty(x, coverage=0.9)["output_0"].arrays()
    np.savez(folder / "few.npz", x=x)
    assert (
        run("score", bundle, folder / "few.npz", "-o", folder / "out.csv", "--coverage", 0.9) == 0
    )
    columns = pyarrow.csv.read_csv(folder / "out.csv").to_pydict()
    tensor = {"name": "x", "shape": x.shape, "datatype": "FP32", "data": x.tolist()}
    with local_server(bundle) as local, httpx.Client(base_url=local.url, trust_env=False) as http:
        native = http.post("/uncertainty", json={"inputs": x.tolist(), "coverage": 0.9}).json()
        request = {"inputs": [tensor], "parameters": {"samples": 32, "coverage": 0.9}}
        v2 = http.post("/v2/models/own90/infer", json=request).json()
    tensors = {one["name"]: one["data"] for one in v2["outputs"]}
    for field in FIELDS:
        name = f"output_0.{field}"
        for found in columns[name], tensors[name], native["outputs"]["output_0"][field]:
            np.testing.assert_allclose(np.ravel(found), expected[field].ravel(), rtol=1e-4)
