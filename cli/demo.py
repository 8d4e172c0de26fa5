"""Train a small network on digits, then export, serve and query it."""

import argparse
import json
import os
import shlex
import shutil
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..service.settings import API_KEY_VARIABLE

if TYPE_CHECKING:
    import numpy as np

SHADES = " .:-=+*#%@"
COLUMN = 24


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o",
        "--output",
        metavar="DIR",
        type=Path,
        default=Path("bundles/digits"),
        help="the bundle's folder; default: %(default)s",
    )


def run(args: argparse.Namespace) -> None:
    from ..export import export_model
    from ..models import train_digits
    from ..service.local import local_server

    print("Training a stochastic-depth ResNet with dropout on digits...", flush=True)
    began = time.perf_counter()
    network, held_out = train_digits()
    print(f"Trained in {time.perf_counter() - began:.0f} s. Exporting...\n", flush=True)
    print(export_model(network, held_out.images[:2], args.output, task="classification"))

    print("\nServing...", flush=True)
    digits = _clean_and_corrupted(held_out.images[0])
    environment = {name: value for name, value in os.environ.items() if name != API_KEY_VARIABLE}
    with local_server(args.output, env=environment) as server:
        every = _post(f"{server.url}/predict", held_out.images, top=1)
        plain = _post(f"{server.url}/predict", digits, top=1)
        sampled = _post(f"{server.url}/uncertainty", digits, top=1, samples=32)
    right = sum(i == label for (i,), label in zip(every["index"], held_out.labels, strict=True))
    print(f"/predict got {right} of {len(held_out.labels)} unseen digits right.\n")
    print(_side_by_side(digits, plain, sampled))

    request = Path(os.path.abspath(args.output) + "-request.json")
    request.write_text(json.dumps({"inputs": digits.tolist(), "top": 3}) + "\n")
    command = "dropserve" if shutil.which("dropserve") else _shown(sys.executable, "dropserve")
    print(f"\nThe server has stopped. To carry on:\n  {command} serve {_shown(args.output)}")
    for route in ("predict", "uncertainty"):
        print(f"  curl http://127.0.0.1:3000/{route} -d @{_shown(request)}")


def _clean_and_corrupted(image: "np.ndarray") -> "np.ndarray":
    import numpy as np

    random = np.random.default_rng(0)
    corrupted = np.where(random.random(image.shape) < 0.6, random.random(image.shape), image)
    return np.stack([image, corrupted.round(2)])


def _post(url: str, images: "np.ndarray", **options: int) -> dict[str, Any]:
    import httpx

    # A proxy named in the environment cannot reach this machine's loopback.
    body = {"inputs": images.tolist(), **options}
    reply = httpx.post(url, json=body, timeout=60, trust_env=False)
    return reply.raise_for_status().json()["outputs"]["output"]


def _side_by_side(digits: "np.ndarray", plain: dict[str, Any], sampled: dict[str, Any]) -> str:
    def verdicts(top: dict[str, Any]) -> list[str]:
        pairs = zip(top["label"], top["probability"], strict=True)
        return [f"{label}, p = {probability:.3f}" for (label,), (probability,) in pairs]

    def draw(line: "np.ndarray") -> str:
        return "".join(2 * SHADES[round(pixel * (len(SHADES) - 1))] for pixel in line)

    rows = [["", "clean", "corrupted"]]
    rows += [["", *map(draw, lines)] for lines in digits[:, 0].swapaxes(0, 1)]
    rows += [["/predict", *verdicts(plain)], ["/uncertainty", *verdicts(sampled)]]
    for field in ("entropy", "mutual_information"):
        rows.append([f"  {field}", *(f"{value:.3f}" for value in sampled[field])])
    return "\n".join("".join(cell.ljust(COLUMN) for cell in row).rstrip() for row in rows)


def _shown(path: str | Path, sibling: str | None = None) -> str:
    """As short as it can be written, and safe to paste into a shell."""
    whole = Path(os.path.abspath(path))
    whole = whole.with_name(sibling) if sibling else whole
    inside = whole.is_relative_to(Path.cwd())
    return shlex.quote(str(whole.relative_to(Path.cwd()) if inside else whole))
