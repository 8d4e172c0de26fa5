"""Start each server on loopback, pinned to one core. Peers get an environment of their own."""

import json
import os
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from dropserve.cli.local_server import COMMAND

HERE = Path(__file__).resolve().parent
BUILD = HERE.parents[1] / "build"
SERVER_CORE, CLIENT_CORE = sorted(os.sched_getaffinity(0))[:2]
REQUIREMENTS = {
    "bentoml": ["bentoml==1.4.40"],
    # Without the two floors, pip does not find a set of versions that agree.
    "mlserver": [
        "mlserver==1.7.0",
        "uvloop==0.21.0",
        "opentelemetry-instrumentation-fastapi>=0.60b0",
        "opentelemetry-instrumentation-grpc>=0.60b0",
    ],
    "pytriton": ["nvidia-pytriton==0.7.0"],
}
# The latest Python on which a peer installs, where that is not ours.
PYTHONS = {"mlserver": "3.12", "pytriton": "3.12"}


def install(peer):
    """The `bin` folder of the peer's environment, which is made on first use."""
    import onnxruntime

    folder = BUILD / "peers" / peer
    if not (folder / "installed").exists():
        packages = [*REQUIREMENTS[peer], f"onnxruntime=={onnxruntime.__version__}"]
        python = PYTHONS.get(peer, sys.executable)
        make = [
            sys.executable,
            "-m",
            "uv",
            "venv",
            "--quiet",
            "--clear",
            "--seed",
            "--python",
            python,
        ]
        # pyenv's shims answer only for the version that it is told of.
        subprocess.run([*make, folder], check=True, env=os.environ | {"PYENV_VERSION": python})
        subprocess.run([folder / "bin" / "pip", "install", "--quiet", *packages], check=True)
        (folder / "installed").touch()
    return folder / "bin"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def dropserve(bundle, batching, port, scratch):
    options = ["--port", str(port), "--threads", "1", "--device", "cpu"]
    return [*COMMAND, "serve", f"model={bundle}", *options], "/readyz"


def bentoml(bundle, batching, port, scratch):
    options = ["--working-dir", HERE, "--host", "127.0.0.1", "--port", str(port)]
    return [install("bentoml") / "bentoml", "serve", "peer_bentoml:Peer", *options], "/readyz"


def mlserver(bundle, batching, port, scratch):
    ports = {"http_port": port, "grpc_port": free_port(), "metrics_port": free_port()}
    settings = {"host": "127.0.0.1", "parallel_workers": 0, "debug": False, **ports}
    model = {
        "name": "model",
        "implementation": "peer_mlserver.Peer",
        "parameters": {"uri": str(bundle / "model.onnx")},
        **({"max_batch_size": 32, "max_batch_time": 0.002} if batching else {}),
    }
    (scratch / "settings.json").write_text(json.dumps(settings))
    (scratch / "model-settings.json").write_text(json.dumps(model))
    return [install("mlserver") / "mlserver", "start", scratch], "/v2/models/model/ready"


def pytriton(bundle, batching, port, scratch):
    command = [install("pytriton") / "python", HERE / "peer_pytriton.py", str(port)]
    return command, "/v2/models/model/ready"


@contextmanager
def running(server, bundle, batching):
    """Yield the server's URL once it is ready. `server` is one of the four functions above."""
    port = free_port()
    with tempfile.TemporaryDirectory() as scratch, open(Path(scratch, "log"), "w+") as log:
        command, probe = server(bundle, batching, port, Path(scratch))
        environment = os.environ | {
            "GRAPH": str(bundle / "model.onnx"),
            "BATCHING": "on" if batching else "off",
            "PYTHONPATH": str(HERE),
            "BENTOML_HOME": scratch,
            "BENTOML_DO_NOT_TRACK": "True",
            "ORT_DISABLE_TELEMETRY": "1",
            "PYTRITON_HOME": scratch,
            "LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR"),
        }
        process = subprocess.Popen(
            ["taskset", "--cpu-list", str(SERVER_CORE), *command],
            cwd=scratch,
            env=environment,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            url = f"http://127.0.0.1:{port}"
            if not _becomes_ready(url + probe, process):
                log.seek(0)
                raise SystemExit(f"{server.__name__} did not start:\n{log.read()[-3000:]}")
            yield url
        finally:
            process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _becomes_ready(url, process):
    deadline = time.monotonic() + 120
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if httpx.get(url, trust_env=False).is_success:
                return True
        time.sleep(0.2)
    return False
