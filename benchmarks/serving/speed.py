"""Requests a second of dropserve, stock BentoML, MLServer and PyTriton, in one run.

    python benchmarks/serving/speed.py mlp|resnet18

Each server has one core and `wrk` another. A request holds one row. The contenders take turns,
pass after pass, and each peer counts at the better of its two batching settings.
"""

import argparse
import json
import os
import re
import subprocess
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

import httpx
import numpy as np
import servers
from tritonclient.http import InferResult

import dropserve

JSON_LENGTH = "Inference-Header-Content-Length"
V2 = "/v2/models/model/infer"
# For each model: the shape of a row, and the seconds of one pass.
MODELS = {"mlp": ((1, 64), 3), "resnet18": ((1, 3, 224, 224), 5)}


@dataclass
class Contender:
    server: str
    form: str
    batching: bool
    url: str
    body: bytes
    headers: dict
    rates: list = field(default_factory=list)

    def ask(self):
        reply = httpx.post(
            self.url, content=self.body, headers=self.headers, timeout=60, trust_env=False
        ).raise_for_status()
        if self.url.endswith(V2):
            split = reply.headers.get(JSON_LENGTH)
            result = InferResult.from_response_body(reply.content, header_length=split)
            return result.as_numpy("output")
        answer = reply.json()
        return np.array(answer["outputs"]["output"] if isinstance(answer, dict) else answer)


def bundle_of(name):
    folder = servers.BUILD / "serving" / name
    if not folder.exists():
        import timm
        from torch import nn

        from dropserve.export import export_model

        if name == "mlp":
            hidden = [nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()]
            network = nn.Sequential(*hidden, nn.Dropout(0.1), nn.Linear(256, 10))
        else:
            network = timm.create_model("resnet18", drop_rate=0.1)
        export_model(network, np.ones(MODELS[name][0], np.float32).repeat(2, 0), folder)
    return folder


def requests_for(name, row):
    """By form: the path, the body and the headers."""
    tensor = {"name": name, "shape": row.shape, "datatype": "FP32"}
    head = json.dumps(
        {
            "inputs": [{**tensor, "parameters": {"binary_data_size": row.nbytes}}],
            "parameters": {"binary_data_output": True},
        }
    ).encode()
    text = {"Content-Type": "application/json"}
    as_json = {"inputs": [{**tensor, "data": row.ravel().tolist()}]}
    return {
        "/predict": ("/predict", json.dumps({"inputs": row.tolist()}).encode(), text),
        "/v2, JSON": (V2, json.dumps(as_json).encode(), text),
        "/v2, binary": (V2, head + row.tobytes(), {JSON_LENGTH: str(len(head))}),
    }


def start_all(stack, bundle, requests, small):
    # On one core, batching a large model gains little, so the peers that parse JSON go without.
    both = (False, True)
    entries = [
        (servers.dropserve, [True], list(requests) if small else ["/predict", "/v2, binary"]),
        (servers.bentoml, both if small else [False], ["/predict"]),
        (servers.mlserver, both if small else [False], ["/v2, JSON"]),
        (servers.pytriton, both, ["/v2, binary"]),
    ]
    for server, settings, forms in entries:
        for batching in settings:
            url = stack.enter_context(servers.running(server, bundle, batching))
            for form in forms:
                path, body, headers = requests[form]
                yield Contender(server.__name__, form, batching, url + path, body, headers)


