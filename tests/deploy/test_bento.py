import shutil
import sys
from pathlib import Path

import pytest
from deploying import (
    CLEAN,
    assert_serves,
    copy_of_checkout,
    free_port,
    run,
    running,
    wait_until_ready,
)


@pytest.fixture(scope="module")
def bento(bundles, tmp_path_factory):
    """The Bento's folder, and the environment that names its store. Its checkout is gone."""
    folder = tmp_path_factory.mktemp("bento")
    checkout = copy_of_checkout(folder / "checkout")
    shutil.copytree(bundles, checkout / "bundles")
    (checkout / ".env").write_text("DROPSERVE_API_KEY=private")
    environment = CLEAN | {"BENTOML_HOME": str(folder / "home")}
    run(sys.executable, "-P", "-m", "bentoml", "build", cwd=checkout, env=environment)
    shutil.rmtree(checkout)
    (built,) = folder.glob("home/bentos/dropserve/*/bento.yaml")
    return built.parent, environment


def assert_bento_serves(python, environment, mlp, folder):
    port = free_port()
    command = ["serve", "dropserve:latest", "--host", "127.0.0.1", "--port", port]
    with running(python, "-m", "bentoml", *command, cwd=folder, env=environment) as server:
        wait_until_ready(server, url := f"http://127.0.0.1:{port}")
        assert_serves(url, mlp, model="mlp")


def test_bentoml_build_gives_a_bento_that_serves(bento, mlp, tmp_path):
    path, environment = bento
    assert "torch" not in (path / "env/python/requirements.txt").read_text()
    assert not {".env", "tests", "docs"} & {entry.name for entry in (path / "src").iterdir()}
    assert_bento_serves(sys.executable, environment, mlp, tmp_path)


@pytest.mark.slow(seconds=120)
def test_the_bento_serves_from_its_own_requirements_and_source(bento, mlp, scratch):
    path, environment = bento
    # Only what the Bento's Dockerfile has copied by the time that it installs the package.
    copied = (path / "env/docker/Dockerfile").read_text().partition("--no-deps ./src")[0]
    (scratch / "src").mkdir()
    for entry in (path / "src").iterdir():
        if f" ./src/{entry.name} " in copied:
            (shutil.copytree if entry.is_dir() else shutil.copy)(
                entry, scratch / "src" / entry.name
            )
    run(sys.executable, "-m", "venv", scratch / "venv")
    python = Path(scratch, "venv/bin/python")
    run(python, "-m", "pip", "install", "-r", path / "env/python/requirements.txt")
    run(python, "-m", "pip", "install", "--no-deps", scratch / "src")
    assert "No module named 'torch'" in run(python, "-c", "import torch", status=1)
    assert_bento_serves(python, environment, mlp, scratch)
