"""Someone else's ONNX file: its Dropout nodes leave the plain graph and become the sites."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from nets import exported, operators, rows

from dropserve import ExportError, StochasticModelError
from dropserve.export import export_model

GRAPHS = {
    "training mode": """<ir_version: 8, opset_import: ["": 17]>
        g (float[N,2,T] x) => (float[N,2,T] y) <float p = {0.25}, bool on = {1}> {
            r = Relu(x) [drop] y = Dropout(r, p, on) }""",
    "old, with a fixed batch": """<ir_version: 4, opset_import: ["": 9]>
        g (float[1,2,4] x) => (float[1,2,4] y) <int64[2] flat = {1,8}, int64[3] back = {1,2,4}> {
            r = Relu(x) f = Reshape(r, flat) [drop] d, mask = Dropout <ratio = 0.25> (f)
            y = Reshape(d, back) }""",
}


def save(text, folder):
    onnx.save(onnx.parser.parse_model(text), folder / "theirs.onnx")
    return folder / "theirs.onnx"


@pytest.mark.parametrize("text", GRAPHS.values(), ids=GRAPHS)
def test_dropout_nodes_become_sites(text, tmp_path):
    bundle = exported(save(text, tmp_path), None, tmp_path)
    x = rows(3, 2, 4).numpy()
    assert "Dropout" not in operators(tmp_path / "bundle/model.onnx")
    assert [site.name for site in bundle.manifest.sampler.sites] == ["drop"]
    np.testing.assert_array_equal(bundle.predict(x)["y"], x.clip(0))
    np.testing.assert_allclose(bundle.uncertainty(x)["y"].variance, x.clip(0) ** 2 / 3, 1e-5)


def test_another_random_operator_is_refused(tmp_path):
    text = """<ir_version: 8, opset_import: ["": 17]>
        g (float[N,2] x) => (float[N,2] y) { y = RandomNormalLike(x) }"""
    with pytest.raises(StochasticModelError, match="RandomNormalLike"):
        export_model(save(text, tmp_path), None, tmp_path / "bundle")


def test_a_batch_that_cannot_be_freed_is_refused(tmp_path):
    text = """<ir_version: 8, opset_import: ["": 17]>
        g (float[1,2] x) => (float[1,2] y) { y = Softmax <axis = 0> (x) }"""
    with pytest.raises(ExportError, match="does not match the original file"):
        export_model(save(text, tmp_path), None, tmp_path / "bundle")


def test_a_real_network_at_an_old_opset(tmp_path):
    path = Path(onnx.__file__).parent / "backend/test/data/light/light_squeezenet.onnx"
    report = export_model(path, None, tmp_path / "bundle")
    assert [site.noise.rate for site in report.sites] == [0.5]
