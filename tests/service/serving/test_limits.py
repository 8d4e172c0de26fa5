import gzip
import os
from contextlib import ExitStack

import pytest
from serving import ENDLESS, eventually, rows, serving

from dropserve import DeviceError, UncertaintyUnavailableError
from dropserve.service.errors import as_refusal

MIB = 1 << 20
ONE = {"inputs": rows(1).tolist()}
KEY = "s3cret-key"


@pytest.fixture(scope="module")
def strict(bundle):
    limits = "--max-body-mib 1 --max-rows 100 --max-samples 1000 --max-reply-values 5000"
    with serving(bundle("mlp"), *limits.split(), "--max-queue=3", "--max-queue-mib=1") as server:
        yield server


def stalled(server, declared, sent):
    connection = server.connect()
    head = f"POST /predict HTTP/1.1\r\nHost: x\r\nContent-Length: {declared}\r\n\r\n"
    connection.sendall(head.encode() + b" " * sent)
    return connection


def test_a_declared_body_past_the_limit_is_refused_unread(strict):
    with stalled(strict, 10**12, 0) as connection:
        assert connection.recv(4096).startswith(b"HTTP/1.1 413")


@pytest.mark.parametrize("form", ["whole", "chunked", "compressed"])
def test_a_body_past_the_limit_is_a_413(strict, form):
    content = {
        "whole": bytes(MIB + 1),
        "chunked": (bytes(MIB // 4) for _ in range(8)),
        "compressed": gzip.compress(bytes(50 * MIB), 1),
    }[form]
    headers = {"Content-Encoding": "gzip"} if form == "compressed" else {}
    reply = strict.http.post("/predict", content=content, headers=headers)
    assert reply.status_code == 413
    assert "1 MiB" in reply.json()["error"]


def test_rows_samples_and_replies_have_limits(strict):
    assert strict.post("/predict", inputs=rows(100).tolist()).status_code == 200
    assert strict.post("/predict", inputs=rows(101).tolist()).status_code == 413
    assert strict.post("/uncertainty", **ONE, samples=1000, return_samples=True).status_code == 200
    assert strict.post("/uncertainty", **ONE, samples=1001).status_code == 400
    reply = strict.post("/uncertainty", inputs=rows(2).tolist(), samples=1000, return_samples=True)
    assert reply.status_code == 413


def test_a_flood_of_empty_lists_is_refused_unparsed(server):
    reply = server.http.post("/predict", content=b'{"inputs": [' + b"[]," * 5_000_000)
    assert reply.status_code == 413


def test_headers_have_a_limit(strict):
    with strict.connect() as connection:
        connection.sendall(b"POST /predict HTTP/1.1\r\nX-Long: " + b"a" * (65 << 10))
        assert connection.recv(4096).startswith(b"HTTP/1.1 400")


@pytest.mark.parametrize(("sent", "cause"), [(1, "3 requests"), (MIB - 10, "1 MiB")])
def test_a_full_worker_says_when_to_retry_and_recovers(strict, sent, cause):
    def refusal_after_one_more():
        stack.enter_context(stalled(strict, MIB, sent))
        reply = strict.post("/predict", **ONE)
        return cause in reply.text and reply

    with ExitStack() as stack:
        reply = eventually(refusal_after_one_more, seconds=10)
        assert (reply.status_code, reply.headers["Retry-After"]) == (503, "1")
        assert strict.http.get("/livez").status_code == 200
    eventually(lambda: strict.post("/predict", **ONE).status_code == 200)


def test_time_is_limited_for_the_body_and_for_the_work(bundle):
    with serving(bundle("mlp"), "--max-seconds", "2") as server:
        with stalled(server, 10, 1) as connection:
            assert server.post("/uncertainty", **ENDLESS).status_code == 504
            assert connection.recv(4096).startswith(b"HTTP/1.1 408")
        assert server.post("/uncertainty", **ONE).status_code == 200


def test_a_v2_caller_may_set_a_shorter_time(server):
    inputs = [{"name": "x", "shape": [4096, 8], "datatype": "FP32", "data": ENDLESS["inputs"]}]
    parameters = {"samples": ENDLESS["samples"], "timeout": 500_000}
    reply = server.post("/v2/models/mlp/infer", inputs=inputs, parameters=parameters)
    assert "0.5 s" in reply.json()["error"]


def test_a_key_guards_all_but_the_probes_and_swagger(bundle):
    with serving(bundle("mlp"), env=os.environ | {"DROPSERVE_API_KEY": KEY}) as server:
        for path in ("/livez", "/readyz", "/v2/health/ready", "/", "/docs.json"):
            assert server.http.get(path).status_code == 200
        for path in ("/metrics", "/v2/models/mlp", "/schema.json", "/livez/x"):
            assert server.http.get(path).status_code == 401
        for path in ("/predict", "/uncertainty", "/v2/models/mlp/infer"):
            assert server.post(path, **ONE).status_code == 401
        for headers, status in [
            ({"Authorization": f"Bearer {KEY}"}, 200),
            ({"X-API-Key": KEY}, 200),
            ({"Authorization": f"Bearer {KEY}x"}, 401),
            ({"Authorization": "Bearer é".encode()}, 401),
        ]:
            assert server.http.post("/predict", json=ONE, headers=headers).status_code == status
        assert KEY not in server.log.read_text()


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (UncertaintyUnavailableError("LayerDrop at /home/me/work/net.py:41 is unsampled."), 400),
        (UncertaintyUnavailableError(r"LayerDrop at C:\home\me\net.py:41 is unsampled."), 400),
        (DeviceError("/home/me/cuda.cc failed"), 503),
        (KeyError("/home/me/input"), 500),
    ],
)
def test_neither_replies_nor_logs_quote_a_path_from_an_error(caplog, error, status):
    refusal = as_refusal(error)
    assert refusal.status == status
    assert "home" not in str(refusal) + caplog.text
