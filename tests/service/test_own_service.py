"""A team's own `service.py`, run by BentoML's own commands."""

import asyncio
import os
import subprocess
import sys

import bentoml
import httpx
import numpy as np
import pytest
from serving import assert_close, bentoml_serve, rows

from dropserve.service import create_service

X = rows(2)
SERVICE = """
from dropserve.service import create_service

service = create_service("pair:latest", name="team", threads=1)


class Stamp:
    def __init__(self, app):
        self.app = app

    async def __call__(self, scope, receive, send):
        async def stamped(message):
            if message["type"] == "http.response.start":
                message["headers"].append((b"x-team", b"yes"))
            await send(message)

        await self.app(scope, receive, stamped)


service.add_asgi_middleware(Stamp)
"""


def test_a_bento_is_built_from_the_model_store_and_serves(bundle, model, tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "service.py").write_text(SERVICE)
    home = {"BENTOML_HOME": str(tmp_path / "home"), "BENTOML_DO_NOT_TRACK": "True"}
    where = {"cwd": project, "env": os.environ | home}
    (project / "bentofile.yaml").write_text("service: service:service\npython: {lock_packages: no}")
    save = f"import dropserve.service as s; s.save_bundle({str(bundle('pair'))!r})"
    subprocess.run([sys.executable, "-c", save], check=True, **where)
    subprocess.run([sys.executable, "-m", "bentoml", "build"], check=True, **where)

    inputs = {"ids": np.array([[1, 2, 3]]), "gain": np.array([4.0])}
    with (
        bentoml_serve("team:latest", where) as (url, _),
        bentoml.SyncHTTPClient(url, timeout=90) as client,
    ):
        reply = client.uncertainty(inputs=inputs, samples=16)
        assert httpx.post(f"{url}/predict", trust_env=False).headers["x-team"] == "yes"
        assert "dropserve_samples_total" in httpx.get(f"{url}/metrics", trust_env=False).text
    expected = model("pair").uncertainty(inputs, 16)["tokens"]
    assert_close(reply["outputs"]["tokens"]["variance"], expected.variance)


def test_its_apis_can_be_called_in_process(bundle, model):
    async def call():
        with pytest.raises(bentoml.exceptions.BentoMLException, match="has shape"):
            await instance.predict(inputs=X[0])
        return await instance.predict(inputs=X)

    instance = create_service({"renamed": bundle("mlp")})()
    reply = asyncio.run(call())
    instance.unload()
    assert reply["model"] == "renamed"
    assert_close(reply["outputs"]["output"], model("mlp").predict(X)["output"])
