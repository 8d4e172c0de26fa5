import json
import os
import re
import shutil
import sys
from pathlib import Path

import httpx
import pytest
from deploying import (
    CLEAN,
    COMPOSE,
    ROOT,
    assert_serves,
    free_port,
    program,
    run,
    running,
    wait_until_ready,
)

from dropserve.service import Limits

SERVICES = COMPOSE["services"]
SERVE_FOLDER = ("sh", ROOT / "deploy/serve-folder")


def test_nothing_runs_as_root_or_is_published_beyond_loopback():
    assert all(int(service["user"].partition(":")[0]) > 0 for service in SERVICES.values())
    ports = [port for service in SERVICES.values() for port in service.get("ports", ())]
    assert {port.partition(":")[0] for port in ports} == {"127.0.0.1"}


def test_the_proxy_and_the_grace_period_allow_what_the_service_allows():
    proxy = (ROOT / "deploy/nginx.conf").read_text()
    assert f"client_max_body_size {Limits().body_mib}m;" in proxy
    assert int(re.search(r"proxy_read_timeout (\d+)s", proxy)[1]) > Limits().seconds
    assert int(SERVICES["gpu"]["stop_grace_period"].removesuffix("s")) > Limits().seconds


def test_a_replica_serves_each_bundle_of_its_folder_and_passes_its_health_check(bundles, mlp):
    port, cpu = free_port(), SERVICES["cpu"]
    url, path = f"http://127.0.0.1:{port}", f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    health = [part.replace("3000", str(port)) for part in cpu["healthcheck"]["test"][2:]]
    command = [*SERVE_FOLDER, bundles, *cpu["command"], "--port", port]
    run(sys.executable, *health, status=1)
    with running(*command, env=CLEAN | {"PATH": path}) as replica:
        wait_until_ready(replica, url)
        run(sys.executable, *health)
        index = httpx.post(f"{url}/v2/repository/index", trust_env=False).json()
        assert {model["name"] for model in index} == {"mlp", "lr=0.1 copy"}
        assert_serves(url, mlp, model="mlp")
        replica.terminate()
        assert replica.wait(60) == 0


def test_a_folder_without_bundles_is_named(tmp_path):
    assert f"{tmp_path} holds no bundle" in run(*SERVE_FOLDER, tmp_path, "--port", "0", status=1)


def configured(*profiles, **settings):
    options = [f"--profile={profile}" for profile in profiles]
    command = [program("docker-compose"), "--env-file", os.devnull, *options, "config"]
    return json.loads(run(*command, "--format=json", cwd=ROOT, env=CLEAN | settings))["services"]


@pytest.mark.slow
def test_compose_reserves_a_gpu_by_default():
    services = configured()
    assert services.keys() == {"gpu", "proxy"}
    (device,) = services["gpu"]["deploy"]["resources"]["reservations"]["devices"]
    assert device == {"driver": "nvidia", "count": 1, "capabilities": ["gpu"]}
    assert services["gpu"]["volumes"][0]["source"] == str(ROOT / "bundles")


@pytest.mark.slow
def test_compose_takes_its_profiles_and_settings():
    settings = {"REPLICAS": "3", "PORT": "8000", "BUNDLES": "/models", "DROPSERVE_API_KEY": "k"}
    services = configured("cpu", "prometheus", **settings)
    assert services.keys() == {"cpu", "proxy", "prometheus"}
    cpu = services["cpu"]
    assert cpu["deploy"]["replicas"] == 3
    assert not cpu["deploy"].get("resources")
    assert cpu["environment"] == {"DROPSERVE_API_KEY": "k"}
    assert cpu["volumes"][0]["source"] == "/models"
    assert services["proxy"]["ports"][0]["published"] == "8000"


@pytest.mark.slow
def test_prometheus_accepts_its_configuration(tmp_path):
    (tmp_path / "api-key").write_text("none")
    config = shutil.copy(ROOT / "deploy/prometheus.yml", tmp_path)
    assert "SUCCESS" in run(program("promtool"), "check", "config", config)
