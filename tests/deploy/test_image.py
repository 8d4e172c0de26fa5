"""The Dockerfile's own steps, run in a folder in place of a container."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from deploying import (
    CLEAN,
    COMPOSE,
    ROOT,
    assert_serves,
    free_port,
    run,
    running,
    wait_until_ready,
)

pytestmark = pytest.mark.slow(seconds=120)


def build(folder, service):
    """Install into `folder`, which stands for /opt. Returns the entry point."""
    allowed = [line[1:] for line in (ROOT / ".dockerignore").read_text().split() if line[0] == "!"]
    environment = CLEAN | COMPOSE["services"][service]["build"]["args"]
    environment["PATH"] = f"{Path(sys.executable).parent}:{CLEAN['PATH']}"
    source = folder / "src"
    for line in (ROOT / "deploy/Dockerfile").read_text().splitlines():
        instruction, _, rest = line.replace("/opt/", f"{folder}/").partition(" ")
        if instruction == "COPY":
            for name in allowed if rest == ". ./" else rest.split()[:-1]:
                (source / name).parent.mkdir(parents=True, exist_ok=True)
                copy = shutil.copytree if (ROOT / name).is_dir() else shutil.copy
                copy(ROOT / name, source / name)
        elif instruction == "RUN":
            run("sh", "-c", rest, cwd=source, env=environment)
        elif instruction == "ENTRYPOINT":
            entry = json.loads(rest)
    return entry


@pytest.mark.parametrize("service", ["cpu", "gpu"])
def test_the_image_serves_without_torch(scratch, bundles, mlp, service):
    entry = build(scratch, service)
    listed = json.loads(run(scratch / "venv/bin/pip", "list", "--format=json"))
    installed = {package["name"].lower().replace("_", "-") for package in listed}
    assert not installed & {"torch", "torchvision", "timm", "transformers"}
    assert ({"nvidia-cudnn-cu13", "nvidia-cublas"} <= installed) == (service == "gpu")

    port = free_port()
    command = [{"/bundles": bundles, "0.0.0.0": "127.0.0.1"}.get(word, word) for word in entry]
    where = {"cwd": scratch / "src", "env": CLEAN | {"PATH": f"{scratch}/venv/bin:{CLEAN['PATH']}"}}
    with running(*command, "--device", "cpu", "--port", port, **where) as replica:
        wait_until_ready(replica, url := f"http://127.0.0.1:{port}")
        assert_serves(url, mlp, model="mlp")
    run(scratch / "venv/bin/dropserve", "check", bundles / "mlp")
