"""Estimates against exact enumeration, and the promises about rows, seeds and chunks."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from nets import Net, exported, rows
from scipy.special import entr, expit, softmax
from torch import nn
from torch.nn import functional as F

import dropserve
from dropserve import ExportError, InputError
from dropserve.runtime.bundle.folder import read_bundle
from dropserve.runtime.engine.device import Device

X = rows(4, 8)
KEEP = (0.9, 0.7, 0.5)


def gated(self, h, noise=None):
    """Three gates, then dropout on four units: 128 sub-networks."""
    for index, keep in enumerate(KEEP):
        gate = 1 if not self.training else h.new_empty(h.shape[0], 1).bernoulli_(keep) / keep
        h = h + self.block(h).tanh() * (gate if noise is None else noise[index] / keep)
    few = F.dropout(h[:, :4], 0.25, self.training) if noise is None else h[:, :4] * noise[3:] / 0.75
    return torch.cat([few, h[:, 4:]], 1) / 4


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gated")
    exported(Net(gated), X, folder, task="classification")
    return folder / "bundle"


@pytest.fixture(scope="module")
def model(folder):
    return dropserve.load(folder, "cpu", threads=1)


@pytest.fixture(scope="module")
def exact():
    net, keep = Net(gated).eval(), np.array([*KEEP, *[0.75] * 4])
    patterns = np.array(list(itertools.product([0, 1], repeat=7)), np.float32)
    weights = np.where(patterns, keep, 1 - keep).prod(axis=1)
    with torch.no_grad():
        logits = [net.head(gated(net, net.stem(X), torch.tensor(one))) for one in patterns]
    p = softmax(np.array(logits, np.float64), axis=-1)
    mean = np.tensordot(weights, p, 1)
    return {
        "mean": mean,
        "variance": np.tensordot(weights, (p - mean) ** 2, 1),
        "entropy": entr(mean).sum(-1),
        "mutual_information": entr(mean).sum(-1) - weights @ entr(p).sum(-1),
    }


def assert_same(actual, expected, rows=slice(None)):
    for name in ("mean", "variance", "mc_error", "entropy", "mutual_information"):
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name)[rows], atol=2e-6)


def test_every_statistic_tends_to_its_exact_value(model, exact):
    estimate = model.uncertainty(X, samples=16384)["output"]
    for name, value in exact.items():
        np.testing.assert_allclose(getattr(estimate, name), value, atol=0.004)


def test_over_seeds_the_mean_is_unbiased_beats_independent_draws_and_is_covered(model, exact):
    estimates = [model.uncertainty(X, seed=seed)["output"] for seed in range(600)]
    errors = np.array([estimate.mean for estimate in estimates]) - exact["mean"]
    assert np.all(np.abs(errors.mean(axis=0)) < 4 * errors.std(axis=0) / np.sqrt(600))
    assert np.mean(errors**2) < exact["variance"].mean() / 32 / 2
    covered = np.abs(errors) <= 2 * np.array([estimate.mc_error for estimate in estimates])
    assert covered.mean(axis=0).min() >= 0.95
    variance = np.mean([estimate.variance for estimate in estimates], axis=0)
    np.testing.assert_allclose(variance, exact["variance"], rtol=0.06)


def test_the_estimators_are_those_of_the_returned_samples(model):
    estimate = model.uncertainty(X, samples=45, return_samples=True)["output"]
    p = estimate.samples.astype(np.float64)
    assert p.shape == (45, 4, 3)
    np.testing.assert_allclose(estimate.mean, p.mean(0), atol=1e-6)
    np.testing.assert_allclose(estimate.variance, p.var(0), atol=1e-6)
    np.testing.assert_allclose(estimate.mc_error, p.std(0, ddof=1) / np.sqrt(45), atol=1e-6)
    np.testing.assert_allclose(estimate.entropy, entr(p.mean(0)).sum(-1), atol=1e-6)
    information = entr(p.mean(0)).sum(-1) - entr(p).sum(-1).mean(0)
    np.testing.assert_allclose(estimate.mutual_information, information, atol=1e-6)


def test_a_seed_names_an_ensemble_for_every_row_and_thread(model):
    whole = model.uncertainty(X, seed=7)["output"]
    with ThreadPoolExecutor(4) as pool:
        alone = list(pool.map(lambda i: model.uncertainty(X[i : i + 1], seed=7), range(4)))
    for row, estimates in enumerate(alone):
        assert_same(estimates["output"], whole, slice(row, row + 1))
    np.testing.assert_array_equal(model.uncertainty(X, seed=7)["output"].mean, whole.mean)
    assert np.abs(model.uncertainty(X, seed=8)["output"].mean - whole.mean).max() > 1e-4


@pytest.mark.parametrize("rounds", [False, True])
@pytest.mark.parametrize("memory", [1, 60_000, 10**9])
def test_chunking_and_rounding_change_no_answer(folder, model, memory, rounds):
    other = dropserve.Model(read_bundle(folder), Device(rounds=rounds, memory=memory), 1)
    np.testing.assert_allclose(
        other.predict(X[:3])["output"], model.predict(X[:3])["output"], atol=1e-6
    )
    actual, expected = (m.uncertainty(X[:3], 70, 1, None, True)["output"] for m in (other, model))
    assert_same(actual, expected)
    np.testing.assert_allclose(actual.samples, expected.samples, atol=1e-6)


def test_each_row_stops_at_the_tolerance_on_its_own(model, exact):
    options = {"samples": 4096, "tolerance": 0.01, "return_samples": True}
    estimate = model.uncertainty(X, **options)["output"]
    assert estimate.mc_error.max() < 0.01
    assert len(set(estimate.samples_used)) > 1
    np.testing.assert_allclose(estimate.mean, exact["mean"], atol=0.02)
    np.testing.assert_allclose(np.nanmean(estimate.samples, axis=0), estimate.mean, atol=1e-5)
    for row in range(4):
        alone = model.uncertainty(X[row : row + 1], **options)["output"]
        assert alone.samples_used == estimate.samples_used[row]
        assert_same(alone, estimate, slice(row, row + 1))
    assert list(model.uncertainty(X, 40, tolerance=1e-9)["output"].samples_used) == [40] * 4


def test_rare_drops_give_no_false_zero(tmp_path):
    def rare(self, h):
        return h * h.new_empty(h.shape[0], 1).bernoulli_(0.998) if self.training else h

    model = exported(Net(rare), X, tmp_path)
    refused = 0
    for seed in range(20):
        assert model.uncertainty(X, 8192, seed, tolerance=10)["output"].variance.min() > 0
        assert model.uncertainty(X, 500, seed)["output"].variance.min() > 0
        try:
            assert model.uncertainty(X, 32, seed)["output"].variance.min() > 0
        except InputError as error:
            refused += "at least 500 samples" in str(error)
    assert refused > 15


@pytest.mark.parametrize(
    "options",
    [
        *({"samples": count} for count in (1, 0, -3, 2.5, True, "8", 10**9)),
        *({"seed": seed} for seed in (-1, 0.5, 2**64)),
        *({"tolerance": value} for value in (0, -1, float("nan"), "small")),
        *({"fields": names} for names in ([], ["median"], 3)),
    ],
)
def test_a_bad_option_is_refused_by_name(model, options):
    with pytest.raises(InputError, match=next(iter(options))):
        model.uncertainty(X, **options)


def test_fields_picks_the_statistics(model):
    estimate = model.uncertainty(X, fields=["entropy"])["output"]
    assert list(estimate.arrays()) == ["samples_used", "entropy"]
    np.testing.assert_array_equal(estimate.entropy, model.uncertainty(X)["output"].entropy)


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = Net(lambda self, h: F.dropout(h, 0.3, self.training))

    def forward(self, x):
        y = self.net(x)
        return {
            **{"raw": y, "far": y + 1e4, "saturated": y * 1e6, "softmax": y.softmax(1)},
            **{"log": y.log_softmax(1), "single": y[:, :1], "flat": y[:, 0]},
            **{"labels": y * 100, "sigmoid": y.sigmoid()},
        }


def test_tasks_activations_and_extreme_outputs(tmp_path):
    tasks = dict.fromkeys(["saturated", "softmax", "log", "single", "flat"], "classification")
    tasks |= {"far": "regression", "labels": "multilabel", "sigmoid": "multilabel"}
    found = exported(Heads(), X, tmp_path, task=tasks).uncertainty(X, return_samples=True)
    raw = found["raw"].samples.astype(np.float64)
    expected = {
        **{"saturated": softmax(raw * 1e6, -1), "softmax": softmax(raw, -1)},
        **{"log": softmax(raw, -1), "single": expit(raw[..., :1]), "flat": expit(raw[..., 0])},
        **{"labels": expit(raw * 100), "sigmoid": expit(raw)},
    }
    for name, p in expected.items():
        np.testing.assert_allclose(found[name].mean, p.mean(0), atol=1e-5)
        assert all(np.isfinite(array).all() for array in found[name].arrays().values())
    p = expected["sigmoid"].mean(0)
    np.testing.assert_allclose(found["sigmoid"].entropy, entr(p) + entr(1 - p), atol=1e-5)
    assert found["single"].entropy.shape == found["flat"].entropy.shape == (4,)
    np.testing.assert_allclose(found["far"].variance, raw.var(0), rtol=1e-3)


def test_segmentation_gives_maps_at_any_size(tmp_path):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv3d(1, 4, 3, padding=1), nn.Dropout(0.3), nn.Conv3d(4, 3, 1))
    options = {"task": "classification", "inputs": ["input:float32[batch,1,depth,side,side]"]}
    with pytest.raises(ExportError, match="class_axis"):
        exported(net, rows(1, 1, 4, 6, 6), tmp_path, **options)
    model = exported(net, rows(1, 1, 4, 6, 6), tmp_path, class_axis=1, **options)
    estimate = model.uncertainty(rows(2, 1, 3, 9, 9))["output"]
    assert estimate.mutual_information.shape == (2, 3, 9, 9)
    np.testing.assert_allclose(estimate.mean.sum(axis=1), 1, atol=1e-5)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, 0.2, batch_first=True)

    def forward(self, x, padding):
        gate = x.new_empty(x.shape[0], 1, 1).bernoulli_(0.8) / 0.8 if self.training else 1
        return self.layer(x + gate * x.tanh(), src_key_padding_mask=padding)


def test_masked_padding_on_the_right_changes_no_token(tmp_path):
    specs = ["x:float32[batch,tokens,8]", "padding:bool[batch,tokens]"]
    example = rows(2, 5, 8), torch.zeros(2, 5, dtype=torch.bool)
    model = exported(
        Encoder(), example, tmp_path, inputs=specs, task="classification", class_axis=2
    )
    x, padding = rows(3, 40, 8), torch.arange(40).expand(3, -1) >= 7
    rounding = dropserve.Model(read_bundle(tmp_path / "bundle"), Device(rounds=True), 1)
    alone = model.uncertainty((x[1:2, :7], padding[1:2, :7]), samples=50)["output"]
    assert model.manifest.sampler.mode == "shared"
    for runner in (model, rounding):
        assert_same(alone, runner.uncertainty((x, padding), samples=50)["output"], np.s_[1:2, :7])
