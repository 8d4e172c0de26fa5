"""`dropserve calibrate`, and what the bundle that it writes then answers."""

import math
from functools import cache

import httpx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import entr, expit, softmax
from scoring import TASKS, classifier, features, heads, labelled, model, pictures, run, variant
from torch import nn

from dropserve import InputError, UncertaintyUnavailableError
from dropserve.cli.local_server import local_server
from dropserve.export import export_model
from dropserve.models import StochasticDepth
from dropserve.offline.calibrate import calibrate
from dropserve.offline.evaluate import evaluate
from dropserve.offline.metrics.fitting import conformal_thresholds

SAMPLES, SEED = 24, 5
ROWS = 20_000
X = features(ROWS, seed=2)
unseen = cache(lambda: labelled(ROWS, seed=2))


@pytest.fixture(scope="module")
def calibrated(tmp_path_factory):
    """Every head in turn, each on the bundle of the last."""
    folder, bundle = tmp_path_factory.mktemp("calibrated"), heads()
    np.savez(folder / "held.npz", **labelled(6000, seed=1))
    for head in TASKS:
        options = "--head", head, "--label", head, "--samples", SAMPLES, "--seed", SEED
        assert run("calibrate", bundle, folder / "held.npz", "-o", folder / head, *options) == 0
        bundle = folder / head
    return bundle


def covered(estimate, truth, head):
    if head == "size":
        return (estimate.lower <= truth) & (truth <= estimate.upper)
    if head == "tags":
        return (estimate.prediction_set | ~truth).all(axis=1)
    return estimate.prediction_set[np.arange(len(truth)), truth]


@pytest.mark.parametrize("coverage", [0.8, 0.9, 0.95])
def test_sets_and_intervals_cover_unseen_rows_at_the_rate_asked(calibrated, coverage):
    # Three standard deviations, of the 4,000 rows that set a threshold and of those that test it.
    slack = 3 * math.sqrt(coverage * (1 - coverage) * (1 / 4000 + 1 / len(X)))
    for head, estimate in model(calibrated).uncertainty(X, coverage=coverage).items():
        assert abs(covered(estimate, unseen()[head], head).mean() - coverage) < slack, head


def test_the_fit_recovers_the_temperature_and_noise_that_made_the_labels(calibrated):
    fits = model(calibrated).manifest.calibration.outputs
    for head in ("kind", "chances", "yes", "chance", "tags"):
        assert fits[head].temperature == pytest.approx(3, rel=0.2), head
    estimate = model(calibrated).uncertainty(X)["size"]
    np.testing.assert_allclose(estimate.predictive_variance.mean(axis=0), [0.25, 4], rtol=0.1)
    noise = np.broadcast_to(fits["size"].noise_variance, (len(X), 2))
    np.testing.assert_allclose(estimate.predictive_variance - estimate.variance, noise, rtol=1e-4)


def test_the_temperature_divides_each_samples_logits_and_leaves_predict_alone(calibrated):
    def bare(manifest):
        outputs = (output.model_copy(update={"activation": None}) for output in manifest.outputs)
        return {"outputs": tuple(outputs)}

    raw = model(variant(heads(), "bare", bare)).uncertainty(X[:9], SAMPLES, SEED, None, True)
    kind, yes = raw["kind"].samples, raw["yes"].samples
    expected = {
        "kind": lambda t: softmax(kind / t, axis=2),
        "chances": lambda t: softmax(kind / t, axis=2),
        "yes": lambda t: expit(yes / t),
        "chance": lambda t: expit(yes / t)[..., None],
    }
    found = model(calibrated).uncertainty(X[:9])
    for head, tempered in expected.items():
        samples = tempered(model(calibrated).manifest.calibration.outputs[head].temperature)
        np.testing.assert_allclose(found[head].mean, samples.mean(axis=0), atol=1e-3)
        np.testing.assert_allclose(found[head].variance, samples.var(axis=0), atol=1e-3)
    for head, plain in model(heads()).predict(X[:9]).items():
        np.testing.assert_array_equal(model(calibrated).predict(X[:9])[head], plain)


class Fragile(nn.Module):
    """The fifth of its samples that drop answer the other way round."""

    def __init__(self):
        super().__init__()
        self.gate = StochasticDepth(nn.Identity(), 0.8, convention="inverted")

    def forward(self, x):
        logits = 4 * self.gate(2 * x[:, :3], skip=-x[:, :3])
        return {"kind": logits, "yes": logits[:, 0]}


