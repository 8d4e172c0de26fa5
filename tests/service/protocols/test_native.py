import gzip
import json
import pickle
import zlib

import bentoml
import numpy as np
import pytest
from serving import LABELS, assert_close, rows

X = rows(3)
ROW = X[0].tolist()
PAIR = {"ids": [[1, 2, 3], [4, 5, 6]], "gain": [1.0, 4.0]}


@pytest.mark.parametrize("inputs", [X.tolist(), {"x": X.tolist()}])
def test_predict_equals_python_and_names_the_version(server, model, inputs):
    reply = server.post("/predict", model="mlp", inputs=inputs).json()
    assert_close(reply["outputs"]["output"], model("mlp").predict(X)["output"])
    assert (reply["model"], reply["version"]) == ("mlp", model("mlp").version)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"samples": 64, "seed": 2**64 - 1},
        {"return_samples": True},
        {"samples": 256, "tolerance": 0.01},
        {"fields": ["entropy"]},
    ],
)
def test_uncertainty_equals_python(server, model, options):
    reply = server.post("/uncertainty", model="mlp", inputs=X.tolist(), **options).json()
    expected = model("mlp").uncertainty(X, **options)["output"].arrays()
    assert reply["outputs"]["output"].keys() == expected.keys()
    for field, values in expected.items():
        assert_close(reply["outputs"]["output"][field], values)
    assert (reply["samples"], reply["seed"]) == (options.get("samples", 32), options.get("seed", 0))


def test_options_may_come_in_the_query(server):
    reply = server.post("/uncertainty?model=mlp&samples=16&top=1", inputs=[ROW]).json()
    assert reply["samples"] == 16
    assert reply["outputs"]["output"]["label"][0][0] in LABELS


def test_bentoml_client_calls_both_apis(server, model):
    with bentoml.SyncHTTPClient(server.url) as client:
        plain = client.predict(X, model="mlp")
        sampled = client.uncertainty(inputs=X, model="mlp", samples=16, seed=3)
        named = client.predict(inputs=PAIR, model="pair")
        with pytest.raises(bentoml.exceptions.BentoMLException, match="has shape"):
            client.predict(X[:, :2], model="mlp")
    assert_close(plain["outputs"]["output"], model("mlp").predict(X)["output"])
    expected = model("mlp").uncertainty(X, 16, 3)["output"]
    assert_close(sampled["outputs"]["output"]["variance"], expected.variance)
    assert named["outputs"]["root"] == [1, 2]


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({"y": [ROW]}, "unknown input 'y'"),
        (ROW, "has shape [8]"),
        ([ROW[:3]], "has shape [1, 3]"),
        ([], "has shape [0]"),
        ([ROW, ROW[:3]], "not a rectangular array"),
        ([ROW[:7], [*ROW, 1.0]], "not a rectangular array"),
        ([[*ROW[1:], "1"]], "holds text"),
        ([[*ROW[1:], True]], "holds booleans"),
        ([[*ROW[1:], None]], "holds nulls"),
        ([[*ROW[1:], float("nan")]], "holds NaN"),
        ([[*ROW[1:], float("-inf")]], "holds NaN or infinity"),
        ([[*ROW[1:], 1e39]], "cannot represent"),
        ([[0] * 100_000 + ["a" * 1_000_000]], "holds text"),
        ("text", "holds text"),
        (None, "no inputs"),
    ],
)
@pytest.mark.parametrize("route", ["/predict", "/uncertainty"])
def test_a_wrong_input_is_named_with_what_was_expected(server, route, inputs, cause):
    reply = server.http.post(route, content=json.dumps({"model": "mlp", "inputs": inputs}))
    assert reply.status_code == 400
    assert cause in reply.json()["error"]
    assert "x:float32[batch,8]" in reply.json()["error"]


@pytest.mark.parametrize("value", [1.5, 2**63, -(2**63) - 1, 2**70, -1, 20])
def test_no_integer_is_truncated_wrapped_or_overflowed(server, value):
    reply = server.post("/predict", model="pair", inputs={"ids": [[1, value]], "gain": [1]})
    assert reply.status_code == 400
    assert "'ids'" in reply.json()["error"]


