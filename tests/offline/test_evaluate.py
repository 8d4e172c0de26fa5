"""`dropserve evaluate`: its numbers, against their definitions, and its page."""

import json
import re

import numpy as np
import pytest
from scipy.special import entr, expit, softmax
from scipy.stats import mannwhitneyu, norm, spearmanr
from scoring import (
    CLASSES,
    COLUMNS,
    classifier,
    features,
    heads,
    labelled,
    model,
    pictures,
    run,
    variant,
    words,
)
from sklearn.metrics import jaccard_score
from sourcing import picture

from dropserve import InputError
from dropserve.offline.evaluate import evaluate
from dropserve.offline.metrics import measures


def report_of(bundle, data, **options):
    return evaluate(bundle, data, data.parent / "report", threads=1, **options)


def saved(tmp_path, **arrays):
    np.savez(tmp_path / "data.npz", **arrays)
    return tmp_path / "data.npz"


def auroc(positive, negative):
    return mannwhitneyu(positive, negative).statistic / len(positive) / len(negative)


def assert_measured(found, p, truth):
    """`p` is [positions, classes]."""
    right, top = p.argmax(axis=1) == truth, p.max(axis=1)
    bins = np.ceil(top * 15)
    expected = {
        "accuracy": right.mean(),
        "nll": -np.log(p[np.arange(len(p)), truth]).mean(),
        "brier": ((p - np.eye(p.shape[1])[truth]) ** 2).sum(1).mean() / (1 + (p.shape[1] == 2)),
        "ece": sum(abs((right - top)[bins == b].sum()) for b in set(bins)) / len(p),
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-3)
    entropy = entr(p).sum(axis=1)
    expected_auroc = auroc(entropy[~right], entropy[right])
    assert found["error_auroc"]["entropy"] == pytest.approx(expected_auroc, abs=1e-3)
    curve = found["risk_coverage"]["entropy"]
    kept = entropy <= curve["threshold"][49] + 1e-6
    assert (curve["coverage"][49], curve["risk"][49]) == pytest.approx(
        (kept.mean(), 1 - right[kept].mean()), abs=5e-3
    )
    assert sum(found["reliability"]["count"]) == len(p)


@pytest.mark.parametrize("head", ["kind", "chances", "yes", "tags"])
def test_classification_measures_match_their_definitions(tmp_path, monkeypatch, head):
    monkeypatch.setattr(measures, "BUFFER_VALUES", 500)
    data = labelled(600, seed=3)
    report = report_of(heads(), saved(tmp_path, **data), head=head, label=head, batch_size=128)
    raw = model(heads()).predict(data["x"])["kind" if head == "chances" else head].astype(float)
    plain = softmax(raw, axis=1) if head in ("kind", "chances") else expit(raw)
    mean = model(heads()).uncertainty(data["x"])[head].mean.astype(float)
    for side, p in (("plain", plain), ("sampled", mean)):
        if head in ("yes", "tags"):
            p = np.stack([1 - p.ravel(), p.ravel()], axis=1)
        assert_measured(report[side], p, data[head].ravel().astype(int))


def test_regression_measures_match_their_definitions(tmp_path):
    data = labelled(500, seed=3)
    path = saved(tmp_path, x=data["x"], a=data["size"][:, 0], b=data["size"][:, 1])
    report = report_of(heads(), path, head="size", label=["a", "b"])
    estimate = model(heads()).uncertainty(data["x"])["size"]
    plain = data["size"] - model(heads()).predict(data["x"])["size"]
    for side, errors, variance in (
        ("plain", plain, np.mean(plain**2, axis=0)),
        ("sampled", data["size"] - estimate.mean, estimate.variance),
    ):
        nll = np.mean(np.log(2 * np.pi * variance) + errors**2 / variance) / 2
        inside = np.mean(abs(errors) <= norm.ppf(0.95) * np.sqrt(variance))
        found = report[side]["rmse"], report[side]["nll"], report[side]["coverage"]["0.9"]
        assert found == pytest.approx((np.sqrt(np.mean(errors**2)), nll, inside), rel=1e-3)
    ranks = [spearmanr(v, abs(e)).statistic for v, e in zip(variance.T, errors.T, strict=True)]
    correlation = report["sampled"]["error_correlation"]["variance"]
    assert correlation == pytest.approx(np.mean(ranks), abs=1e-3)


def test_a_segmentation_is_measured_by_pixel_and_shows_its_least_certain_images(tmp_path):
    random = np.random.default_rng(0)
    x = random.normal(size=(20, 3, 8, 8)).astype(np.float32)
    logits = model(pictures()).predict(x)["pixels"]
    masks = (logits + random.gumbel(size=logits.shape)).argmax(axis=1).astype(np.uint8)
    masks[:, 0] = 255
    path = saved(tmp_path, x=x, label=masks)
    with pytest.raises(InputError, match=r"row 1: The label '255' .* --ignore"):
        report_of(pictures(), path, head="pixels")
    report = report_of(pictures(), path, head="pixels", ignore=255, batch_size=3)

    estimate = model(pictures()).uncertainty(x)["pixels"]
    p, truth = np.moveaxis(estimate.mean, 1, -1)[masks != 255].astype(float), masks[masks != 255]
    assert_measured(report["sampled"], p, truth)
    iou = jaccard_score(truth, p.argmax(axis=1), average="macro")
    assert report["sampled"]["mean_iou"] == pytest.approx(iou)
    worst = np.argsort(-estimate.entropy.mean(axis=(1, 2)))[:6] + 1
    assert [one["row"] for one in report["least_certain"]] == worst.tolist()
    assert (tmp_path / "report/report.html").read_text().count("data:image/png") == 6