@pytest.mark.parametrize("head", ["kind", "yes"])
def test_a_mean_that_a_few_samples_hold_back_is_sharpened(tmp_path, head):
    bundle, new, x = tmp_path / "fragile", tmp_path / "new", X[:6000]
    export_model(Fragile(), x[:4], bundle, task="classification")
    before = model(bundle).uncertainty(x)[head]
    classes = before.mean if head == "kind" else np.stack([1 - before.mean, before.mean], axis=1)
    # Drawn from the mean at a temperature of 0.4, which no temperature of the samples can give.
    noise = np.random.default_rng(0).gumbel(size=classes.shape)
    labels = (np.log(classes) / 0.4 + noise).argmax(axis=1)
    for name, rows in ("held", slice(3000)), ("test", slice(3000, None)):
        np.savez(tmp_path / f"{name}.npz", x=x[rows], label=labels[rows])

    fit = calibrate(bundle, tmp_path / "held.npz", new, head=head, threads=1).fit
    assert (fit.temperature, fit.mean_temperature) == (1, pytest.approx(0.4, rel=0.15))
    old, mended = (
        evaluate(one, tmp_path / "test.npz", tmp_path, head=head, threads=1)["sampled"]
        for one in (bundle, new)
    )
    assert old["ece"] > 0.1 > 0.03 > mended["ece"]
    assert mended["conformal_coverage"]["0.9"] == pytest.approx(0.9, abs=0.026)

    after = model(new).uncertainty(x)[head]
    expected = softmax(np.log(classes) / fit.mean_temperature, axis=1)
    np.testing.assert_allclose(after.mean, expected if head == "kind" else expected[:, 1], 1e-4)
    np.testing.assert_allclose(after.entropy, entr(expected).sum(axis=1), 1e-4)
    for field in ("variance", "mutual_information"):
        np.testing.assert_array_equal(getattr(after, field), getattr(before, field))


@pytest.mark.parametrize("other", [{"samples": 32}, {"seed": 0}, {"tolerance": 0.1}])
def test_a_calibration_answers_for_its_own_ensemble_alone(calibrated, other):
    with pytest.raises(InputError, match=f"samples={SAMPLES} and seed={SEED}"):
        model(calibrated).uncertainty(X[:1], coverage=0.9, **other)


def test_coverage_is_refused_where_it_cannot_be_promised(calibrated, tmp_path):
    with pytest.raises(InputError, match="dropserve calibrate"):
        model(heads()).uncertainty(X[:1], coverage=0.9)
    with pytest.raises(InputError, match="between 0 and 1"):
        model(calibrated).uncertainty(X[:1], coverage=90)
    np.savez(tmp_path / "few.npz", input=X[:30], label=unseen()["kind"][:30])
    calibrate(classifier(), tmp_path / "few.npz", tmp_path / "few")
    with pytest.raises(InputError, match=r"up to 0\.952\. Calibrate on more rows"):
        model(tmp_path / "few").uncertainty(X[:1], coverage=0.96)


def test_fields_and_top_keep_the_sets_with_their_classes(calibrated):
    whole = model(calibrated).uncertainty(X[:50], coverage=0.9)
    some = model(calibrated).uncertainty(X[:50], coverage=0.9, fields=["predictive_variance"])
    assert set(some["size"].arrays()) == {"samples_used", "predictive_variance", "lower", "upper"}
    np.testing.assert_array_equal(some["size"].upper, whole["size"].upper)
    for head, top in model(calibrated).top(X[:50], 2, coverage=0.9).items():
        in_order = np.take_along_axis(whole[head].prediction_set, top["index"], 1)
        np.testing.assert_array_equal(top["prediction_set"], in_order)
        np.testing.assert_array_equal(top["prediction_set_size"], whole[head].prediction_set.sum(1))


def test_http_and_score_give_the_same_sets_and_intervals(calibrated, tmp_path):
    np.save(tmp_path / "in.npy", X[:5])
    out = tmp_path / "out.npz"
    assert run("score", calibrated, tmp_path / "in.npy", "-o", out, "--coverage", 0.9) == 0
    with local_server(f"m={calibrated}", "--threads", "1") as server:
        body = {"inputs": X[:5].tolist(), "coverage": 0.9}
        native = httpx.post(f"{server.url}/uncertainty", json=body).json()
        assert httpx.post(f"{server.url}/uncertainty", json=body | {"seed": 1}).status_code == 400
        tensor = {"name": "x", "shape": [5, 4], "datatype": "FP32", "data": X[:5].ravel().tolist()}
        body = {"inputs": [tensor], "parameters": {"samples": SAMPLES, "coverage": 0.9}}
        v2 = httpx.post(f"{server.url}/v2/models/m/infer", json=body).json()
    assert (native["samples"], native["seed"]) == (SAMPLES, SEED)
    tensors = {one["name"]: np.reshape(one["data"], one["shape"]) for one in v2["outputs"]}
    expected = model(calibrated).uncertainty(X[:5], coverage=0.9)
    fields = [(head, "prediction_set") for head in TASKS if head != "size"]
    for head, field in fields + [("size", f) for f in ("lower", "upper", "predictive_variance")]:
        name = f"{head}.{field}"
        for found in (native["outputs"][head][field], tensors[name], np.load(out)[name]):
            np.testing.assert_allclose(found, getattr(expected[head], field), rtol=1e-5)


