"""Ten times the load that a server sustains, with malformed requests, reloads and a killed worker.

    python benchmarks/serving/stress.py [--seconds 90] [--only overload|costly]

Every answer is compared with the bundle version that it names. The exit status is 1 on a wrong
answer, a hang, a 500, an unexplained lost connection, or memory that grows. Before that come the
cases of `costly.py`, none of which may take a worker more than 2 GiB above its idle size.
"""

import argparse
import asyncio
import gzip
import json
import os
import random
import shutil
import tempfile
import time
from collections import Counter
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp
import numpy as np
import psutil
import uvloop
from costly import costly_requests, export_all
from servers import CLIENT_CORE, SERVER_CORE
from tritonclient.http import InferenceServerClient, InferInput, InferResult

import dropserve
from dropserve.cli.local_server import local_server
from dropserve.runtime.bundle.folder import staged
from dropserve.service.startup import allow_many_connections

JSON_LENGTH = "Inference-Header-Content-Length"
V2 = "/v2/models/model/infer"
OVERLOAD, MALFORMED_SHARE = 10, 0.15
TIME_LIMIT, HANG_SECONDS = 10, 30
# The last quarter of the run may hold this much more than the second, in which queues are full.
FLAT = 1.05


@dataclass
class Request:
    path: str
    body: bytes
    headers: dict = field(default_factory=dict)
    # The right answer by bundle version. A malformed request has none.
    expected: dict | None = None

    def is_right(self, body, headers):
        if self.path == V2:
            result = InferResult.from_response_body(body, header_length=headers[JSON_LENGTH])
            version, found = result.get_response()["model_version"], result.as_numpy("output")
        else:
            reply = json.loads(body)
            version, found = reply["version"], reply["outputs"]["output"]
            found = found["mean"] if isinstance(found, dict) else found
        expected = self.expected[version]
        return np.shape(found) == expected.shape and np.allclose(found, expected, 1e-3, 1e-5)


def export_two(folder):
    import torch

    from dropserve.export import export_model
    from dropserve.models import ResNet

    for seed in (0, 1):
        torch.manual_seed(seed)
        # Slow enough that one Python process can offer ten times what it sustains.
        network = ResNet(widths=(64, 128), blocks=3)
        export_model(network, torch.rand(2, 1, 8, 8), folder / str(seed), task="classification")
    return [dropserve.load(folder / str(seed), "cpu", threads=1) for seed in (0, 1)]


def good_requests(models):
    generator = np.random.default_rng(0)
    for index in range(30):
        x, seed = generator.random((1 + index, 1, 8, 8), np.float32), index % 3
        plain = {model.version: model.predict(x)["output"] for model in models}
        means = {model.version: model.uncertainty(x, 64, seed)["output"].mean for model in models}
        yield Request("/predict", json.dumps({"inputs": x.tolist()}).encode(), {}, plain)
        tensor = InferInput("x", list(x.shape), "FP32").set_data_from_numpy(x)
        body, split = InferenceServerClient.generate_request_body([tensor])
        yield Request(V2, body, {JSON_LENGTH: str(split)}, plain)
        body = json.dumps({"inputs": x.tolist(), "samples": 64, "seed": seed}).encode()
        yield from [Request("/uncertainty", body, {}, means)] * 2


def malformed_requests(good):
    for request in good[:12]:
        for body in (
            request.body[:-3],
            request.body + b"x",
            request.body.replace(b"inputs", b"in"),
        ):
            yield Request(request.path, body, request.headers)
    row = np.ones((1, 1, 8, 8))
    for inputs in (row * np.nan, row * 1e300, row[0], row.astype(str), row > 0):
        yield Request("/predict", json.dumps({"inputs": inputs.tolist()}).encode())
    yield Request("/uncertainty", json.dumps({"inputs": row.tolist(), "samples": 10**9}).encode())
    yield Request("/predict", b"[" * 20_000)
    yield Request("/predict", gzip.compress(b"{}")[:-1], {"Content-Encoding": "gzip"})
    yield Request("/predict", b"x", {"Content-Type": "multipart/form-data; boundary=x"})
    yield Request(V2, b"{}", {JSON_LENGTH: "99"})


async def send(session, request):
    """The outcome, in a word or two. Those in capitals are faults."""
    try:
        async with session.post(request.path, data=request.body, headers=request.headers) as reply:
            body = await reply.read()
    except TimeoutError:
        return "HANG"
    except aiohttp.ClientError:
        return "LOST"
    if reply.status in (429, 503) and "Retry-After" in reply.headers:
        return "overloaded"
    if request.expected is None:
        return "malformed, refused" if 400 <= reply.status < 500 else f"MALFORMED {reply.status}"
    if reply.status != 200:
        return "out of time" if reply.status == 504 else f"STATUS {reply.status}"
    return "right" if request.is_right(body, reply.headers) else "WRONG"


