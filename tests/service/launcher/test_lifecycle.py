import os
import shutil
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import onnx
import psutil
import pytest
from serving import assert_close, eventually, rows, serving
from starlette.testclient import TestClient

from dropserve.cli.local_server import COMMAND
from dropserve.cli.main import main
from dropserve.runtime.bundle.folder import read_manifest, staged, write_manifest
from dropserve.runtime.engine.device import DeviceChoice
from dropserve.service import create_service, startup
from dropserve.service.serving import catalog

X = rows(2)


@pytest.fixture
def copy(bundle, tmp_path):
    return shutil.copytree(bundle("mlp"), tmp_path / "mlp")


def refusal(capsys, *arguments, port=0):
    assert main(["serve", "--port", str(port), *map(str, arguments)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    return line


def test_a_damaged_bundle_ends_the_command(copy, capsys):
    (copy / "sampler.onnx").write_bytes(b"")
    assert "sampler.onnx" in refusal(capsys, copy)
    assert "not a bundle" in refusal(capsys, copy / "nowhere")


def rewrite_plain(folder, change):
    graph = onnx.load(folder / "model.onnx")
    change(graph.graph)
    onnx.save(graph, folder / "model.onnx")
    write_manifest(folder, read_manifest(folder))


def test_a_random_graph_ends_the_command(copy, capsys):
    noise = onnx.helper.make_node("RandomNormalLike", ["x"], ["noise"])
    rewrite_plain(copy, lambda graph: graph.node.append(noise))
    assert "fails the stochastic-op check" in refusal(capsys, copy)


def test_a_graph_that_only_the_worker_finds_broken_ends_the_command(copy):
    rewrite_plain(copy, lambda graph: graph.initializer.pop())
    command = [*COMMAND, "serve", copy, "--port", "0"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (ended.returncode, ended.stdout) == (1, "")
    assert len(ended.stderr.splitlines()) == 1


def test_a_port_in_use_ends_the_command(bundle, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "in use" in refusal(capsys, bundle("mlp"), port=taken.getsockname()[1])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--host", "0.0.0.0"], "--allow-unauthenticated"),
        (["--api-key-file", os.devnull], "not empty"),
        (["--workers", "0"], "above zero"),
        (["--max-rows", "0"], "above zero"),
        (["--device", "tpu"], "Unknown device"),
    ],
)
def test_settings_that_cannot_work_end_the_command(bundle, capsys, arguments, cause):
    assert cause in refusal(capsys, bundle("mlp"), *arguments)


def test_two_bundles_cannot_share_a_name(bundle, copy, capsys):
    assert "NAME=DIR" in refusal(capsys, bundle("mlp"), copy)


def test_each_worker_gets_its_own_gpu(monkeypatch):
    monkeypatch.setattr(startup, "gpu_count", lambda: 2)
    auto, one = DeviceChoice(gpu_memory=3), DeviceChoice("cuda:1")
    assert startup.default_workers(auto) == 2
    assert [startup.worker_device(auto, i) for i in range(3)] == [
        DeviceChoice(f"cuda:{i}", 3) for i in (0, 1, 0)
    ]
    assert (startup.default_workers(one), startup.worker_device(one, 0)) == (1, one)


def test_ready_means_loaded_and_warmed(bundle, monkeypatch):
    go, load = threading.Event(), catalog.open_bundle
    monkeypatch.setattr(catalog, "open_bundle", lambda *arguments: go.wait(60) and load(*arguments))
    probes = ("/livez", "/v2/health/live", "/readyz", "/v2/health/ready", "/v2/models/mlp/ready")
    with TestClient(create_service(bundle("mlp")).to_asgi()) as client:
        assert [client.get(path).status_code for path in probes] == [200, 200, 503, 503, 503]
        threading.Timer(0.2, go.set).start()
        assert client.post("/predict", json={"inputs": X.tolist()}).status_code == 200
        assert [client.get(path).status_code for path in probes] == [200] * 5


def test_a_server_keeps_to_itself(copy, tmp_path):
    """No torch, no socket but loopback's, and no file written in the bundle or at home."""
    (home := tmp_path / "home").mkdir()
    before = {path: path.stat().st_mtime_ns for path in (copy, *copy.iterdir())}
    environment = os.environ | {"HOME": str(home)}
    with serving(f"renamed={copy}", "--no-uncertainty", env=environment) as server:
        assert server.post("/predict", inputs=X.tolist()).json()["model"] == "renamed"
        assert server.post("/uncertainty", inputs=X.tolist()).status_code == 404
        assert "/uncertainty" not in server.http.get("/docs.json").json()["paths"]
        assert "uncertainty" not in server.http.get("/schema.json").json()["paths"]
        reply = server.post("/v2/models/renamed/infer", parameters={"samples": 8})
        assert "--no-uncertainty" in reply.json()["error"]
        (worker,) = server.workers()
        assert worker.environ()["BENTOML_DO_NOT_TRACK"] == "True"
        for process in (worker, psutil.Process(server.process.pid)):
            assert not any("libtorch" in mapped.path for mapped in process.memory_maps())
            assert {one.laddr.ip for one in process.net_connections()} == {"127.0.0.1"}
    assert server.process.returncode == 0
    assert not any(home.iterdir())
    assert {path: path.stat().st_mtime_ns for path in (copy, *copy.iterdir())} == before


def replace(folder, source):
    with staged(folder) as new:
        shutil.copytree(source, new, dirs_exist_ok=True)


def test_a_replacement_fails_no_request_and_a_bad_one_changes_nothing(bundle, model, copy):
    expected = {model(name).version: model(name).predict(X)["output"] for name in ("mlp", "other")}
    new, stop = model("other").version, threading.Event()

    def version():
        reply = server.post("/predict", inputs=X.tolist()).raise_for_status().json()
        assert_close(reply["outputs"]["output"], expected[reply["version"]])
        return reply["version"]

    def keep_asking():
        while not stop.is_set():
            version()

    with serving(copy) as server, ThreadPoolExecutor(3) as pool:
        callers = [pool.submit(keep_asking) for _ in range(3)]
        try:
            replace(copy, bundle("other"))
            eventually(lambda: version() == new)
            spares = Path(server.workers()[0].environ()["PROMETHEUS_MULTIPROC_DIR"], "spares")
            manifest = (copy / "manifest.json").read_bytes()
            eventually(lambda: manifest in map(Path.read_bytes, spares.glob("mlp/manifest.json")))
            (copy / "model.onnx").write_bytes(b"broken")
            eventually(lambda: server.metric("reloads_total", outcome="refused"))
        finally:
            stop.set()
        for caller in callers:
            caller.result()
        assert version() == new
        assert "Refused the replacement of mlp" in server.log.read_text()

        # Even a worker that starts now, with only the broken bundle on disk, serves the good one.
        (worker,) = server.workers()
        worker.kill()
        eventually(lambda: not worker.is_running())
        assert version() == new
        shutil.copytree(bundle("mlp"), copy, dirs_exist_ok=True)
        eventually(lambda: version() == model("mlp").version)


def test_a_killed_worker_returns_and_a_killed_supervisor_leaves_none(bundle):
    with serving(bundle("mlp"), "--workers", "2") as server:
        first, second = server.workers()
        first.kill()
        eventually(lambda: not first.is_running() and len(server.workers()) == 2)
        second.kill()
        eventually(lambda: not second.is_running())
        server.outputs("/predict", inputs=X.tolist())
        workers = server.workers()
        scratch = workers[0].environ()["PROMETHEUS_MULTIPROC_DIR"]
        server.process.kill()
        eventually(lambda: is_refused(server))
        shutil.rmtree(scratch, ignore_errors=True)


def is_refused(server):
    try:
        server.connect().close()
    except ConnectionError:
        return True
    return False


def test_sigterm_finishes_accepted_requests_and_takes_no_more(bundle, model):
    body = httpx.Request("POST", "/", json={"inputs": X.tolist(), "samples": 4096}).content
    with serving(bundle("mlp")) as server, server.connect() as connection:
        head = f"POST /uncertainty HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n"
        connection.sendall(f"{head}Expect: 100-continue\r\n\r\n".encode())
        assert connection.recv(4096).startswith(b"HTTP/1.1 100")
        server.process.terminate()
        eventually(lambda: is_refused(server))
        connection.sendall(body)
        head, _, reply = connection.makefile("rb").read().partition(b"\r\n\r\n")
        assert server.process.wait(60) == 0
    assert head.startswith(b"HTTP/1.1 200")
    mean = httpx.Response(200, content=reply).json()["outputs"]["output"]["mean"]
    assert_close(mean, model("mlp").uncertainty(X, 4096)["output"].mean)
