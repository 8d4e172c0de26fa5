"""The estimate of memory and work against what a run really takes, and the slices made by it."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from nets import exported, rows
from torch import nn

import dropserve
from dropserve import InputError
from dropserve.runtime.answers.options import Options
from dropserve.runtime.bundle.folder import read_bundle
from dropserve.runtime.bundle.manifest import Manifest, Output, TensorSpec
from dropserve.runtime.cost.estimator import Estimator
from dropserve.runtime.engine.device import Device
from dropserve.runtime.engine.session import Session
from dropserve.runtime.uncertainty import sampling, statistics

ATTEND = "t = Transpose<perm = [0, 2, 1]>(h) s = MatMul(h, t) w = Softmax(s) y = MatMul(w, h)"
ONE = "one = Constant<value = int64[3] {0, -1, 8}>()"
# By name: how `h` is made from x[batch, a, 8] and z[batch, b, 8], and how many tokens it has.
TOKENS = {
    "as given": ("h = Identity(x)", lambda a, b: a),
    "joined": ("h = Concat<axis = 1>(x, z)", lambda a, b: a + b),
    "after a prompt": (
        "pads = Constant<value = int64[6] {0, 200, 0, 0, 0, 0}>() h = Pad(x, pads)",
        lambda a, b: a + 200,
    ),
    "a flattened grid": (
        "two = Constant<value = int64[1] {2}>() first = Constant<value = int64[1] {1}>() "
        f"u = Unsqueeze(x, two) v = Unsqueeze(z, first) g = Add(u, v) {ONE} h = Reshape(g, one)",
        lambda a, b: a * b,
    ),
    "after an unknown operator": ("h = com.microsoft.Gelu(x)", lambda a, b: a),
    "in a branch": (
        "m = ReduceMax<keepdims = 0>(x) c = Cast<to = 9>(m) h = If(c) <"
        "then_branch = t () => (float[] p) { p = Concat<axis = 1>(x, x) }, "
        "else_branch = e () => (float[] q) { q = Identity(x) }>",
        lambda a, b: 2 * a,
    ),
}


def blank(*shape):
    return np.broadcast_to(np.float32(0), shape)


@pytest.fixture(scope="module")
def estimators():
    def estimator(body):
        model = onnx.parser.parse_model(
            '<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]> '
            f"g(float[batch, a, 8] x, float[batch, b, 8] z) => (float[] y) {{ {body} {ATTEND} }}"
        )
        inputs = [
            TensorSpec(name=n, dtype="float32", shape=("batch", a, 8)) for n, a in ("xa", "zb")
        ]
        output = Output(name="y", dtype="float32", shape=("batch", "c", 8))
        return Estimator(model, Manifest(inputs=inputs, outputs=[output]))

    return {name: estimator(body) for name, (body, _) in TOKENS.items()}


@pytest.mark.parametrize("name", TOKENS)
@settings(max_examples=40, derandomize=True, deadline=None)
@given(a=st.integers(32, 20_000), b=st.integers(32, 20_000))
def test_attention_costs_the_square_of_its_tokens(estimators, name, a, b):
    cost, tokens = (
        estimators[name]({"x": blank(1, a, 8), "z": blank(1, b, 8)}),
        TOKENS[name][1](a, b),
    )
    assert cost.outputs == ((1, tokens, 8),)
    # The scores and their softmax are held together.
    assert 2 * 4 * tokens**2 <= cost.memory <= 4 * 4 * tokens**2
    assert cost.work >= 2 * 8 * tokens**2


@pytest.fixture(scope="module")
def attention(tmp_path_factory):
    folder, layer = tmp_path_factory.mktemp("a"), nn.TransformerEncoderLayer(8, 4, batch_first=True)
    meaning = {"task": "classification", "class_axis": -1}
    exported(layer, rows(2, 5, 8), folder, inputs=["src:float32[batch,tokens,8]"], **meaning)
    return folder / "bundle"


PEAK = """
import resource, sys, numpy, psutil, dropserve
from dropserve.runtime.answers.options import Options
resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))
model, process = dropserve.load(sys.argv[1], "cpu", 1), psutil.Process()
options = Options(2) if sys.argv[2] == "sampled" else None
run = lambda arrays: model.sample(arrays, options) if options else model.run(arrays)
run({"src": numpy.ones((1, 5, 8), "float32")})
idle, arrays = process.memory_info().rss, {"src": numpy.ones((2, 2800, 8), "float32")}
run(arrays)
peak = int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) << 10
print(model.needs(arrays, options).memory, peak - idle, process.memory_info().rss - idle)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
@pytest.mark.parametrize("graph", ["plain", "sampled"])
def test_long_rows_take_about_what_one_is_estimated_to_and_give_it_back(attention, graph):
    printed = subprocess.check_output([sys.executable, "-c", PEAK, attention, graph])
    estimate, peak, left = map(int, printed.split())
    assert estimate / 2.5 < peak < estimate * 1.1
    assert left < peak / 4


@pytest.mark.parametrize(("rounds", "memory"), [(False, 10**7), (True, 10**7), (True, 10**12)])
def test_any_number_of_rows_runs_within_the_devices_memory(attention, monkeypatch, rounds, memory):
    x, sizes, run = rows(300, 6, 8), [], Session.run
    expected = dropserve.load(attention, "cpu", 1).predict(x)["output"]
    model = dropserve.Model(read_bundle(attention), Device(rounds=rounds, memory=memory), 1)

    def counted(self, feeds, stop):
        sizes.append(len(feeds["src"]))
        return run(self, feeds, stop)

    monkeypatch.setattr(Session, "run", counted)
    np.testing.assert_allclose(model.predict(x)["output"], expected, atol=1e-5)
    assert 1 < max(sizes) <= 128
    assert max(sizes) * model.needs(model.prepare(x)).memory <= memory / 4
    assert not rounds or all(size.bit_count() == 1 for size in sizes)


def test_a_row_that_no_machine_holds_is_refused_unrun(attention):
    model, x = dropserve.load(attention, "cpu", 1), np.ones((1, 2_000_000, 8), np.float32)
    for ask in model.predict, model.uncertainty:
        with pytest.raises(InputError, match="however it is sliced"):
            ask(x)


@pytest.mark.parametrize(
    "options",
    [
        {"return_samples": True, "samples": 40},
        {"return_samples": True, "samples": 256, "tolerance": 0.006},
        {"fields": ["entropy", "mean"]},
    ],
)
def test_groups_of_rows_and_pieces_of_a_map_change_no_statistic(attention, monkeypatch, options):
    model, x = dropserve.load(attention, "cpu", 1), rows(5, 7, 8) * torch.arange(5)[:, None, None]
    expected = model.uncertainty(x, **options)["output"].arrays()
    monkeypatch.setattr(statistics, "PIECE_VALUES", 16)
    monkeypatch.setattr(sampling, "SUMS_BYTES", 1)
    found = model.uncertainty(x, **options)["output"].arrays()
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_allclose(found[name], array, atol=1e-5, strict=True)


@pytest.mark.parametrize("name", ["1", "2"])
def test_older_bundles_have_an_estimate_of_both_graphs(name):
    model = dropserve.load(Path(__file__).parents[1] / "formats" / name, "cpu", 1)
    arrays = {
        spec.name: np.ones([a if isinstance(a, int) else 3 for a in spec.shape], spec.dtype)
        for spec in model.manifest.inputs
    }
    assert model.needs(arrays).values == sum(a.size for a in model.run(arrays).values())
    options = Options(fields=["mean"])
    assert model.needs(arrays, options).work > model.needs(arrays).work
