"""One half of `stress.py`: requests that cost far more than their size suggests.

One worker with the default limits takes each case, and then all of them at once. Its data is
capped, so that a fault ends in an error here and not in the system killing something else.
"""

import io
import json
import multiprocessing
import resource
import socket
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import httpx
import numpy as np
import psutil
from PIL import Image
from tritonclient.http import InferenceServerClient, InferInput

import dropserve
from dropserve.cli.local_server import local_server
from dropserve.service.handler import KEPT_SECONDS

GOAL_MIB, CAP_MIB, LEFT_MIB, REFUSAL_SECONDS = 2048, 4096, 256, 0.1
SOURCES = {
    "lraspp": ["torchvision:lraspp_mobilenet_v3_large", "--random-weights"],
    "text": ["hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english"],
}


def export_all(folder):
    import torch
    from torch import nn

    from dropserve.cli.main import main
    from dropserve.export import export_model

    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.head = nn.Embedding(100, 64), nn.Linear(64, 3)
            self.layer = nn.TransformerEncoderLayer(64, 8, 128, batch_first=True)

        def forward(self, ids):
            return self.head(self.layer(self.table(ids)).mean(1))

    ids, pixels = torch.ones(2, 12, dtype=torch.int64), torch.rand(2, 3, 32, 32)
    export_model(Attention(), ids, folder / "attention", inputs=["ids:int64[batch,tokens]"])
    layers = nn.Conv2d(3, 16, 3, 2, 1), nn.Dropout2d(0.2), nn.ConvTranspose2d(16, 21, 2, 2)
    meaning = {"task": "classification", "class_axis": 1}
    shape = "input:float32[batch,3,height,width]"
    export_model(nn.Sequential(*layers), pixels, folder / "map", inputs=[shape], **meaning)
    for name, source in SOURCES.items():
        assert main(["export", *source, "-o", str(folder / name)]) == 0


def status_mib(pid, field):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) >> 10


def watch(pid):
    """Cap the process, and give a function that reads and resets its peak above the present."""
    cap, idle = (status_mib(pid, "VmData") + CAP_MIB) << 20, status_mib(pid, "VmRSS")
    resource.prlimit(pid, resource.RLIMIT_DATA, (cap, cap))

    def peak():
        highest = status_mib(pid, "VmHWM")
        Path(f"/proc/{pid}/clear_refs").write_text("5")
        return highest - idle

    peak()
    return peak


def native(path, model, inputs, **options):
    body = json.dumps({"model": model, "inputs": inputs, **options}, separators=(",", ":"))
    return httpx.Request("POST", path, content=body)


def images(count, size, mode="RGB", **options):
    Image.new(mode, size, "red").save(file := io.BytesIO(), "PNG")
    files = [("inputs", file.getvalue())] * count
    return httpx.Request("POST", "/predict", data={"model": "lraspp", **options}, files=files)


def pixels(side, **parameters):
    x = np.ones((1, 3, side, side), np.float32)
    tensor = InferInput("input", list(x.shape), "FP32").set_data_from_numpy(x)
    body, split = InferenceServerClient.generate_request_body([tensor], parameters=parameters)
    headers = {"Inference-Header-Content-Length": str(split)}
    return httpx.Request("POST", "/v2/models/map/infer", content=body, headers=headers)


def cases():
    """By name: the request, the status that it should get alone, and whether its headers tell."""
    tokens = partial(native, model="attention")
    return {
        "4 PNGs of 59x1": (images(4, (59, 1)), 413, True),
        "512 PNGs of 59x1": (images(512, (59, 1)), 413, True),
        "a PNG of 79 million pixels": (images(1, (8900, 8900), "RGBA", top="1"), 200, False),
        "5 maps of 520x520 as JSON": (images(5, (520, 520)), 200, False),
        "6,000 tokens": (tokens("/predict", inputs=[[1] * 6000]), 413, True),
        "6,000 tokens, sampled": (tokens("/uncertainty", inputs=[[1] * 6000]), 413, True),
        "2 rows of 3,600 tokens": (tokens("/predict", inputs=[[1] * 3600] * 2), 200, False),
        "1,800 tokens, sampled": (
            tokens("/uncertainty", inputs=[[1] * 1800], samples=2),
            200,
            False,
        ),
        "64 MiB of JSON": (tokens("/predict", inputs=[[1] * 33_000_000]), 413, False),
        "entropy of 21x1280x1280": (pixels(1280, samples=4, fields="entropy"), 200, False),
        "a text of 1 MB": (native("/predict", "text", ["a," * 499_000], truncate=True), 200, False),
    }


def send(url, request):
    given = {"content": request.read(), "headers": request.headers}
    with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
        began = time.monotonic()
        with client.stream("POST", request.url.path, **given) as reply:
            for _ in reply.iter_raw():
                pass
    return reply.status_code, time.monotonic() - began


def leave_unread(url, stack, count):
    """Ask for replies of 49 MiB, and read only their first bytes."""
    request, address = pixels(782), httpx.URL(url)
    fields = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
    message = f"POST {request.url.path} HTTP/1.1\r\nHost: x\r\n{fields}\r\n".encode()
    for _ in range(count):
        connection = stack.enter_context(socket.create_connection((address.host, address.port)))
        connection.sendall(message + request.read())
        yield int(connection.recv(12)[-3:])


def in_python(bundle):
    model = dropserve.load(bundle, "cpu", threads=1)
    sentences = [" ".join(["film"] * (5 + index % 48)) for index in range(872)]
    model.predict(sentences[:1])
    peak = watch(psutil.Process().pid)
    model.predict(sentences)
    return peak()


def costly_requests(folder, workers_of):
    """Print each case's peak memory, and give the faults."""
    faults, requests = [], cases()

    def report(name, statuses, allowed, mib, note=""):
        print(
            f"{mib:6,} MiB  {name}: {', '.join(map(str, sorted(set(statuses))))}{note}", flush=True
        )
        faults.extend([f"MEMORY OF {name}"] * (mib > GOAL_MIB))
        faults.extend([f"STATUS OF {name}"] * (not allowed.issuperset(statuses)))

    names = "attention", "map", *SOURCES
    with local_server(*(folder / n for n in names), "--threads", "1", "--device", "cpu") as server:
        (worker,), ask = workers_of(server), partial(send, server.url)
        peak, idle = watch(worker.pid), status_mib(worker.pid, "VmRSS")
        for name, (request, expected, quick) in requests.items():
            status, seconds = ask(request)
            report(name, [status], {expected}, peak(), f" in {seconds:.2f} s" * quick)
            faults += [f"SLOW REFUSAL OF {name}"] * (quick and seconds > REFUSAL_SECONDS)
        with ExitStack() as stack, ThreadPoolExecutor(2 * len(requests)) as pool:
            statuses = list(leave_unread(server.url, stack, 50))
            report("50 unread replies of 49 MiB", statuses, {200, 503}, peak())
            mix = [request for request, *_ in requests.values()] * 2
            allowed = {200, 413, 503, 504}
            report("all twice, beside those", [s for s, _ in pool.map(ask, mix)], allowed, peak())
            stack.close()
            report("all twice", [s for s, _ in pool.map(ask, mix)], allowed, peak())
        time.sleep(KEPT_SECONDS + 3)
        print(f"{(left := status_mib(worker.pid, 'VmRSS') - idle):6,} MiB  are left afterwards")
        faults += ["MEMORY KEPT"] * (left > LEFT_MIB)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        report(
            "872 sentences in Python", [], set(), pool.submit(in_python, folder / "text").result()
        )
    return faults