def test_the_command_writes_a_page_that_stands_alone(tmp_path, capsys):
    x, far = features(200), 4 * features(80, seed=1)
    truth = np.arange(200) % 3
    rows = [[*map(str, row), CLASSES[k].title()] for row, k in zip(x, truth, strict=True)]
    data = tmp_path / "<img src=x onerror=alert(1)>.csv"
    data.write_text("\n".join(map(",".join, [[*COLUMNS, "Animal"], *rows])))
    np.save(tmp_path / "far.npy", far)
    options = "-o", tmp_path / "r", "--label", "animal", "--unfamiliar", tmp_path / "far.npy"
    assert run("evaluate", classifier(), data, *options) == 0

    report = json.loads((tmp_path / "r/report.json").read_text())
    known, strange = (model(classifier()).uncertainty(rows)["output"] for rows in (x, far))
    assert_measured(report["sampled"], known.mean.astype(float), truth)
    expected = auroc(strange.mutual_information, known.mutual_information)
    found = report["sampled"]["unfamiliar_auroc"]["mutual_information"]
    assert found == pytest.approx(expected, abs=1e-3)
    page = (tmp_path / "r/report.html").read_text()
    assert f"{report['sampled']['nll']:#.4g}" in capsys.readouterr().out
    assert f"{report['sampled']['nll']:#.4g}" in page
    assert "<img src=x" not in page
    assert set(re.findall(r'(?:src|href)="(\w+)', page)) == {"data"}


def test_the_error_against_samples_is_the_distance_from_a_large_ensemble(tmp_path):
    x = features(60)
    report = report_of(classifier(), saved(tmp_path, input=x, label=np.zeros(60, int)))
    curve = report["error_against_samples"]
    assert (curve["rows"], curve["samples"]) == (60, [4, 8, 16, 32, 64, 128])
    limit = model(classifier()).uncertainty(x, 8192, seed=99)["output"].mean
    likeliest = np.arange(60), limit.argmax(axis=1)
    for samples, error in zip(curve["samples"][::2], curve["error"][::2], strict=True):
        means = [
            model(classifier()).uncertainty(x, samples, s)["output"].mean for s in range(50, 90)
        ]
        distance = np.sqrt(np.mean([(mean - limit)[likeliest] ** 2 for mean in means]))
        assert error == pytest.approx(distance, rel=0.3)


def test_class_folders_are_matched_by_name_though_some_are_missing(tmp_path):
    paths = [tmp_path / "images" / name for name in ("Eel/a.png", "dog/b.png", "dog/c.png")]
    for k, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        picture(9 + k, 9).save(path)
    report = report_of(pictures(), tmp_path / "images", head="whole")
    p = softmax(model(pictures()).predict(paths)["whole"], axis=1)
    assert report["plain"]["nll"] == pytest.approx(-np.log(p[[0, 1, 2], [2, 1, 1]]).mean(), 1e-4)


def test_texts_stay_with_their_labels_and_a_flawless_model_is_measured(tmp_path):
    texts = ["abcdefghij"[k % 10] * (1 + 5 * k % 13) for k in range(40)]
    labels = model(words()).predict(texts)["output"].argmax(axis=1).tolist()
    assert len(set(labels)) > 1
    lines = [json.dumps({"text": t, "label": k}) for t, k in zip(texts, labels, strict=True)]
    (tmp_path / "texts.jsonl").write_text("\n".join(lines))
    plain = report_of(words(), tmp_path / "texts.jsonl")["plain"]
    assert (plain["accuracy"], plain["error_auroc"]["entropy"]) == (1, None)


def test_a_bundle_without_a_sampler_is_measured_plain_and_says_why(tmp_path):
    plain = variant(classifier(), "plain", lambda _: {"sampler": None, "no_sampler_reason": "Why."})
    report = report_of(plain, saved(tmp_path, input=features(9), label=np.zeros(9)))
    assert (report["sampled"], report["positions"]) == (None, 9)
    assert "Why." in (tmp_path / "report/report.html").read_text()


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ({"y": [0, 1, 2]}, "has no 'label'.* --label"),
        ({"label": [1, 2, 3]}, "row 3: The label '3' is not one of the classes"),
        ({"label": [0, 0.5, 1]}, "row 2: The label '0.5'"),
        ({"label": ["cat", "cow", "dog"]}, "row 2: The label 'cow'"),
        ({"label": np.eye(3)}, r"The label has shape \[3\]"),
    ],
)
def test_labels_that_do_not_fit_are_refused_and_nothing_is_written(tmp_path, labels, message):
    with pytest.raises(InputError, match=message):
        report_of(classifier(), saved(tmp_path, input=features(3), **labels))
    assert [path.name for path in tmp_path.iterdir()] == ["data.npz"]


def test_the_reservoir_thins_early_and_late_positions_alike(monkeypatch):
    monkeypatch.setattr(measures, "MAX_POSITIONS", 4000)
    reservoir = measures.Reservoir()
    for part in np.arange(100_000).reshape(50, -1):
        reservoir.add({"place": part})
    kept = reservoir.columns()["place"]
    assert 2000 < len(kept) <= 4000
    assert kept.mean() == pytest.approx(50_000, rel=0.04)