@pytest.mark.parametrize(
    ("route", "fields", "status", "cause"),
    [
        ("/predict", {"samples": 8}, 400, "Unknown option 'samples'"),
        ("/uncertainty", {"sample": 8}, 400, "Unknown option 'sample'"),
        ("/uncertainty?sample=8", {}, 400, "Unknown option 'sample'"),
        ("/uncertainty?seed=1", {"seed": 2}, 400, "given twice"),
        ("/uncertainty", {"samples": 10**9}, 400, "samples must be"),
        ("/uncertainty", {"samples": "8"}, 400, "samples must be"),
        ("/uncertainty", {"seed": -1}, 400, "seed must be"),
        ("/uncertainty", {"fields": [["mean"]]}, 400, "fields must"),
        ("/uncertainty", {"model": "centred"}, 400, "Nothing can be sampled"),
        ("/predict", {"model": "centred", "top": 1}, 400, "needs probabilities"),
        ("/predict", {"top": 0}, 400, "top must be"),
        ("/predict", {"truncate": 1}, 400, "truncate must be"),
        ("/predict", {"model": None}, 400, "mlp, pair"),
        ("/predict", {"model": "nope"}, 404, "mlp, pair"),
    ],
)
def test_a_wrong_option_is_an_error(server, route, fields, status, cause):
    reply = server.post(route, **{"model": "mlp", "inputs": [ROW], **fields})
    assert reply.status_code == status
    assert cause in reply.json()["error"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"inputs": [[1,', "not valid JSON"),
        (b"\xff\xfe\xfd", "not valid JSON"),
        (b"[1]", "JSON object"),
        (b'{"model": "mlp", "inputs": ' + b"[" * 100_000, "nested too deeply"),
        (b'{"model": "mlp", "inputs": ' + b"[" * 500 + b"]" * 500 + b"}", "rectangular"),
        (b'{"model": "mlp", "inputs": {"\\ud800": 1}}', "unknown input"),
    ],
)
def test_a_broken_body_is_a_400(server, body, cause):
    reply = server.http.post("/predict", content=body)
    assert reply.status_code == 400
    assert cause in reply.json()["error"]


@pytest.mark.parametrize(
    ("name", "compress"), [("gzip", gzip.compress), ("deflate", zlib.compress)]
)
def test_a_compressed_body_is_read_whole_or_not_at_all(server, name, compress):
    body = compress(json.dumps({"model": "mlp", "inputs": [ROW]}).encode())

    def status(content, encoding=name):
        headers = {"Content-Encoding": encoding}
        return server.http.post("/predict", content=content, headers=headers).status_code

    assert status(body) == 200
    assert [status(body[:-3]), status(body + b"x"), status(b"{}")] == [400] * 3
    assert status(body, "br") == 415


def test_an_output_that_is_not_finite_is_its_row_s_error(server):
    reply = server.post("/predict", model="pair", inputs={"ids": [[1], [1]], "gain": [-1, 9]})
    assert reply.status_code == 400
    assert "row 1 of 2 holds NaN or infinity, in 'root'" in reply.json()["error"]


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize("path", ["/predict", "/predict%0A", "/predict/", "/v2/models/mlp/infer"])
def test_nothing_is_unpickled(server, tmp_path, path):
    headers = {"Content-Type": "application/vnd.bentoml+pickle"}
    reply = server.http.post(path, content=pickle.dumps(Touch(tmp_path / "x")), headers=headers)
    assert reply.status_code in (404, 415)
    assert not (tmp_path / "x").exists()


def test_the_log_holds_no_input(server):
    server.post("/predict", model="mlp", inputs={"secret": [[424242]]})
    server.post("/predict?secret=1", model="lookup", inputs=[[424242.0] * 8])
    server.post("/predict", model="lookup", inputs=[[424242.0] * 8])
    log = server.log.read_text()
    assert "secret" not in log
    assert "424242" not in log


def test_metrics_count_requests_samples_and_uncertainty(server, model):
    def figures():
        return np.array(
            [
                server.metric("requests_total", model="mlp", route="uncertainty", status="200"),
                server.metric("errors_total", model="mlp", status="400"),
                server.metric("samples_total", model="mlp"),
                server.metric("batch_rows_sum", model="mlp", kind="uncertainty"),
                server.metric("queue_seconds_count", model="mlp"),
                server.metric("compute_seconds_count", model="mlp"),
                server.metric("variance_count", model="mlp", output="output"),
                server.metric("entropy_sum", model="mlp", output="output"),
            ]
        )

    before = figures()
    server.outputs("/uncertainty", model="mlp", inputs=X.tolist(), samples=16)
    server.post("/predict", model="mlp", inputs=[1])
    entropy = model("mlp").uncertainty(X, 16)["output"].entropy.sum()
    assert_close(figures() - before, [1, 1, 48, 3, 1, 1, 3, entropy])


def test_no_metric_takes_a_label_from_the_caller(server):
    server.http.get("/made-up")
    server.post("/v2/models/made-up/infer")
    server.post("/predict", model="made-up")
    assert "made-up" not in server.http.get("/metrics").text
