from contextlib import closing

import numpy as np
import pytest
from serving import LABELS, assert_close, rows
from tritonclient.http import InferenceServerClient, InferInput, InferRequestedOutput
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

X = rows(3)


@pytest.fixture
def client(server):
    with closing(InferenceServerClient(server.url.removeprefix("http://"))) as client:
        yield client


def tensor(name, array, binary=True):
    spec = InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
    return spec.set_data_from_numpy(array, binary)


def test_health_and_metadata(client, model):
    version = model("pair").version
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("pair", version)
    assert not client.is_model_ready("pair", "0")
    assert not client.is_model_ready("nope")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    metadata = client.get_model_metadata("pair")
    assert metadata["versions"] == [version]
    assert metadata["inputs"][0] == {"name": "ids", "datatype": "INT64", "shape": [-1, -1]}
    assert metadata["outputs"][0] == {"name": "tokens", "datatype": "FP32", "shape": [-1, -1, 4]}
    assert client.get_model_config("mlp")["input"][0]["dims"] == [-1, 8]
    assert "mlp" in [entry["name"] for entry in client.get_model_repository_index()]


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("binary", [True, False])
def test_inference_equals_python(client, model, binary, dtype, compression):
    result = client.infer(
        "mlp",
        [tensor("x", X.astype(dtype), binary)],
        model_version=model("mlp").version,
        request_id="é1",
        timeout=30_000_000,
        priority=1,
        request_compression_algorithm=compression,
        response_compression_algorithm=compression,
    )
    assert_close(result.as_numpy("output"), model("mlp").predict(X)["output"])
    assert result.get_response()["id"] == "é1"
    assert result.get_response()["model_version"] == model("mlp").version


def test_binary_and_json_tensors_mix_and_outputs_are_chosen(client, model):
    ids, gain = np.array([[1, 2, 3]], np.int32), np.array([4], np.float32)
    inputs = [tensor("gain", gain, False), tensor("ids", ids)]
    wanted = [InferRequestedOutput("root", binary_data=False), InferRequestedOutput("tokens")]
    result = client.infer("pair", inputs, outputs=wanted)
    assert result.get_output("root")["data"] == [2]
    assert_close(result.as_numpy("tokens"), model("pair").predict((ids, gain))["tokens"])
    assert client.infer("pair", inputs, outputs=wanted[:1]).as_numpy("tokens") is None


def test_samples_asks_for_uncertainty(client, model):
    options = {"samples": 16, "seed": 5, "return_samples": True}
    result = client.infer("mlp", [tensor("x", X)], parameters=options)
    for field, expected in model("mlp").uncertainty(X, **options)["output"].arrays().items():
        assert_close(result.as_numpy(f"output.{field}"), expected)
    assert result.get_response()["parameters"] == {"samples": 16, "seed": 5}

    wanted = [InferRequestedOutput("output.variance")]
    options = {"samples": 16, "fields": "mean, variance"}
    reply = client.infer("mlp", [tensor("x", X)], outputs=wanted, parameters=options).get_response()
    assert [output["name"] for output in reply["outputs"]] == ["output.variance"]


def test_labels_come_as_top_or_as_tritons_classes(client, model):
    logits = model("mlp").predict(X)["output"][0]
    best = logits.argmax()
    top = client.infer("mlp", [tensor("x", X)], parameters={"top": 2})
    assert top.as_numpy("output.label")[0, 0].decode() == LABELS[best]
    wanted = [InferRequestedOutput("output", class_count=2)]
    classes = client.infer("mlp", [tensor("x", X)], outputs=wanted).as_numpy("output")
    value, index, label = classes[0, 0].decode().split(":")
    assert classes.shape == (3, 2)
    assert (int(index), label) == (best, LABELS[best])
    assert_close(float(value), logits[best])


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ({"model_name": "nope"}, "404", "no model 'nope'"),
        ({"model_version": "0"}, "404", "version"),
        ({"inputs": [tensor("y", X)]}, "400", "unknown input 'y'"),
        ({"inputs": [tensor("x", X), tensor("x", X)]}, "400", "given twice"),
        ({"inputs": [tensor("x", X * np.nan)]}, "400", "'x' holds NaN"),
        ({"inputs": [tensor("x", X > 0)]}, "400", "'x' holds booleans"),
        ({"inputs": [tensor("x", np.array([b"a"], object))]}, "400", "'x' holds text"),
        ({"outputs": [InferRequestedOutput("nope")]}, "400", "Unknown output 'nope'"),
        ({"outputs": [InferRequestedOutput("output.mean")]}, "400", "Unknown output"),
        ({"parameters": {"sample": 8}}, "400", "Unknown parameter 'sample'"),
        ({"parameters": {"seed": 8}}, "400", "needs samples"),
        ({"sequence_id": 1}, "400", "Unknown parameter"),
    ],
)
def test_errors_reach_the_client_with_their_cause(client, arguments, status, cause):
    with pytest.raises(InferenceServerException, match=cause) as raised:
        client.infer(**{"model_name": "mlp", "inputs": [tensor("x", X)], **arguments})
    assert raised.value.status() == status


def test_json_data_may_be_nested_but_must_fit_its_shape_and_datatype(server):
    def status(data, datatype="FP32"):
        inputs = [{"name": "x", "shape": [3, 8], "datatype": datatype, "data": data}]
        return server.post("/v2/models/mlp/infer", inputs=inputs).status_code

    assert status(X.tolist()) == status([7] * 24, "INT8") == 200
    assert status(X.T.tolist()) == status([1.0] * 23) == 400
    assert status([300] * 24, "INT8") == status([0.5] * 24, "INT32") == 400
    assert status([1e6] * 24, "FP16") == 400


@pytest.mark.parametrize("length", ["-1", "999", "x", "9" * 5000])
def test_a_wrong_header_length_is_a_400(server, length):
    headers = {"Inference-Header-Content-Length": length}
    reply = server.http.post("/v2/models/mlp/infer", content=b"{}", headers=headers)
    assert reply.status_code == 400


def test_the_requests_of_mlserver_s_codecs_are_read(server, model):
    def infer(name, *inputs, kind):
        body = {"parameters": {"content_type": kind}, "inputs": inputs}
        return server.post(f"/v2/models/{name}/infer", **body)

    def entry(name, array):
        shape = [*array.shape, 1][:2]
        datatype, data = np_to_triton_dtype(array.dtype), array.ravel().tolist()
        return {"name": name, "shape": shape, "datatype": datatype, "data": data}

    whole = entry("input-0", X) | {"parameters": {"content_type": "np"}}
    found = infer("mlp", whole, kind="np").json()["outputs"][0]["data"]
    assert_close(found, model("mlp").predict(X)["output"].ravel())
    columns = entry("ids", np.array([[1], [2]])), entry("gain", np.float32([4, 9]))
    assert_close(infer("pair", *columns, kind="pd").json()["outputs"][1]["data"], [2, 3])
    assert "content_type must be" in infer("mlp", whole, kind="datetime").json()["error"]
