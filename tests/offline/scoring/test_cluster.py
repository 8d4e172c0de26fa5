"""`dropserve score --ray`, on a real cluster of two nodes."""

import os
import socket
import subprocess
import sys
import tempfile
import time

import numpy as np
import pytest
import ray_cluster
from scoring import classifier, features, pictures, run
from sourcing import picture

from dropserve.cli.local_server import COMMAND

ENVIRONMENT = os.environ | ray_cluster.ENVIRONMENT
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": ENVIRONMENT}
OPTIONS = "--samples", "8", "--batch-size", "64"


@pytest.fixture(scope="module")
def cluster():
    # Ray's sockets need a shorter path than pytest's folders have.
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        subprocess.Popen([sys.executable, ray_cluster.__file__, folder], **PIPES) as process,
    ):
        address = process.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        yield process, address


def start(folder, address, bundle=classifier, data="in.npz"):
    command = [*COMMAND, "score", bundle(), data, "-o", "ray.csv", "--ray", address]
    return subprocess.Popen([*command, *OPTIONS], cwd=folder, stderr=subprocess.PIPE, **PIPES)


@pytest.mark.slow
def test_a_bad_row_on_a_cluster_is_named(cluster, tmp_path):
    x = features(500)
    x[321] = np.inf
    np.savez(tmp_path / "in.npz", input=x)
    with start(tmp_path, cluster[1]) as scoring:
        assert "in.npz, row 322:" in scoring.communicate(timeout=300)[1]
    assert scoring.returncode == 1
    assert os.listdir(tmp_path) == ["in.npz"]


@pytest.mark.slow
def test_an_address_where_nothing_listens_is_refused(tmp_path):
    np.savez(tmp_path / "in.npz", input=features(5))
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with start(tmp_path, f"127.0.0.1:{deaf.getsockname()[1]}") as scoring:
            assert "Ray cannot be reached" in scoring.communicate(timeout=300)[1]


@pytest.mark.slow
def test_images_travel_to_the_actors(cluster, tmp_path):
    (images := tmp_path / "images").mkdir()
    for k in range(100):
        picture(8 + k, 8).save(images / f"{k}.png")
    assert run("score", pictures(), images, "-o", tmp_path / "one.csv", *OPTIONS) == 0
    with start(tmp_path, cluster[1], pictures, "images") as scoring:
        _, log = scoring.communicate(timeout=300)
    assert scoring.returncode == 0, log
    assert (tmp_path / "ray.csv").read_bytes() == (tmp_path / "one.csv").read_bytes()


@pytest.mark.slow
def test_a_node_killed_midway_changes_nothing_in_the_result(cluster, tmp_path):
    nodes, address = cluster
    np.savez(tmp_path / "in.npz", input=features(20_000), id=np.arange(20_000))
    assert (
        run("score", classifier(), tmp_path / "in.npz", "-o", tmp_path / "one.csv", *OPTIONS) == 0
    )
    expected = (tmp_path / "one.csv").read_bytes()

    with start(tmp_path, address) as scoring:
        try:
            while sum(p.stat().st_size for p in tmp_path.glob(".*/partial")) < len(expected) / 4:
                assert scoring.poll() is None, scoring.stderr.read()
                time.sleep(0.02)
            print("kill", file=nodes.stdin, flush=True)
            _, log = scoring.communicate(timeout=300)
        finally:
            scoring.kill()
    assert scoring.returncode == 0, log
    assert "A Ray worker was lost" in log
    assert (tmp_path / "ray.csv").read_bytes() == expected