async def sustained_rate(session, good, seconds=5):
    async def keep_asking():
        answered = 0
        while time.monotonic() < began + seconds:
            answered += await send(session, random.choice(good)) == "right"
        return answered

    began = time.monotonic()
    return sum(await asyncio.gather(*(keep_asking() for _ in range(32)))) / (
        time.monotonic() - began
    )


def workers_of(server):
    children = psutil.Process(server.process.pid).children()
    return [child for child in children if "spawn_main" in " ".join(child.cmdline())]


async def disturb(folder, victim, seconds, killed):
    await asyncio.sleep(seconds * 0.1)
    with staged(folder / "model") as new:
        shutil.copytree(folder / "1", new, dirs_exist_ok=True)
    await asyncio.sleep(seconds * 0.4)
    (folder / "model" / "sampler.onnx").write_bytes(b"a bad replacement")
    await asyncio.sleep(seconds * 0.1)
    victim.kill()
    killed.append(time.monotonic())


async def stress(server, folder, good, seconds):
    """Send on a schedule, whatever has been answered, as independent callers do."""
    outcomes, killed, memory, tasks = Counter(), [], [], set()
    malformed, (victim, survivor) = list(malformed_requests(good)), workers_of(server)

    async def call(request):
        began, outcome = time.monotonic(), await send(session, request)
        # The killed worker took its open connections with it.
        if outcome == "LOST" and killed and began < killed[0] + 1:
            outcome = "lost with the killed worker"
        outcomes[outcome] += 1

    async with aiohttp.ClientSession(
        server.url,
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(HANG_SECONDS),
    ) as session:
        rate = await sustained_rate(session, good)
        print(f"Sustained {rate:,.0f} requests/s.", flush=True)
        disturbing = asyncio.create_task(disturb(folder, victim, seconds, killed))
        began, sent = time.monotonic(), 0
        while (elapsed := time.monotonic() - began) < seconds:
            # Malformed requests come on top of the tenfold load.
            while sent < elapsed * rate * OVERLOAD / (1 - MALFORMED_SHARE):
                pool = malformed if random.random() < MALFORMED_SHARE else good
                tasks.add(task := asyncio.create_task(call(random.choice(pool))))
                task.add_done_callback(tasks.discard)
                sent += 1
            memory.append((elapsed, survivor.memory_info().rss / 2**20))
            await asyncio.sleep(0.02)
        await asyncio.gather(disturbing, *tasks)
        after = Counter([await send(session, request) for request in good])
        async with session.get("/v2/models/model") as reply:
            (version,) = (await reply.json())["versions"]
    print(f"Offered {sent / seconds:,.0f} requests/s for {seconds} s.")
    quarters = [[mib for at, mib in memory if 4 * at // seconds == part] for part in range(4)]
    return outcomes, [max(quarter) for quarter in quarters], after.keys() == {"right"}, version


def overload(seconds):
    random.seed(0)
    allow_many_connections()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        models = export_two(folder)
        good = list(good_requests(models))
        shutil.copytree(folder / "0", folder / "model")
        options = f"--workers 2 --threads 1 --device cpu --max-seconds {TIME_LIMIT}"
        # The server inherits one core, and the callers get another.
        os.sched_setaffinity(0, [SERVER_CORE])
        with local_server(folder / "model", *options.split()) as server:
            os.sched_setaffinity(0, [CLIENT_CORE])
            run = stress(server, folder, good, seconds)
            outcomes, peaks, recovered, version = uvloop.run(run)
            recovered &= len(workers_of(server)) == 2

    for outcome, count in outcomes.most_common():
        print(f"{count:9,}  {outcome}")
    print("Peak MiB of the surviving worker, by quarter:", *(f"{peak:.0f}" for peak in peaks))
    faults = [outcome for outcome in outcomes if outcome.isupper()]
    faults += ["MEMORY GREW"] * (peaks[3] > FLAT * peaks[1])
    faults += ["NO RECOVERY"] * (not recovered) + ["NO RELOAD"] * (version != models[1].version)
    return faults


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=90)
    parser.add_argument("--only", choices=["overload", "costly"])
    args, faults = parser.parse_args(), []
    if args.only != "overload":
        with tempfile.TemporaryDirectory() as scratch:
            with redirect_stdout(None):
                export_all(Path(scratch))
            faults += costly_requests(Path(scratch), workers_of)
    if args.only != "costly":
        faults += overload(args.seconds)
    print(f"Failed: {', '.join(faults)}" if faults else "Passed.")
    return bool(faults)


if __name__ == "__main__":
    raise SystemExit(main())