def wrk(contender, connections, seconds):
    """Successful requests a second, and their median latency in milliseconds."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "body").write_bytes(contender.body)
        lines = ['wrk.method = "POST"', 'wrk.body = io.open("body", "rb"):read("*a")']
        lines += [f'wrk.headers["{key}"] = "{value}"' for key, value in contender.headers.items()]
        lines.append('function done(_, latency) print("median " .. latency:percentile(50)) end')
        Path(folder, "post.lua").write_text("\n".join(lines))
        command = f"taskset -c {servers.CLIENT_CORE} wrk -t1 -c{connections} -d{seconds}s"
        arguments = [*command.split(), "--timeout", "30s", "-s", "post.lua", contender.url]
        report = subprocess.check_output(arguments, cwd=folder, text=True)

    def figure(pattern):
        return float(found[1]) if (found := re.search(pattern, report)) else 0.0

    failed = figure(r"Non-2xx or 3xx responses: (\d+)") / figure(r"(\d+) requests in")
    return figure(r"Requests/sec:\s+(\S+)") * (1 - failed), figure(r"median (\S+)") / 1000


def in_process(model, rows, seconds):
    """The time of each call, on the servers' core."""
    os.sched_setaffinity(0, [servers.SERVER_CORE])
    times, end = [], time.perf_counter() + seconds
    while (began := time.perf_counter()) < end:
        model.predict(rows)
        times.append(time.perf_counter() - began)
    os.sched_setaffinity(0, [servers.CLIENT_CORE])
    return times


def added_latency(model, row, contender):
    """Milliseconds over the in-process call. Short turns, since the machine's pace drifts."""
    gaps = []
    for _ in range(11):
        alone = 1000 * median(in_process(model, row, 1))
        gaps.append(wrk(contender, 1, 1)[1] - alone)
    return median(gaps)


def goals(name, rate):
    peers = max(value for (server, _), value in rate.items() if server in servers.REQUIREMENTS)
    binary, stock = rate["dropserve", "/v2, binary"], rate["bentoml", "/predict"]
    if name == "resnet18":
        return {
            "binary / in process": (binary / rate["in process", "one row a call"], 0.95),
            "binary / PyTriton": (binary / rate["pytriton", "/v2, binary"], 1),
        }
    slower = min(binary, rate["dropserve", "/v2, JSON"])
    return {
        "/predict / stock BentoML": (rate["dropserve", "/predict"] / stock, 2),
        "our slower /v2 / stock BentoML": (slower / stock, 5),
        "our slower /v2 / the fastest other server": (slower / peers, 2),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--passes", type=int, default=3)
    args = parser.parse_args()
    shape, seconds = MODELS[args.model]
    bundle = bundle_of(args.model)
    model = dropserve.load(bundle, "cpu", threads=1)
    row = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    requests = requests_for(model.manifest.inputs[0].name, row)
    expected, alone = model.predict(row)["output"], []

    with ExitStack() as stack:
        contenders = list(start_all(stack, bundle, requests, args.model == "mlp"))
        for _ in range(args.passes):
            alone.append(1 / np.mean(in_process(model, row, seconds)))
            for contender in reversed(contenders) if len(alone) % 2 == 0 else contenders:
                contender.rates.append(wrk(contender, 32, seconds)[0])
                # This also waits for what the server still had queued.
                np.testing.assert_allclose(contender.ask(), expected, rtol=1e-3, atol=1e-4)
        # Megabytes of JSON take longer to parse than the goal allows, in any server.
        lone = [c for c in contenders if c.server == "dropserve" and len(c.body) < 1e6]
        latencies = {contender.form: added_latency(model, row, contender) for contender in lone}

    rate = {("in process", "one row a call"): median(alone)}
    print(f"{'in process':35}{median(alone):10,.1f}/s   {np.round(alone, 1)}")
    for c in contenders:
        rate[c.server, c.form] = max(median(c.rates), rate.get((c.server, c.form), 0))
        title = f"{c.server} {c.form}{', batching' * c.batching}"
        print(f"{title:35}{median(c.rates):10,.1f}/s   {np.round(c.rates, 1)}")
    for title, (ratio, goal) in goals(args.model, rate).items():
        print(f"{title}: {ratio:.2f} (goal {goal}: {'met' if ratio >= goal else 'NOT met'})")
    for form, added in latencies.items():
        verdict = "met" if added < 1 else "NOT met"
        print(f"One connection, {form}: {added:+.2f} ms (goal under 1: {verdict})")


if __name__ == "__main__":
    main()
