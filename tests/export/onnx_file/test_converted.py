"""Files as converters and training-mode exports write them."""

import numpy as np
import onnx
import pytest
import torch
from nets import assert_same_moments, exported, operators, rows, training_draws
from torch import nn

import dropserve
from dropserve import ExportError, StochasticModelError
from dropserve.export import export_model
from dropserve.export.onnx_file import masks

X = rows(3, 2, 4).numpy()
H = X.clip(0)
CONSTANTS = """float rate = {0.2}, float keep = {0.8}, float scale = {1.25}, float zero = {0},
    float one = {1}, int64[2] rest = {2,1}, int64[1] first = {0}, int64[2] ones = {1,1}"""
MASK = "k = GreaterOrEqual(u, rate) m = Cast <to = 1> (k) "
DRAW = "[site] u = RandomUniformLike(h) "
INVERTED = "s = Mul(h, scale) y = Mul(s, m)"
BATCH = "size = Shape(h) n = Gather(size, first) "
# For each: its nodes, the shape of one row's mask, and the mean of the mask.
SPELLINGS = {
    "tensorflow 2.3": (DRAW + MASK + INVERTED, (1, 2, 4), 1),
    "tensorflow 1": (
        DRAW + "a = Add(keep, u) m = Floor(a) s = Div(h, keep) y = Mul(m, s)",
        (1, 2, 4),
        1,
    ),
    "keras 3": (
        DRAW + "p = Sub(one, rate) k = Less(u, p) s = Div(h, p) y = Where(k, s, zero)",
        (1, 2, 4),
        1,
    ),
    "scaled afterwards": (
        DRAW + "k = Less(u, rate) d = Where(k, zero, h) y = Div(d, keep)",
        (1, 2, 4),
        1,
    ),
    "not inverted": (
        "[site] u = RandomUniformLike <low = -1.0, high = 5.0> (h)" + MASK + "y = Mul(h, m)",
        (1, 2, 4),
        0.8,
    ),
    "transposed": (
        "t = Transpose <perm = [0,2,1]> (h) [site] v = RandomUniformLike(t) "
        "u = Transpose <perm = [0,2,1]> (v)" + MASK + INVERTED,
        (1, 4, 2),
        1,
    ),
    "by channel": (
        BATCH + "c = Concat <axis = 0> (n, rest) z = ConstantOfShape(c) "
        "[site] u = RandomUniformLike(z)" + MASK + INVERTED,
        (1, 2, 1),
        1,
    ),
    "drop path": (
        BATCH + "c = Concat <axis = 0> (n, ones) z = Expand(keep, c) "
        "[site] b = Bernoulli(z) m = Div(b, keep) y = Mul(h, m)",
        (1, 1, 1),
        1,
    ),
}


def save(nodes, folder, shape="N,2,4", opset=15):
    text = f"""<ir_version: 8, opset_import: ["": {opset}]>
        g (float[{shape}] x) => (float[{shape}] y) <{CONSTANTS}> {{ h = Relu(x) {nodes} }}"""
    onnx.save(onnx.parser.parse_model(text), folder / "theirs.onnx")
    return folder / "theirs.onnx"


def assert_dropout(bundle, mean=1):
    estimate = bundle.uncertainty(X, samples=2048)["y"]
    assert [(site.name, site.noise.rate) for site in bundle.manifest.sampler.sites] == [
        ("site", 0.2)
    ]
    np.testing.assert_allclose(bundle.predict(X)["y"], H * mean, rtol=1e-6)
    np.testing.assert_allclose(estimate.mean, H * mean, rtol=0.02)
    np.testing.assert_allclose(estimate.variance, (H * mean) ** 2 / 4, rtol=0.06)


@pytest.mark.parametrize(("nodes", "shape", "mean"), SPELLINGS.values(), ids=SPELLINGS)
def test_a_spelled_dropout_becomes_a_site(nodes, shape, mean, tmp_path):
    bundle = exported(save(nodes, tmp_path), None, tmp_path, always_on=["*"])
    assert_dropout(bundle, mean)
    assert bundle.manifest.sampler.sites[0].shape == shape
    assert bundle.manifest.sampler.mode == "shared"
    left = [name for name in operators(tmp_path / "bundle/model.onnx") if name != "Identity"]
    assert left == ["Relu"] + ["Mul"] * (mean != 1)


