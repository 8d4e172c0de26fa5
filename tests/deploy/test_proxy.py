"""Two replicas behind nginx on loopback, with dnsmasq in the place of Docker's DNS."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack

import httpx
import pytest
from deploying import ROOT, assert_serves, free_port, program, running, wait_until_ready
from serving import eventually

from dropserve.cli.local_server import COMMAND

pytestmark = pytest.mark.slow

HOSTS = ("127.0.0.2", "127.0.0.3")


def start_proxy(stack, folder, replica_port):
    """deploy/nginx.conf with only its addresses and its folder changed."""
    nginx, dnsmasq, dns_port, port = program("nginx"), program("dnsmasq"), free_port(), free_port()
    config = (ROOT / "deploy/nginx.conf").read_text()
    for old, new in {
        "/tmp/": f"{folder}/",
        "resolver 127.0.0.11": f"resolver 127.0.0.1:{dns_port}",
        "replicas:3000": f"replicas:{replica_port}",
        "listen 8080": f"listen 127.0.0.1:{port}",
    }.items():
        assert old in config
        config = config.replace(old, new)
    (folder / "nginx.conf").write_text(config)
    alone = ["--no-daemon", "--no-resolv", "--no-hosts", f"--conf-file={os.devnull}"]
    bound = ["--bind-interfaces", "--listen-address=127.0.0.1", f"--port={dns_port}"]
    records = [f"--host-record=replicas,{host}" for host in HOSTS]
    stack.enter_context(running(dnsmasq, *alone, *bound, *records))
    # Root's workers would otherwise become a user who cannot enter the folder.
    settings = "daemon off;" + " user root;" * (os.geteuid() == 0)
    command = [nginx, "-e", "stderr", "-c", folder / "nginx.conf", "-g", settings]
    return stack.enter_context(running(*command)), f"http://127.0.0.1:{port}"


def test_no_request_is_lost_when_a_replica_is_killed(bundles, mlp, tmp_path):
    port = free_port()

    def start_replica(host):
        options = ["--host", host, "--port", port, "--threads", 1, "--device", "cpu"]
        replica = stack.enter_context(running(*COMMAND, "serve", bundles / "mlp", *options))
        wait_until_ready(replica, f"http://{host}:{port}")
        return replica

    def has_served(host):
        metrics = httpx.get(f"http://{host}:{port}/metrics", trust_env=False).text
        return "dropserve_requests_total{" in metrics

    # The replicas end first, so that no thread is left waiting on one.
    with ThreadPoolExecutor(8) as pool, ExitStack() as stack:
        proxy, url = start_proxy(stack, tmp_path, port)
        victim, survivor = map(start_replica, HOSTS)
        wait_until_ready(proxy, url)
        eventually(lambda: assert_serves(url, mlp) or all(map(has_served, HOSTS)))

        # Stopping it first makes sure that it dies with requests in hand. These bodies are larger
        # than nginx's buffer.
        os.killpg(victim.pid, signal.SIGSTOP)
        calls = [pool.submit(assert_serves, url, mlp, 8000) for _ in range(4)]
        calls += [pool.submit(assert_serves, url, mlp) for _ in range(200)]
        assert wait(calls, timeout=10).not_done
        os.killpg(victim.pid, signal.SIGKILL)
        for call in calls:
            call.result()

        start_replica(HOSTS[0])
        eventually(lambda: assert_serves(url, mlp) or has_served(HOSTS[0]))
        survivor.terminate()
        for _ in range(50):
            assert_serves(url, mlp)


def test_the_proxy_refuses_in_json(tmp_path):
    with ExitStack() as stack:
        _, url = start_proxy(stack, tmp_path, free_port())
        transport = httpx.HTTPTransport(retries=6)
        http = stack.enter_context(httpx.Client(base_url=url, transport=transport, trust_env=False))
        for size, status, cause in [(2, 503, "No replica"), ((64 << 20) + 1, 413, "limit")]:
            reply = http.post("/predict", content=bytes(size))
            assert reply.status_code == status
            assert cause in reply.json()["error"]
