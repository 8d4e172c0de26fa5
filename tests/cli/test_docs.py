"""The manual's examples run, its other commands parse, and its links lead somewhere."""

import json
import re
import runpy
import shlex
import subprocess
from pathlib import Path

import httpx
import numpy as np
import pytest
import timm
import torch

from dropserve.cli.main import main, make_parser
from dropserve.service.local import local_server

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(page):
    lines = [line for kind, text in blocks(page) if kind != "python" for line in text.splitlines()]
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("dropserve ")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_parses_and_every_link_resolves(page):
    for words in commands(page):
        assert make_parser().parse_args(words).run
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", line).replace(" ", "-") for line in headings]


def run_page(name):
    for kind, text in blocks(ROOT / name):
        if kind == "python" and (file := re.match(r"# (\w+\.py)\n", text)):
            Path(file[1]).write_text(text)
        elif kind == "python":
            Path("example.py").write_text(text)
            runpy.run_path("example.py")
        else:
            assert all(main(shlex.split(line)[1:]) == 0 for line in text.splitlines())


def test_the_walkthrough_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    run_page("docs/walkthrough.md")
    assert json.loads(Path("report/report.json").read_text())["sampled"]["accuracy"] > 0.9


def test_the_python_examples_of_export_and_uncertainty_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for page in ("docs/export.md", "docs/uncertainty.md", "docs/models.md"):
        for text in (text for kind, text in blocks(ROOT / page) if kind == "python"):
            exec(text.replace("epochs=15", "epochs=1"), {})
    assert Path("bundles/mlp/sampler.onnx").exists()


@pytest.mark.slow
def test_the_readme_serves_resnet50(tmp_path, monkeypatch):
    from sklearn.datasets import load_sample_images

    monkeypatch.chdir(tmp_path)
    export, check, serve = commands(PAGES[0])[:3]
    assert (main(export), main(check)) == (0, 0)
    Path("photo.jpg").write_bytes(Path(load_sample_images().filenames[1]).read_bytes())
    curl = next(line for line in PAGES[0].read_text().splitlines() if line.startswith("curl "))
    x = torch.randn(3, 3, 224, 224)
    with torch.no_grad():
        expected = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()(x)

    with local_server(serve[1]) as server:

        def post(route, rows, **options):
            body = {"inputs": rows.tolist(), **options}
            reply = httpx.post(f"{server.url}/{route}", json=body, timeout=60, trust_env=False)
            return reply.raise_for_status().json()["outputs"]["output"]

        for count in (1, 3):
            np.testing.assert_allclose(post("predict", x[:count]), expected[:count], atol=1e-3)
        alone = post("uncertainty", x[1:2], seed=1)
        assert alone == post("uncertainty", x[1:2], seed=1) != post("uncertainty", x[1:2], seed=2)
        batched = post("uncertainty", x, seed=1)
        np.testing.assert_allclose(batched["variance"][1:2], alone["variance"], 1e-2, 1e-12)
        words = shlex.split(curl.replace("http://127.0.0.1:3000", server.url))
        reply = json.loads(subprocess.run(words, capture_output=True, check=True).stdout)
        assert len(reply["outputs"]["output"]["label"][0]) == 3
