"""The manual's commands and examples run, and its links lead somewhere."""

import json
import re
import shutil
import sys
from pathlib import Path

import httpx
import numpy as np
import onnx.parser
import pytest
import timm
import torch
from manual import OTHER_PROGRAMS, PAGES, Reader, blocks
from scoring import pictures, variant, words
from sklearn.datasets import load_sample_images
from sourcing import picture
from torch import nn

# The quick tests download nothing. The cluster and the GPUs have tests of their own.
HUBS, RAY, GPUS = r" (timm|hf):", r" --ray ", r" --device (auto|cuda|webgpu)"
TESTED_BY_NAME = {"reference/export"} | {
    f"guides/{name}" for name in ("classifier", "regression", "tables", "text", "deploying")
}
THEIR_GRAPH = """<ir_version: 10, opset_import: ["": 20]>
theirs (float[4] x, bool c) => (float[4] y) {
    [choose] a = If (c) <
        then_branch = yes () => (float[4] t) { t = Bernoulli(x) },
        else_branch = no () => (float[4] e) { e = Identity(x) }
    >
    ["head/drop"] y = Dropout(a)
}"""


def like_resnet(manifest):
    pixels, whole = manifest.outputs
    return {"outputs": (pixels, whole.model_copy(update={"name": "output"}))}


def save_weights(file, first, last):
    torch.save(nn.Sequential(first, nn.Identity(), nn.Identity(), last).state_dict(), file)


def report(folder):
    return json.loads(Path(folder, "report/report.json").read_text())["sampled"]


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """What the first guide and the first export leave, and the files that pages take as given."""
    folder = tmp_path_factory.mktemp("manual")
    with pytest.MonkeyPatch.context() as patch, Reader() as reader:
        patch.chdir(folder)
        reader.follow("guides/classifier")
        reader.follow("reference/export")
        shutil.copytree(variant(pictures(), "photos", like_resnet), "bundles/resnet50")
        shutil.copytree(words(), "bundles/sentiment")
        shutil.copy("bundles/mlp/model.onnx", "model.onnx")
        onnx.save(onnx.parser.parse_model(THEIR_GRAPH), "theirs.onnx")
        shutil.copy("held_out.csv", "other.csv")
        save_weights("net.pt", nn.Linear(30, 64), nn.Linear(64, 2))
        save_weights("vision.pt", nn.Conv2d(3, 8, 32), nn.Linear(8, 2))
        saved = {"state_dict": torch.load("net.pt"), "hyper_parameters": {"rate": 0.2}}
        torch.save(saved, "last.ckpt")
        Path("net.py").write_text(dict(blocks("reference/sources"))["python"])
        np.save("rows.npy", np.random.default_rng(0).normal(size=(200, 30)))
        Path("photos").mkdir()
        for name in ("cat.jpg", "dog.png", "photos/a.jpg"):
            picture(40, 30).save(name)
        shutil.copy(load_sample_images().filenames[1], "photo.jpg")
    return folder


@pytest.fixture
def at_hand(prepared, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(prepared, tmp_path / "work"))
    monkeypatch.setenv("BENTOML_HOME", str(tmp_path / "bentoml"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for module in ("net", "vision"):
        sys.modules.pop(module, None)


@pytest.fixture
def reader(tmp_path, monkeypatch):
    """In an empty folder, since a guide must need nothing from another page."""
    monkeypatch.chdir(tmp_path)
    with Reader(only_parse=HUBS) as reader:
        yield reader


def has_examples(name):
    lines = [line for kind, text in blocks(name) if kind == "sh" for line in text.splitlines()]
    ours = [line for line in lines if line and not OTHER_PROGRAMS.match(line)]
    return bool(ours) or any(kind in ("python", "console") for kind, _ in blocks(name))


def test_the_classifier_guide_ends_in_a_good_model(prepared):
    assert report(prepared)["accuracy"] > 0.9


def test_the_regression_guide_ends_in_intervals_that_hold(reader):
    reader.follow("guides/regression")
    assert report(".")["conformal_coverage"]["0.9"] == pytest.approx(0.9, abs=0.04)
    assert report(".")["coverage_by_width"]["coverage"] == pytest.approx([0.9] * 4, abs=0.06)
    interval = reader.replies[0]["output_0"]
    assert interval["lower"][0][0] < 50 + 3 * 120 - 30 < interval["upper"][0][0]


def test_the_tables_guide_answers_raw_records_over_http(reader):
    reader.follow("guides/tables")
    sys.modules.pop("rent", None)
    interval = reader.replies[0]["output"]
    assert interval["lower"][0][0] < 70 * 0.02 + 0.1 < interval["upper"][0][0]


def test_the_text_guide_can_be_followed_with_a_small_model(reader):
    shutil.copytree(words(), "bundles/sentiment")
    reader.follow("guides/text")
    assert len(Path("scored.csv").read_text().splitlines()) == 3


def test_the_deploying_guide_serves_behind_a_key(reader):
    reader.follow("guides/deploying")
    assert np.shape(reader.replies[0]["output"]) == (1, 3)
    assert httpx.get(f"http://{reader.address}/metrics", trust_env=False).status_code == 401


@pytest.mark.parametrize("name", [name for name in PAGES if name not in TESTED_BY_NAME])
def test_a_page_can_be_followed(name, at_hand):
    with Reader(only_parse=f"{HUBS}|{RAY}|{GPUS}") as reader:
        reader.follow(name)
    assert bool(reader.ran) == has_examples(name)
    assert all(reader.replies)


@pytest.mark.slow
def test_the_text_guide_finds_the_doubtful_sentence(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Reader() as reader:
        reader.follow("guides/text")
    predicted, sampled = (reply["logits"] for reply in reader.replies)
    assert predicted["label"] == [["POSITIVE"], ["NEGATIVE"]]
    assert sampled["mutual_information"] == pytest.approx([0, 0.23], abs=0.01)


@pytest.mark.slow
def test_the_pages_that_name_published_models_can_be_followed(at_hand):
    with Reader(only_parse=RAY) as reader:
        for name in ("sources", "http", "scoring", "precision"):
            reader.follow(f"reference/{name}")
    labels = [reply.get("logits", {}).get("label") for reply in reader.replies]
    assert [["POSITIVE"], ["NEGATIVE"]] in labels


@pytest.mark.slow
def test_the_readme_serves_resnet50(at_hand):
    x = torch.randn(3, 3, 224, 224)
    with torch.no_grad():
        expected = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()(x)

    with Reader() as reader:
        reader.follow("README")
        assert len(reader.replies[0]["output"]["label"][0]) == 3

        def post(route, rows, **options):
            body, url = {"inputs": rows.tolist(), **options}, f"http://{reader.address}/{route}"
            reply = httpx.post(url, json=body, timeout=60, trust_env=False)
            return reply.raise_for_status().json()["outputs"]["output"]

        for count in (1, 3):
            np.testing.assert_allclose(post("predict", x[:count]), expected[:count], atol=1e-3)
        alone = post("uncertainty", x[1:2], seed=1)
        assert alone == post("uncertainty", x[1:2], seed=1) != post("uncertainty", x[1:2], seed=2)
        batched = post("uncertainty", x, seed=1)
        np.testing.assert_allclose(batched["variance"][1:2], alone["variance"], 1e-2, 1e-12)


@pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
def test_every_link_resolves(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", line).replace(" ", "-") for line in headings]