@pytest.mark.parametrize("head", ["yes", "tags", "size"])
def test_evaluate_reports_the_coverage_that_callers_get(calibrated, tmp_path, head):
    np.savez(tmp_path / "test.npz", x=X[:900], label=unseen()[head][:900])
    report = evaluate(calibrated, tmp_path / "test.npz", tmp_path, head=head, threads=1)
    estimate = model(calibrated).uncertainty(X[:900], coverage=0.9)[head]
    found = covered(estimate, unseen()[head][:900], head).mean()
    size = estimate.upper - estimate.lower if head == "size" else estimate.prediction_set.sum(1)
    assert len(report["sampled"]["targets" if head == "size" else "classes"]) == 2
    assert report["sampled"]["conformal_coverage"]["0.9"] == pytest.approx(found, abs=1e-3)
    assert report["sampled"]["conformal_size"]["0.9"] == pytest.approx(size.mean(), rel=1e-3)
    truth = unseen()[head][:900]
    for k, counts in report["sampled"].get("classes", {}).items():
        on = truth[:, int(k)] if head == "tags" else truth == int(k)
        assert counts["labelled"] == on.sum()
        assert counts["covered"] == estimate.prediction_set[on, int(k)].sum()
        if head == "tags":
            assert counts["right"] == (estimate.mean[on, int(k)] > 0.5).sum()
    for k, target in enumerate(report["sampled"]["targets"].values() if head == "size" else ()):
        inside = covered(estimate, unseen()[head][:900], head)[:, k].mean()
        assert target["conformal_coverage"]["0.9"] == pytest.approx(inside, abs=2e-3)
        assert target["conformal_size"]["0.9"] == pytest.approx(size[:, k].mean(), rel=1e-3)


def test_a_segmentations_sets_cover_pixels_at_the_rate_asked(tmp_path):
    random = np.random.default_rng(0)
    x = random.normal(size=(900, 3, 8, 8)).astype(np.float32)
    logits = model(pictures()).predict(x)["pixels"]
    masks = (logits / 3 + random.gumbel(size=logits.shape)).argmax(axis=1)
    np.savez(tmp_path / "held.npz", x=x[:600], label=masks[:600])
    calibrate(pictures(), tmp_path / "held.npz", tmp_path / "new", head="pixels", samples=8)
    sets = model(tmp_path / "new").uncertainty(x[600:], coverage=0.9)["pixels"].prediction_set
    assert np.take_along_axis(sets, masks[600:, None], 1).mean() == pytest.approx(0.9, abs=0.01)


def test_rows_that_are_all_right_do_not_make_the_model_certain(tmp_path):
    logits = model(classifier()).predict(X)["output"]
    clear = np.argsort(np.diff(np.sort(logits)[:, -2:])[:, 0])[-90:]
    np.savez(tmp_path / "easy.npz", input=X[clear], label=logits[clear].argmax(axis=1))
    calibrate(classifier(), tmp_path / "easy.npz", tmp_path / "new")
    assert model(tmp_path / "new").uncertainty(X[clear])["output"].mean.max(axis=1).mean() < 0.999


def test_a_refusal_writes_nothing(tmp_path):
    held, new = tmp_path / "held.npz", tmp_path / "new"
    np.savez(held, input=features(60), label=np.arange(60) % 4)
    with pytest.raises(InputError, match="The label '3' is not one of the classes"):
        calibrate(classifier(), held, new)
    with pytest.raises(InputError, match="another folder"):
        calibrate(classifier(), held, classifier())
    plain = variant(classifier(), "plain", lambda _: {"sampler": None, "no_sampler_reason": "Why."})
    with pytest.raises(UncertaintyUnavailableError, match="Why"):
        calibrate(plain, held, new)
    assert list(tmp_path.iterdir()) == [held]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(5, 3000), st.integers(1, 999))
def test_a_threshold_is_the_split_conformal_order_statistic(rows, level):
    scores = np.random.default_rng(rows).permutation(rows) + 1.0
    rank = -(-level * (rows + 1) // 1000)
    thresholds = conformal_thresholds(scores, np.ones(rows))
    assert thresholds[level - 1 : level] == ((rank,) if rank <= rows else ())
