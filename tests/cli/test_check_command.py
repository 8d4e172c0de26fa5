import argparse
import gzip
import json
import pickle
import subprocess
import sys

import numpy as np
import onnx
import pytest
import safetensors.numpy
import torch

from dropserve.cli import check
from dropserve.runtime.bundle.folder import PLAIN, SAMPLER, write_manifest
from dropserve.runtime.bundle.manifest import Manifest

WEIGHTS = {"w": np.ones(3, "float32")}


def run(*words):
    parser = argparse.ArgumentParser()
    check.configure(parser)
    return check.run(parser.parse_args(map(str, words)))


def graph(operator):
    header = '<ir_version: 10, opset_import: ["": 21, "acme": 1]>'
    text = f"{header} g (float[4] x) => (float[4] y) {{ [only] y = {operator}(x) }}"
    return onnx.parser.parse_model(text).SerializeToString()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "given.onnx"


@pytest.mark.parametrize(
    ("operator", "options", "status", "said"),
    [
        ("Relu", [], 0, "is clean"),
        ("Dropout", [], 0, "inert     Dropout  at only"),
        ("Bernoulli", [], 1, "random    Bernoulli  at only"),
        ("acme.Warp", [], 1, "--allow"),
        ("acme.Warp", ["--allow", "acme::Warp", "--allow", "Other"], 0, "allowed"),
    ],
)
def test_the_exit_status_is_the_verdict(path, capsys, operator, options, status, said):
    path.write_bytes(graph(operator))
    assert run(path, *options) == status
    assert said in capsys.readouterr().out


def test_json_lists_each_finding(path, capsys):
    path.write_bytes(graph("Bernoulli"))
    assert run(path, "--json") == 1
    finding = {"kind": "random", "operator": "Bernoulli", "reason": "draws on every run"}
    assert json.loads(capsys.readouterr().out) == {
        "clean": False,
        "subject": str(path),
        "findings": [finding | {"path": ["only"]}],
        "notes": [],
    }


def holding(content):
    return lambda path: path.write_bytes(content)


MISTAKES = {
    "No such file": lambda path: None,
    "not a bundle": lambda path: path.mkdir(),
    "is empty": holding(b""),
    "is a truncated": holding(graph("Relu")[:30]),
    "is a PyTorch checkpoint": lambda path: torch.save({"w": torch.ones(3)}, path),
    "is a pickle": holding(pickle.dumps(WEIGHTS)),
    "is a safetensors": holding(safetensors.numpy.save(WEIGHTS)),
    "is a gzip": holding(gzip.compress(graph("Relu"))),
    "is a tensor": holding(onnx.numpy_helper.from_array(WEIGHTS["w"]).SerializeToString()),
    "is a Git LFS pointer": holding(b"version https://git-lfs.github.com/spec/v1\n"),
    "is a web page": holding(b"\n<!DOCTYPE html><html></html>"),
    "is JSON": holding(b'{\n  "format_version": 1}'),
    "is not an ONNX model": holding(b"some words"),
}


@pytest.mark.parametrize("said", MISTAKES)
def test_what_is_not_a_model_exits_2_and_is_named(path, capsys, said):
    MISTAKES[said](path)
    assert run(path, "--json") == 2
    printed = capsys.readouterr()
    assert said in printed.err
    assert said in json.loads(printed.out)["error"]


def test_a_bundle_has_both_graphs_and_its_hashes_checked(tmp_path, capsys):
    def status(sampler):
        (tmp_path / SAMPLER).write_bytes(graph(sampler))
        write_manifest(tmp_path, Manifest(inputs=(), outputs=()))
        return run(tmp_path)

    (tmp_path / PLAIN).write_bytes(graph("Relu"))
    assert status("Bernoulli") == 1
    assert "sampler.onnx > only" in capsys.readouterr().out
    assert status("Relu") == 0
    (tmp_path / PLAIN).write_bytes(graph("Tanh"))
    assert run(tmp_path) == 2
    assert "does not match its hash" in capsys.readouterr().err


def test_the_command_imports_nothing_heavy(path):
    path.write_bytes(graph("Relu"))
    script = """
import argparse, sys
from dropserve.cli import check
assert check.run(argparse.Namespace(path=sys.argv[1], allow=[], json=False)) == 0
assert not {"torch", "bentoml", "onnxruntime"} & sys.modules.keys()
"""
    assert subprocess.run([sys.executable, "-c", script, path], cwd=path.parent).returncode == 0
