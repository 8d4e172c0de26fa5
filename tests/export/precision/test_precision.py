import collections
import platform
import sys

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
import torch
from deploying import program, run
from hypothesis import given, settings
from hypothesis import strategies as st
from nets import Net, exported, operators, rows
from torch import nn

import dropserve
from dropserve.cli.main import main
from dropserve.errors import ExportError
from dropserve.export import export_model
from dropserve.export.graph import editing
from dropserve.export.precision.agreement import prediction_changes
from dropserve.export.precision.examples import split_examples
from dropserve.models import train_digits
from dropserve.runtime.bundle.manifest import Manifest, Output, TensorSpec

LOWER = ["fp16", "int8"]


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    """Reports and bundles by precision, and images that no export has seen."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    network, held_out = train_digits(epochs=3)
    torch.set_num_threads(threads)
    folder = tmp_path_factory.mktemp("digits")
    example, unseen = held_out.images[:160], held_out.images[160:]
    reports = {
        name: export_model(network, example, folder / name, task="classification", precision=name)
        for name in ["fp32", *LOWER]
    }
    return reports, {name: dropserve.load(folder / name, "cpu", 1) for name in reports}, unseen


def dropping(rate=0.2):
    return Net(lambda net, h: net.block(net.drop(h.relu())).relu(), drop=nn.Dropout(rate))


def onnx_file(folder, body, opset=17, outputs="float[batch,8] y", **arrays):
    """A file whose graph may use the weights a, b and c."""
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": {opset}]> '
        f"g (float[batch,8] x) => ({outputs}) {{ {body} }}"
    )
    weights = {name: rows(8, 8, seed=seed) / 3 for seed, name in enumerate("abc")} | arrays
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(array, np.float32), name)
        for name, array in weights.items()
    )
    onnx.save(model, folder / "net.onnx")
    return folder / "net.onnx"


def assert_near_file(bundle, path, x, share):
    (expected,) = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(
        None, {"x": np.asarray(x)}
    )
    assert np.abs(bundle.predict(x)["y"] - expected).mean() < share * expected.std()


@pytest.mark.parametrize(("precision", "share"), [("fp16", 0.003), ("int8", 0.1)])
def test_unseen_rows_get_the_answers_and_uncertainty_of_fp32(digits, precision, share):
    _, bundles, unseen = digits
    found, wanted = (bundles[name].predict(unseen)["output"] for name in (precision, "fp32"))
    assert found.dtype == np.float32
    assert 0 < np.abs(found - wanted).mean() < share / 3 * wanted.std()
    found, wanted = (bundles[n].uncertainty(unseen, seed=7)["output"] for n in (precision, "fp32"))
    for field in ("mean", "variance", "mutual_information"):
        new, old = getattr(found, field), getattr(wanted, field)
        assert new.dtype == np.float32
        assert 0 < np.abs(new - old).sum() < share * old.sum()


@pytest.mark.parametrize(("precision", "kind"), [("fp16", np.float16), ("int8", np.int8)])
@pytest.mark.parametrize("graph", ["model.onnx", "sampler.onnx"])
def test_both_graphs_hold_their_weights_in_the_lower_type(digits, precision, kind, graph):
    report = digits[0][precision]
    model = onnx.load(report.path / graph)
    onnx.checker.check_model(model, full_check=True)
    weights = [onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer]
    assert {array.dtype for array in weights if array.ndim == 4} == {np.dtype(kind)}
    assert report.manifest.precision == precision
    assert dropserve.check(report.path).clean


def test_the_report_gives_each_figure_with_its_bound(digits):
    text = str(digits[0]["int8"])
    assert "int8 predictions agree with fp32 (40 held-out rows)" in text
    assert "int8 uncertainty agrees with fp32 (40 held-out rows, 32 samples)" in text
    for figure, bound in [("probability moved", 5), ("mutual information", 20)]:
        assert any(figure in line and f"(bound {bound}%)" in line for line in text.splitlines())


@pytest.mark.parametrize(("precision", "most"), [("fp16", 1e-3), ("int8", 1e-5)])
def test_a_row_does_not_depend_on_its_batch(digits, precision, most):
    _, bundles, unseen = digits
    bundle, row = bundles[precision], unseen[:1]
    crowd = np.concatenate([row, 50 * unseen[1:7]])
    for ask in (
        lambda x: bundle.predict(x)["output"],
        lambda x: bundle.uncertainty(x)["output"].mean,
    ):
        np.testing.assert_allclose(ask(crowd)[:1], ask(row), rtol=most, atol=most)


def test_int8_kernels_are_fused_in_every_session_that_serves(digits, tmp_path, monkeypatch):
    real, saved = onnxruntime.InferenceSession, []

    def recording(graph, options, *args, **kwargs):
        saved.append(tmp_path / f"{len(saved)}.onnx")
        options.optimized_model_filepath = str(saved[-1])
        return real(graph, options, *args, **kwargs)

    monkeypatch.setattr(onnxruntime, "InferenceSession", recording)
    dropserve.load(digits[0]["int8"].path, "cpu", 1).monte_carlo()
    counts = [collections.Counter(operators(path)) for path in saved]
    convolutions = operators(digits[0]["fp32"].path / "model.onnx").count("Conv")
    assert sum("QLinearConv" in one for one in counts) == 3
    total = sum(counts, collections.Counter())
    assert (total["QLinearConv"], total["QGemm"]) == (2 * convolutions, 2)
    assert not total.keys() & {"Conv", "FusedConv", "Gemm"}


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="Only x86 saturates.")
def test_int8_gives_the_same_answers_on_a_processor_without_vnni(digits, tmp_path):
    """Valgrind offers its guest AVX2 and nothing newer."""
    reports, bundles, unseen = digits
    np.save(tmp_path / "x.npy", unseen[:8])
    script = (
        "import sys, numpy as np, dropserve; m = dropserve.load(sys.argv[1], 'cpu', 1); "
        "np.save('y.npy', m.predict(np.load('x.npy'))['output'])"
    )
    guest = [sys.executable, "-c", script, reports["int8"].path]
    run(program("valgrind"), "--tool=none", *guest, cwd=tmp_path)
    wanted = bundles["int8"].predict(unseen[:8])["output"]
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), wanted, atol=1e-4)


def test_the_sampler_is_calibrated_under_its_noise(tmp_path):
    # Kept units are five times as large as any that the plain network sees.
    x = rows(128, 8)
    found, wanted = (
        exported(dropping(0.8), x, tmp_path, precision=name).uncertainty(x)["output"].variance
        for name in ("int8", "fp32")
    )
    assert found.sum() == pytest.approx(wanted.sum(), rel=0.03)


def test_a_change_beyond_the_bound_is_refused_and_keeps_the_older_bundle(tmp_path):
    # The output is a small difference between large weights, which 8 bits cannot hold.
    body = "h = MatMul(x, twice) y = MatMul(h, opposed)"
    opposed = torch.cat([rows(8, 8), -rows(8, 8) + rows(8, 8, seed=2) / 30])
    path = onnx_file(tmp_path, body, twice=torch.eye(8).repeat(1, 2), opposed=opposed)
    x = rows(64, 8)
    before = exported(path, x, tmp_path).version
    with pytest.raises(ExportError, match=r"over +y: error over spread .*\(bound 5%\)"):
        exported(path, x, tmp_path, precision="int8")
    assert dropserve.load(tmp_path / "bundle").version == before
    assert exported(path, x, tmp_path, precision="int8", max_change=0.9).version != before


def test_uncertainty_that_drowns_in_rounding_is_refused(tmp_path):
    def faint(net, h):
        return net.block(h + 1e-3 * net.drop(h))

    with pytest.raises(ExportError, match=r"uncertainty agrees(.|\n)*over +output: standard dev"):
        exported(Net(faint, drop=nn.Dropout(0.2)), rows(256, 8), tmp_path, precision="int8")
    assert not (tmp_path / "bundle").exists()


@pytest.mark.parametrize("example", [None, rows(7, 8), rows(1, 8).repeat(100, 1)])
def test_int8_refuses_a_made_up_or_tiny_example(tmp_path, example):
    path = onnx_file(tmp_path, "h = MatMul(x, a) y = MatMul(h, b)")
    with pytest.raises(ExportError, match="8 different rows of real data"):
        exported(path, example, tmp_path, precision="int8")


def test_the_command_calibrates_on_its_example_file(tmp_path, capsys):
    path = onnx_file(tmp_path, "h = MatMul(x, a) y = MatMul(h, b)")
    np.save(tmp_path / "rows.npy", rows(400, 8))
    command = ["export", str(path), "-o", str(tmp_path / "bundle"), "--precision"]
    assert main([*command, "int8", "--input", "x:float32[batch,8]"]) == 1
    assert "--example" in capsys.readouterr().err
    assert main([*command, "int8", "--example", str(tmp_path / "rows.npy")]) == 0
    assert "100 held-out rows" in capsys.readouterr().out
    assert main([*command, "fp16"]) == 0
    assert main([*command, "fp16", "--max-change", "5"]) == 1


def test_an_unknown_precision_is_refused(tmp_path):
    with pytest.raises(ExportError, match="Use fp32, fp16, int8"):
        export_model(dropping(), rows(2, 8), tmp_path / "bundle", precision="bf16")


def test_a_model_with_no_layer_to_lower_is_refused(tmp_path):
    with pytest.raises(ExportError, match="No layer"):
        exported(onnx_file(tmp_path, "y = MatMul(x, a)"), rows(64, 8), tmp_path, precision="int8")


@pytest.mark.parametrize(("precision", "share"), [("fp16", 0.002), ("int8", 0.03)])
def test_raw_columns_and_large_targets_keep_their_digits(tmp_path, precision, share):
    body = """s = Sub(x, centre) t = Div(s, unit) h = MatMul(t, a) r = Relu(h) o = MatMul(r, b)
              y = Add(o, offset)"""
    centre, unit = [2020, 3e5, *[0] * 6], [0.5, 1e5, *[1e-3] * 6]
    path = onnx_file(tmp_path, body, centre=centre, unit=unit, offset=1e4)
    x = (rows(400, 8) * torch.tensor(unit) + torch.tensor(centre)).numpy()
    assert_near_file(exported(path, x, tmp_path, precision=precision), path, x, share)


def test_fp16_keeps_in_fp32_what_would_overflow_on_a_gpu(tmp_path):
    body = "h = MatMul(x, a) big = Mul(h, k) huge = Mul(big, big) r = Sqrt(huge) y = MatMul(r, b)"
    path = onnx_file(tmp_path, body, k=300)
    bundle = exported(path, rows(64, 8), tmp_path, precision="fp16")
    assert_near_file(bundle, path, rows(64, 8), 0.002)
    graph = onnx.shape_inference.infer_shapes(onnx.load(tmp_path / "bundle/model.onnx")).graph
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    by_operator = {node.op_type: types.get(node.input[0]) for node in graph.node}
    assert by_operator["Sqrt"] == onnx.TensorProto.FLOAT
    assert by_operator["MatMul"] == onnx.TensorProto.FLOAT16


def test_fp16_is_judged_with_the_rounding_that_a_cpu_skips(tmp_path):
    body = "h = MatMul(x, a) up = Add(h, k) down = Sub(up, k) y = MatMul(down, b)"
    with pytest.raises(ExportError, match="error over spread"):
        exported(onnx_file(tmp_path, body, k=4096), rows(64, 8), tmp_path, precision="fp16")


BRANCH = """h = MatMul(x, a)
    n = Size(h) zero = Constant <value = int64 {0}> () on = Greater(n, zero)
    r = If <then_branch = t () => (float[batch,8] p) { p = Tanh(h) },
            else_branch = e () => (float[batch,8] q) { q = Neg(h) }> (on)
    y = MatMul(r, b)"""
OLD = "h = MatMul(x, a) r = Tanh(h) d = Dropout <ratio = 0.3> (r) y = MatMul(d, b)"


@pytest.mark.parametrize("precision", LOWER)
@pytest.mark.parametrize(("body", "opset"), [(BRANCH, 17), (OLD, 9)], ids=["branch", "old"])
def test_foreign_files_with_branches_or_an_old_opset(tmp_path, precision, body, opset):
    path, x = onnx_file(tmp_path, body, opset), rows(128, 8)
    assert_near_file(exported(path, x, tmp_path, precision=precision), path, x, 0.03)


@pytest.mark.parametrize("precision", LOWER)
@pytest.mark.parametrize("limit", [1000, 20_000])
def test_weights_in_a_file_of_their_own(tmp_path, monkeypatch, precision, limit):
    monkeypatch.setattr(editing, "INLINE_BYTES", limit)
    body = "h = MatMul(x, wide) d = Dropout <ratio = 0.3> (h) y = MatMul(d, narrow)"
    path = onnx_file(tmp_path, body, 9, wide=rows(8, 384), narrow=rows(384, 8))
    bundle = exported(path, rows(128, 8), tmp_path, precision=precision)
    assert_near_file(bundle, path, rows(128, 8), 0.03)
    assert ("model.onnx.data" in bundle.manifest.files) == (limit < 20_000)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(50, 32), nn.Linear(32, 4)
        self.layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)

    def forward(self, ids, padding):
        hidden = self.layer(self.embed(ids), src_key_padding_mask=padding)
        return {"logits": self.head(hidden[:, 0]), "tokens": (~padding).sum(1)}


@pytest.mark.parametrize("precision", LOWER)
def test_a_masked_transformer_at_another_length(tmp_path, precision):
    ids = torch.randint(50, (128, 12), generator=torch.Generator().manual_seed(0))
    padding = torch.arange(12) > 3 + ids[:, :1] % 8
    specs = ["ids:int64[batch,length]", "padding:bool[batch,length]"]
    model = Encoder().eval()
    bundle = exported(model, (ids, padding), tmp_path, inputs=specs, precision=precision)
    short = ids[:, :7], padding[:, :7]
    wanted, found = model(*short), bundle.predict(short)
    np.testing.assert_array_equal(found["tokens"], wanted["tokens"])
    np.testing.assert_allclose(found["logits"], wanted["logits"].detach(), atol=0.05)
    assert bundle.uncertainty(short)["logits"].variance.min() > 0


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.integers(0, 60), min_size=1, max_size=120))
def test_no_row_is_both_calibrated_on_and_held_out(values):
    manifest = Manifest(
        inputs=(TensorSpec(name="x", dtype="int64", shape=("batch", 1)),), outputs=()
    )
    examples = split_examples({"x": np.array(values)[:, None]}, manifest)
    seen, judged = (
        {int(value) for batch in side for value in batch["x"].flat}
        for side in (examples.calibration, examples.judged)
    )
    assert seen | judged == set(values)
    assert examples.held_out == (len(set(values)) >= 8) == seen.isdisjoint(judged)


@pytest.mark.parametrize(
    ("fields", "wanted", "found", "size"),
    [
        ({"task": "classification", "activation": "softmax"}, [[0.7, 0.3]], [[0.6, 0.4]], 0.1),
        ({"task": "classification", "activation": "sigmoid"}, [[0.7]], [[0.6]], 0.1),
        ({"task": "multilabel", "activation": "sigmoid"}, [[0.6, 0, 0]], [[0.4, 0, 0]], 0.2),
        ({"task": "regression"}, [[1e6, 1], [-1e6, -1]], [[1e6, 1.5], [-1e6, -0.5]], 0.5),
        ({}, [[1], [-1], [-np.inf]], [[1], [-1], [-np.inf]], 0),
        ({}, [[1], [-1]], [[1], [np.nan]], np.nan),
    ],
)
def test_the_size_of_a_change(fields, wanted, found, size):
    shape = ("batch", len(wanted[0]))
    output = Output(name="y", dtype="float32", shape=shape, class_axis=1, activated=True, **fields)
    sides = ([{"y": np.array(side, np.float32)}] for side in (found, wanted))
    change = prediction_changes(*sides, [output], 0.05)[0]
    assert change.size == pytest.approx(size, rel=1e-5, nan_ok=True)
    assert change.acceptable == (size == 0)
