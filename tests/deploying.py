"""Helpers for the tests of images, proxies, manifests and installs."""

import os
import shutil
import signal
import socket
import subprocess
import tomllib
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest
import yaml
from serving import assert_close, eventually, rows

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
COMPOSE = yaml.safe_load((ROOT / "docker-compose.yml").read_text())
# Nothing of the checkout or of its owner's settings may reach a new environment.
CLEAN = {
    name: value
    for name, value in os.environ.items()
    if not name.startswith(("PYTHON", "DROPSERVE", "COMPOSE", "BENTOML", "VIRTUAL_ENV"))
} | {"BENTOML_DO_NOT_TRACK": "True"}


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not on the PATH.")


def run(*command, status=0, **options):
    done = subprocess.run(command, capture_output=True, text=True, **{"env": CLEAN, **options})
    assert done.returncode == status, done.stdout + done.stderr
    return done.stderr if status else done.stdout


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def running(*command, **options):
    """A process, which is killed afterwards with all its children."""
    command, options = [*map(str, command)], {"env": CLEAN, **options}
    with subprocess.Popen(command, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            # BentoML's workers leave the process group.
            alive = process.poll() is None
            children = psutil.Process(process.pid).children(recursive=True) if alive else []
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            for child in children:
                with suppress(psutil.NoSuchProcess):
                    child.kill()


def wait_until_ready(process, url, **options):
    def ready():
        assert process.poll() is None, f"{process.args[0]} has ended."
        with suppress(httpx.TransportError):
            return httpx.get(f"{url}/readyz", trust_env=False, **options).is_success

    eventually(ready, 180)


def assert_serves(url, loaded, count=3, **fields):
    """Both routes give the answers of the loaded bundle."""
    x = rows(count)
    body = {"inputs": x.tolist(), **fields}
    plain, sampled = (
        httpx.post(f"{url}/{route}", json=body, timeout=120, trust_env=False).raise_for_status()
        for route in ("predict", "uncertainty")
    )
    assert_close(plain.json()["outputs"]["output"], loaded.predict(x)["output"])
    variance = sampled.json()["outputs"]["output"]["variance"]
    assert_close(variance, loaded.uncertainty(x)["output"].variance)
    assert np.max(variance) > 0


def copy_of_checkout(folder):
    """What git would commit now."""
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    return folder
