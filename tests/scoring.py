"""Small bundles for the tests of jobs over files. Each is exported once in a process."""

import csv
import json
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
from sourcing import letter_tokenizer
from torch import nn

import dropserve
from dropserve.cli.main import main
from dropserve.export import export_model
from dropserve.offline.score import score
from dropserve.runtime.bundle.folder import read_bundle, write_manifest
from dropserve.runtime.bundle.manifest import ImagePreprocessing, TextPreprocessing

COLUMNS = ("age", "height", "weight", "pulse")
CLASSES = ("cat", "dog", "eel")
_HOME = tempfile.TemporaryDirectory()


class Heads(nn.Module):
    """One body with a head for each task, so that a single export serves them all."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Dropout(0.1), nn.Linear(32, 3))

    def forward(self, x):
        y = self.body(x)
        return {
            "kind": 12 * y,
            "chances": (12 * y).softmax(1),
            "yes": 12 * y[:, 0],
            "chance": (12 * y[:, :1]).sigmoid(),
            "tags": 12 * y[:, 1:],
            "size": y[:, :2] + 100,
        }


TASKS = {
    **dict.fromkeys(("kind", "chances", "yes", "chance"), "classification"),
    "tags": "multilabel",
    "size": "regression",
}


class Picture(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 8, 1), nn.Tanh(), nn.Dropout2d(0.2))
        self.head = nn.Conv2d(8, 3, 1)

    def forward(self, x):
        pixels = 8 * self.head(self.body(x))
        return {"pixels": pixels, "whole": pixels.mean((2, 3))}


class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Embedding(128, 8), nn.Dropout(0.2), nn.Linear(8, 3))

    def forward(self, input_ids, attention_mask):
        mask = attention_mask[..., None]
        return (self.body(input_ids) * mask).sum(1) / mask.sum(1)


def _export(name, build, example, **options):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = build()
    export_model(network, example, Path(_HOME.name, name), **options)
    return Path(_HOME.name, name)


def variant(bundle, name, change):
    """A copy of a bundle, whose manifest has the fields that `change` gives for it."""
    original, folder = read_bundle(bundle), Path(_HOME.name, name)
    folder.mkdir(exist_ok=True)
    for file, data in original.files.items():
        (folder / file).write_bytes(data)
    write_manifest(folder, original.manifest.model_copy(update=change(original.manifest)))
    return folder


@cache
def heads():
    return _export("heads", Heads, features(4), task=TASKS, columns=COLUMNS)


@cache
def classifier():
    def build():
        return nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Dropout(0.1), nn.Linear(32, 3))

    options = {"task": "classification", "columns": COLUMNS, "labels": CLASSES}
    return _export("classifier", build, features(4), **options)


@cache
def pictures():
    preparing = ImagePreprocessing(
        input="x", fit="stretch", size=(8, 8), interpolation="bilinear", mean=[0.5] * 3, std=[1] * 3
    )
    return _export(
        "pictures",
        Picture,
        torch.ones(2, 3, 8, 8).cumsum(3).sin(),
        task="classification",
        class_axis=1,
        labels=CLASSES,
        preprocessing=preparing,
    )


@cache
def words():
    ids = torch.arange(1, 13).reshape(2, 6)
    return _export(
        "words",
        Words,
        (ids, torch.ones_like(ids)),
        task="classification",
        inputs=["input_ids:int64[batch,tokens]", "attention_mask:int64[batch,tokens]"],
        preprocessing=TextPreprocessing(max_tokens=64, pad_id=0),
        files={"tokenizer.json": letter_tokenizer().backend_tokenizer.to_str().encode()},
    )


@cache
def model(bundle):
    return dropserve.load(bundle, threads=1)


def features(rows, seed=0):
    return np.random.default_rng(seed).normal(size=(rows, 4)).round(3).astype(np.float32)


def run(*arguments):
    return main([*map(str, arguments), "--quiet", "--threads", "1"])


def labelled(rows, seed):
    """Inputs, and labels for each of `Heads`: its logits are three times too sure of them."""
    x, random = features(rows, seed), np.random.default_rng(seed + 100)
    plain = model(heads()).predict(x)
    kind = (plain["kind"] / 3 + random.gumbel(size=(rows, 3))).argmax(axis=1)
    yes = (plain["yes"] / 3 > random.logistic(size=rows)).astype(int)
    tags = plain["tags"] / 3 > random.logistic(size=(rows, 2))
    size = plain["size"] + random.normal(size=(rows, 2)) * [0.5, 2]
    return dict(zip(("x", *TASKS), (x, kind, kind, yes, yes, tags, size), strict=True))


def read(path):
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file) if path.suffix == ".csv" else map(json.loads, file))


def scored(tmp_path, name, content, bundle=None, out="out.jsonl", **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    score(bundle or classifier(), tmp_path / name, tmp_path / out, threads=1, **options)
    return read(tmp_path / out)


def assert_close(actual, expected):
    np.testing.assert_allclose(np.array(actual, float), expected, rtol=1e-4, atol=1e-5)
