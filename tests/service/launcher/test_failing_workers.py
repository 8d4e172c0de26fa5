"""Workers that lose their device or cannot load, under either launcher."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
from serving import ENDLESS, bentoml_serve, eventually, rows, serving
from starlette.testclient import TestClient

from dropserve.errors import DeviceLostError
from dropserve.runtime.model import Model
from dropserve.service import create_service
from dropserve.service.serving import catalog

GOOD, FATAL = {"inputs": rows(2).tolist()}, {"inputs": rows(13).tolist()}
PROBES = ("/livez", "/readyz", "/v2/health/live", "/v2/health/ready")
# Every process imports this as it starts. Thirteen rows lose the device for good.
FAULTS = """
import os
from dropserve.errors import DeviceError, DeviceLostError
from dropserve.runtime.model import Model

run, init, lost = Model._run, Model.__init__, []

def failing_run(self, arrays, *more, **options):
    if lost or len(arrays["x"]) == 13:
        lost.append(True)
        raise DeviceLostError("An illegal memory access was encountered.")
    return run(self, arrays, *more, **options)

def failing_init(self, *more, **options):
    if os.path.exists(os.environ["NO_CARD"]):
        raise DeviceError("The card is gone.")
    init(self, *more, **options)

Model._run, Model.__init__ = failing_run, failing_init
"""


@pytest.fixture
def faulty(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FAULTS)
    path = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    home = {"BENTOML_HOME": str(tmp_path / "home"), "BENTOML_DO_NOT_TRACK": "True"}
    return os.environ | home | {"PYTHONPATH": path, "NO_CARD": str(tmp_path / "no-card")}


def lose(*_, **__):
    raise DeviceLostError("Gone.")


def test_a_lost_device_fails_the_probes_and_every_request(bundle, monkeypatch):
    service = create_service(bundle("mlp"))
    with TestClient(service.to_asgi()) as http, ThreadPoolExecutor(2) as pool:
        assert http.post("/predict", json=GOOD).status_code == 200
        held = [pool.submit(http.post, "/uncertainty", json=ENDLESS | {"seed": s}) for s in (0, 1)]
        eventually(lambda: len(service.handler._load.exchanges) == 2 or held[1].done())
        with monkeypatch.context() as patch:
            patch.setattr(Model, "_run", lose)
            replies = [http.post("/predict", json=GOOD), *(one.result() for one in held)]
        replies.append(http.post("/predict", json=GOOD))
        assert [(r.status_code, r.headers["retry-after"]) for r in replies] == [(503, "1")] * 4
        assert [http.get(path).status_code for path in PROBES] == [503] * 4


def test_a_device_that_is_lost_in_a_reload_ends_the_serving(bundle, monkeypatch, tmp_path):
    copy = shutil.copytree(bundle("mlp"), tmp_path / "mlp")
    with TestClient(create_service(copy).to_asgi()) as http:
        assert http.post("/predict", json=GOOD).status_code == 200
        monkeypatch.setattr(catalog, "open_bundle", lose)
        (copy / "manifest.json").touch()
        eventually(lambda: http.get("/livez").status_code == 503)
        assert "lost its device" in http.post("/predict", json=GOOD).json()["error"]


def test_the_command_replaces_a_worker_that_lost_its_device(bundle, faulty):
    with serving(bundle("mlp"), env=faulty) as server:
        (worker,) = server.workers()
        with server.begin("/uncertainty", **ENDLESS) as held:
            assert server.post("/predict", **FATAL).status_code == 503
            assert held.recv(4096).startswith(b"HTTP/1.1 503")
        eventually(lambda: not worker.is_running())
        server.outputs("/predict", **GOOD)
        # Nothing else is logged, by us or by a library.
        lost, replaced = [s for s in server.log.read_text().splitlines() if " INFO " not in s]
        assert "illegal memory access" in lost
        assert "Another worker starts now" in replaced


def test_a_worker_that_cannot_return_is_retried_while_the_others_serve(bundle, faulty, tmp_path):
    def answers():
        reply = httpx.post(f"{server.url}/predict", json=GOOD, trust_env=False, timeout=60)
        return reply.raise_for_status()

    with serving(bundle("mlp"), "--workers", "2", env=faulty) as server:
        first, second = server.workers()
        (tmp_path / "no-card").touch()
        first.kill()
        eventually(lambda: not first.is_running())
        last = "The card is gone. Another worker starts in 2 s."
        eventually(lambda: answers() and last in server.log.read_text())
        (tmp_path / "no-card").unlink()
        second.kill()
        eventually(lambda: not second.is_running() and len(server.workers()) == 2)
        answers()


@pytest.mark.parametrize("container", [False, True])
def test_bentoml_s_launcher_gets_a_new_worker_or_ends(bundle, faulty, tmp_path, container):
    def status(body):
        try:
            return httpx.post(f"{url}/predict", json=body, trust_env=False, timeout=90).status_code
        except httpx.TransportError:
            return None

    (tmp_path / "service.py").write_text(
        "from pathlib import Path\nfrom dropserve.service import create_service\n"
        f"service = create_service(Path({str(bundle('mlp'))!r}), threads=1)"
    )
    environment = faulty | ({"BENTOML_CONTAINERIZED": "true"} if container else {})
    with bentoml_serve("service:service", {"cwd": tmp_path, "env": environment}) as (url, launcher):
        eventually(lambda: status(GOOD) == 200)
        (worker,) = psutil.Process(launcher.pid).children()
        assert status(FATAL) == 503
        eventually(lambda: not worker.is_running())
        eventually(lambda: launcher.poll() is not None if container else status(GOOD) == 200)