@pytest.mark.parametrize("batch", [1, 2])
def test_a_draw_of_a_fixed_shape_at_an_old_opset(batch, tmp_path):
    nodes = f"""[site] u = RandomUniform <shape = [{batch},2,4]> ()
        l = Less(u, rate) k = Not(l) m = Cast <to = 1> (k) {INVERTED}"""
    path = save(nodes, tmp_path, f"{batch},2,4", opset=9)
    assert_dropout(exported(path, None, tmp_path, always_on="site"))


def test_an_axis_of_any_length(tmp_path):
    path = save(DRAW + MASK + INVERTED, tmp_path, "N,T,4")
    assert_dropout(exported(path, None, tmp_path, always_on="site"))


def test_one_mask_may_serve_several_products(tmp_path):
    nodes = DRAW + MASK + "a = Mul(h, m) b = Mul(m, x) y = Sub(a, b)"
    bundle = exported(save(nodes, tmp_path), None, tmp_path, always_on="*")
    variance = bundle.uncertainty(X, samples=2048)["y"].variance
    np.testing.assert_allclose(variance, (H - X) ** 2 * 0.16, rtol=0.06, atol=1e-9)


def test_it_is_refused_until_the_user_says_that_it_is_meant(tmp_path):
    path = save(DRAW + MASK + INVERTED, tmp_path)
    with pytest.raises(StochasticModelError, match=r"(?s)site +dropout, p=0.2.*--always-on"):
        export_model(path, None, tmp_path / "bundle")
    with pytest.raises(ExportError, match="--always-on other names no site"):
        export_model(path, None, tmp_path / "bundle", always_on="other")
    bundle = exported(path, None, tmp_path, strip="site")
    assert bundle.manifest.sampler is None
    np.testing.assert_array_equal(bundle.predict(X)["y"], H)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Mul(h, u)",
        "y = Add(h, u)",
        "k = Less(u, h) y = Cast <to = 1> (k)",
        MASK + "y = Add(h, m)",
        MASK + "y = Identity(m)",
        MASK + "y = Where(k, h, x)",
        MASK + "a = Add(m, one) y = Mul(h, a)",
        MASK + "n = Sub(one, m) a = Mul(h, m) b = Mul(x, n) y = Add(a, b)",
    ],
)
def test_a_draw_that_is_no_dropout_is_refused_even_when_meant(nodes, tmp_path):
    with pytest.raises(StochasticModelError, match="RandomUniformLike site is not dropout"):
        export_model(save(DRAW + nodes, tmp_path), None, tmp_path / "bundle", always_on="*")


def test_a_wrong_reading_does_not_pass(tmp_path, monkeypatch):
    monkeypatch.setattr(masks, "_cancel", lambda *_: True)
    path = save(DRAW + MASK + "s = Mul(h, keep) y = Mul(s, m)", tmp_path)
    with pytest.raises(ExportError, match="not what we read it as"):
        export_model(path, None, tmp_path / "bundle", always_on="*")


def in_training_mode(model, folder, opset):
    """This moves the model's statistics one step, and the file stores those."""
    torch.onnx.export(
        *(model, (rows(4, 8),), folder / "theirs.onnx"),
        **{"dynamo": False, "training": torch.onnx.TrainingMode.TRAINING, "opset_version": opset},
        **{"do_constant_folding": False, "input_names": ["x"], "output_names": ["output"]},
    )
    return folder / "theirs.onnx"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("opset", [12, 17])
def test_batch_normalisation_in_training_mode_is_frozen(opset, tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.3), nn.Linear(16, 3))
    model(rows(64, 8) * 3 + 2)
    report = export_model(in_training_mode(model, tmp_path, opset), None, tmp_path / "bundle")
    assert "frozen at its stored statistics: /1/BatchNormalization." in str(report)
    bundle, x = dropserve.load(report.path, "cpu", 1), rows(3, 8)
    assert bundle.manifest.batchable
    np.testing.assert_allclose(bundle.predict(x)["output"], model.eval()(x).detach(), atol=1e-5)
    assert_same_moments(bundle.uncertainty(x, 2048)["output"], training_draws(model, x))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("options", [{"track_running_stats": False}, {"momentum": 0}])
def test_batch_normalisation_without_stored_statistics_is_refused(options, tmp_path):
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16, **options))
    with pytest.raises(ExportError, match="stores no statistics"):
        export_model(in_training_mode(model, tmp_path, 17), None, tmp_path / "bundle")
