"""Bundles on disk, inputs, and devices."""

import json
import shutil

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nets import Net, assert_matches_torch, exported, rows
from torch.nn import functional as F

import dropserve
from dropserve import BundleError, DeviceError, InputError, StochasticModelError
from dropserve.export import export_model
from dropserve.runtime.bundle.folder import read_manifest, write_manifest
from dropserve.runtime.bundle.manifest import TensorSpec
from dropserve.runtime.bundle.onnx_file import Graph
from dropserve.runtime.engine import session
from dropserve.runtime.inputs.arrays import convert
from dropserve.runtime.uncertainty import sampling

X = rows(3, 8)
MODEL = Net(lambda self, h: F.dropout(h, 0.3, self.training))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    exported(MODEL, X, folder)
    return folder / "bundle"


@pytest.fixture
def bundle(original, tmp_path):
    return shutil.copytree(original, tmp_path / "bundle")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("name", ["model.onnx", "sampler.onnx", "witness.npz", "manifest.json"])
def test_a_damaged_or_missing_file_is_named(bundle, name):
    (bundle / name).write_bytes((bundle / name).read_bytes()[:-9])
    with pytest.raises(BundleError, match=name):
        dropserve.load(bundle)
    (bundle / name).unlink()
    with pytest.raises(BundleError, match=name):
        dropserve.load(bundle)


def test_a_later_format_asks_for_an_upgrade(bundle):
    (bundle / "manifest.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(BundleError, match=r"format 99.*Upgrade"):
        dropserve.load(bundle)


def test_a_loaded_model_needs_nothing_more_from_its_folder(bundle):
    model = dropserve.load(bundle)
    shutil.rmtree(bundle)
    assert_matches_torch(model, MODEL, X)
    assert model.uncertainty(X)["output"].variance.min() > 0


def test_a_failed_export_leaves_the_older_bundle_and_a_good_one_replaces_it(bundle):
    before = contents(bundle)
    with pytest.raises(StochasticModelError):
        export_model(Net(lambda self, h: F.dropout(h)), X, bundle)
    assert contents(bundle) == before
    export_model(MODEL, X, bundle, uncertainty=False)
    assert "sampler.onnx" not in contents(bundle)
    assert list(bundle.parent.iterdir()) == [bundle]


def test_a_folder_that_holds_anything_else_is_never_replaced(bundle):
    (bundle / "notes.txt").write_text("mine")
    before = contents(bundle)
    with pytest.raises(BundleError, match=r"notes\.txt"):
        export_model(MODEL, X, bundle)
    assert contents(bundle) == before


def test_a_bundle_holds_nothing_of_the_example(bundle):
    assert not any(row.numpy().tobytes() in b"".join(contents(bundle).values()) for row in X)


def rewrite(bundle, change):
    graph = onnx.load(bundle / "model.onnx")
    change(graph.graph)
    onnx.save(graph, bundle / "model.onnx")
    write_manifest(bundle, read_manifest(bundle))


def test_a_random_graph_is_not_loaded_even_with_matching_hashes(bundle):
    rewrite(bundle, lambda g: g.node.append(onnx.helper.make_node("Bernoulli", ["x"], ["coin"])))
    with pytest.raises(BundleError, match="Bernoulli"):
        dropserve.load(bundle)


def test_a_device_that_computes_something_else_is_refused(bundle):
    def double_the_bias(graph):
        beta = next(one for one in graph.node[-1].attribute if one.name == "beta")
        beta.f = 2

    rewrite(bundle, double_the_bias)
    with pytest.raises(DeviceError, match="does not compute the exported network"):
        dropserve.load(bundle)


@pytest.mark.parametrize(
    ("inputs", "problem"),
    [
        ({"y": X}, "unknown input 'y'"),
        ((X, X), "2 given"),
        (X[0], r"shape \[8\]"),
        (X[:0], r"shape \[0, 8\]"),
        ([[1] * 8, [1]], "rectangular"),
        ([["1"] * 8], "text"),
        ([[None] * 8], "nulls"),
        (X > 0, "booleans"),
        (X / 0, "NaN or infinity"),
        ([[1e39] * 8], "cannot represent"),
    ],
)
def test_a_wrong_input_is_refused_with_what_was_expected(original, inputs, problem):
    with pytest.raises(InputError, match=rf"{problem}.*x:float32\[batch,8\]"):
        dropserve.load(original).predict(inputs)


@settings(derandomize=True, database=None)
@given(st.integers(-(2**70), 2**70) | st.floats(), st.sampled_from(["uint8", "int64", "bool"]))
def test_a_whole_number_input_is_exact_or_refused(value, dtype):
    try:
        array = convert(np.array([value]), TensorSpec(name="x", dtype=dtype, shape=("batch",)))
    except InputError:
        return
    assert array.item() == value


def test_nodes_on_the_cpu_are_counted(original):
    assert session.Session(Graph(onnx.load(original / "model.onnx"))).cpu_operators() == {"Gemm": 2}


def test_running_out_of_memory_fails_one_run_and_not_the_next():
    graph = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["": 20]>
        g (int64[1] size) => (float[?] y) { y = ConstantOfShape(size) }"""
    )
    runner = session.Session(Graph(graph))
    with pytest.raises(DeviceError, match="allocate"):
        runner.run({"size": np.array([2**55])})
    assert runner.run({"size": np.array([3])})[0].shape == (3,)


@pytest.mark.parametrize(
    ("body", "x", "error"),
    [
        ("y = Add(x, three)", [1, 2], InputError),
        ("y = Gather(three, x)", [3], InputError),
        ("y = Reshape(three, x)", [2], InputError),
        # Inputs are validated before they reach a session, so these would be our own mistakes.
        ("y = Neg(x)", [1.5], DeviceError),
        ("y = Neg(x)", [[1]], DeviceError),
    ],
)
def test_only_an_input_that_an_operator_rejects_is_the_callers_fault(body, x, error):
    graph = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 20]>
        g (int64[?] x) => (int64[] y) <int64[3] three = {{1, 2, 3}}> {{ {body} }}"""
    )
    with pytest.raises(error):
        session.Session(Graph(graph)).run({"x": np.array(x)})


def test_a_sampler_that_fails_where_the_network_runs_is_not_the_callers_fault(
    original, monkeypatch
):
    def misplanned(*arguments, plan=sampling.plan):
        chunks = plan(*arguments)
        chunks[0].feeds["site0.parent"] += 99
        return chunks

    monkeypatch.setattr(sampling, "plan", misplanned)
    with pytest.raises(DeviceError, match="sampler failed on a valid input"):
        dropserve.load(original, "cpu").uncertainty(X)
