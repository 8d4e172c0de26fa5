"""Every feature through Python, the command line and HTTP, at a usual size and at ten times that.

python benchmarks/breadth.py
"""

import io
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import httpx
import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_sample_images
from torch import nn

import dropserve
from dropserve.cli.local_server import COMMAND, local_server
from dropserve.export import export_model
from dropserve.offline.calibrate import calibrate
from dropserve.offline.evaluate import evaluate
from dropserve.offline.score import score

RANDOM = np.random.default_rng(0)
SOURCES = {
    "image": ["timm:resnet18.a1_in1k", "--arg", "drop_path_rate=0.05"],
    "text": ["hf:dslim/bert-base-NER"],
}


def timed(run: Callable[[], object], budget: float = 0.5) -> str:
    times: list[float] = []
    while sum(times) < budget:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    median = np.median(times)
    return f"{median:.1f} s" if median >= 1 else f"{median * 1e3:.3g} ms"


def command(*words: object) -> str:
    line = [*COMMAND, *map(str, words)]
    return timed(partial(subprocess.run, line, check=True, capture_output=True))


def show(work: str, python: str = "", shell: str = "", http: str = "") -> None:
    print(f"| {work} | {python} | {shell} | {http} |", flush=True)


def photograph(pixels: float) -> bytes:
    side = round((pixels / 1.5) ** 0.5)
    picture = Image.fromarray(load_sample_images().images[0]).resize((side * 3 // 2, side))
    picture.save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def requests(folder: Path) -> None:
    start = time.perf_counter()
    with local_server(*(folder / name for name in (*SOURCES, "table"))) as server:
        show("start a server of the three", http=f"{time.perf_counter() - start:.1f} s")
        client = httpx.Client(base_url=server.url, timeout=60, trust_env=False)
        sentence = "Rivers run from the Alps to Rotterdam. "
        cases = [
            *(("image", f"{n:g}-megapixel JPEG", photograph(n * 1e6)) for n in (1.2, 12)),
            *(("text", f"text of {8 * n} tokens", [sentence * n]) for n in (3, 30)),
            *(("table", f"{n:,} table rows", RANDOM.normal(size=(n, 40))) for n in (1000, 10_000)),
        ]
        for name, size, inputs in cases:
            model = dropserve.load(folder / name)
            model.monte_carlo()
            if name == "image":
                body = {"content": inputs, "headers": {"Content-Type": "image/jpeg"}}
            else:
                listed = inputs if name == "text" else inputs.round(4).tolist()
                body = {"content": client.build_request("POST", "", json={"inputs": listed}).read()}
            for route in ("predict", "uncertainty"):
                post = partial(client.post, f"/{route}?model={name}", **body)
                over_http = timed(lambda post=post: post().raise_for_status())
                show(
                    f"{route}, {size}", timed(partial(getattr(model, route), inputs)), "", over_http
                )


def files(folder: Path) -> None:
    bundle, data = folder / "table", folder / "rows.npz"
    for rows in (10_000, 100_000):
        x = RANDOM.normal(size=(rows, 40))
        logits = dropserve.load(bundle).predict(x)["output"]
        np.savez(data, input=x, label=(5 * logits + RANDOM.gumbel(size=logits.shape)).argmax(1))
        result, report = folder / "scored.parquet", folder / "report"
        show(
            f"score, {rows:,} rows, T = 32",
            timed(partial(score, bundle, data, result, samples=32)),
            command("score", bundle, data, "-o", result, "--samples", 32),
        )
        show(
            f"evaluate, {rows:,} rows",
            timed(partial(evaluate, bundle, data, report)),
            command("evaluate", bundle, data, "-o", report),
        )
        show(
            f"calibrate, {rows:,} rows",
            timed(partial(calibrate, bundle, data, folder / "new")),
            command("calibrate", bundle, data, "-o", folder / "new"),
        )


def main() -> None:
    print("| work | Python | command | HTTP |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        show("`--help`", shell=command("--help"))
        table = nn.Sequential(nn.Linear(40, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 20))
        export = partial(export_model, table, torch.randn(4, 40), folder / "table")
        show("export, table model", timed(partial(export, task="classification")))
        for name, source in SOURCES.items():
            bundle = folder / name
            show(f"export, {name} model", shell=command("export", *source, "-o", bundle))
            show(
                f"check, {name} model",
                timed(partial(dropserve.check, bundle)),
                command("check", bundle),
            )
            show(f"load, {name} model", timed(partial(dropserve.load, bundle)))
        requests(folder)
        files(folder)


if __name__ == "__main__":
    main()
