"""Helpers for the tests that talk to a real server."""

import socket
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from subprocess import Popen
from tempfile import NamedTemporaryFile

import httpx
import numpy as np
import psutil
from prometheus_client.parser import text_string_to_metric_families

from dropserve.cli.local_server import local_server

FEATURES = 8
LABELS = ["ant", "bee", "cat"]


def rows(count, seed=0):
    return np.random.default_rng(seed).normal(size=(count, FEATURES)).astype(np.float32)


# Minutes of work, so that it is certainly still running whenever a test looks.
ENDLESS = {"model": "mlp", "inputs": rows(4096).tolist(), "samples": 65_536}


def assert_close(found, expected):
    assert np.shape(found) == np.shape(expected)
    np.testing.assert_allclose(np.asarray(found, float), expected, rtol=1e-4, atol=1e-5)


def same(found, expected):
    """Whether parsed JSON, with arrays for its tensors, holds exactly what was sent."""
    if isinstance(found, np.ndarray):
        leaves = np.array(expected, object).ravel()
        return found.tolist() == expected and not any(type(leaf) is bool for leaf in leaves)
    if isinstance(found, dict):
        return list(found) == list(expected) and all(
            map(same, found.values(), expected.values(), strict=True)
        )
    if isinstance(found, list):
        return len(found) == len(expected) and all(map(same, found, expected, strict=True))
    return type(found) is type(expected) and found == expected


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "The condition never came true."
        time.sleep(0.05)
    return result


@dataclass
class Server:
    url: str
    process: Popen
    http: httpx.Client
    log: Path

    def post(self, path, **fields):
        return self.http.post(path, json=fields)

    def outputs(self, path, **fields):
        reply = self.post(path, **fields)
        assert reply.status_code == 200, reply.text
        return reply.json()["outputs"]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == f"dropserve_{name}" and labels.items() <= sample.labels.items()
        )

    def workers(self):
        children = psutil.Process(self.process.pid).children()
        living = [child for child in children if child.status() != psutil.STATUS_ZOMBIE]
        return [child for child in living if "spawn_main" in " ".join(child.cmdline())]

    def connect(self):
        address = httpx.URL(self.url)
        return socket.create_connection((address.host, address.port), timeout=60)

    def begin(self, path, **fields):
        """Send a request and leave it waiting. Closing the socket abandons it."""
        body = httpx.Request("POST", self.url, json=fields).content
        connection = self.connect()
        head = f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall(head.encode() + body)
        return connection


@contextmanager
def serving(*arguments, **popen):
    with (
        NamedTemporaryFile("w") as log,
        local_server(*arguments, "--threads", "1", stderr=log, **popen) as local,
        httpx.Client(base_url=local.url, timeout=60, trust_env=False) as http,
    ):
        yield Server(local.url, local.process, http, Path(log.name))


@contextmanager
def bentoml_serve(target, where):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [
        sys.executable,
        "-m",
        "bentoml",
        "serve",
        target,
        "--host=127.0.0.1",
        f"--port={port}",
    ]
    with Popen(command, **where) as process:
        try:
            yield f"http://127.0.0.1:{port}", process
        finally:
            process.terminate()


def run_examples(server):
    """Send every example of the OpenAPI description, and say how many there were."""
    count = 0
    for path, item in server.http.get("/docs.json").json()["paths"].items():
        if "post" in item:
            media = item["post"]["requestBody"]["content"]["application/json"]
            for example in media.get("examples", {"": {"value": media.get("example")}}).values():
                server.outputs(path, **example["value"])
                count += 1
    return count
