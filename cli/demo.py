"""Train a small network on digits, then export, serve and query it."""

import argparse
import json
import os
import shlex
import shutil
import sysconfig
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..runtime.engine.device import DEVICE_NAMES
from ..service.settings import API_KEY_VARIABLE

if TYPE_CHECKING:
    import numpy as np

SHADES = " .:-=+*#%@"
COLUMN = 24
NOISE = 0.5
SCORES = ("entropy", "mutual_information")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o",
        "--output",
        metavar="DIR",
        type=Path,
        default=Path("bundles/digits"),
        help="the bundle's folder; default: %(default)s",
    )
    parser.add_argument("--device", default="auto", help=f"{DEVICE_NAMES}; default: %(default)s")


def run(args: argparse.Namespace) -> None:
    import numpy as np
    import torch

    from ..export import export_model
    from ..models import train_digits
    from ..runtime.engine.backends import choose_device
    from .local_server import local_server

    device = choose_device(args.device)
    # Layers this small gain nothing from threads, and on a busy machine lose tenfold.
    torch.set_num_threads(1)
    print("Training a stochastic-depth ResNet with dropout on digits...", flush=True)
    began = time.perf_counter()
    network, held_out = train_digits()
    print(f"Trained in {time.perf_counter() - began:.0f} s. Exporting...\n", flush=True)
    print(export_model(network, held_out.images[:2], args.output, task="classification"))

    print(f"\nServing on {device}...", flush=True)
    noise = np.random.default_rng(0).normal(0, NOISE, held_out.images.shape)
    images = np.stack([held_out.images, (held_out.images + noise).clip(0, 1).round(2)])
    environment = {name: value for name, value in os.environ.items() if name != API_KEY_VARIABLE}
    with local_server(args.output, "--device", args.device, env=environment) as server:
        plain = [_post(f"{server.url}/predict", some) for some in images]
        sampled = [_post(f"{server.url}/uncertainty", some) for some in images]

    rises = np.subtract(sampled[1]["entropy"], sampled[0]["entropy"])
    typical = int(np.argsort(rises)[len(rises) // 2])
    accuracies = [np.mean(np.ravel(top["index"]) == held_out.labels) for top in plain]
    rows = [
        [],
        [f"{len(rises)} unseen digits", "clean", "corrupted"],
        ["  accuracy", *(f"{accuracy:.1%}" for accuracy in accuracies)],
        *([f"  {name}", *(f"{np.mean(top[name]):.3f}" for top in sampled)] for name in SCORES),
        [],
        [f"A typical one: a {held_out.labels[typical]}"],
        *(["", *map(_draw, lines)] for lines in images[:, typical, 0].swapaxes(0, 1)),
        ["/predict", *(_verdict(top, typical) for top in plain)],
        ["/uncertainty", *(_verdict(top, typical) for top in sampled)],
        *([f"  {name}", *(f"{top[name][typical]:.3f}" for top in sampled)] for name in SCORES),
    ]
    for row in rows:
        print("".join(cell.ljust(COLUMN) for cell in row).rstrip())
    _say_how_to_carry_on(args.output, images[:, typical])


def _post(url: str, images: np.ndarray) -> dict[str, Any]:
    import httpx

    # A proxy named in the environment cannot reach this machine's loopback.
    body = {"inputs": images.tolist(), "top": 1}
    reply = httpx.post(url, json=body, timeout=60, trust_env=False)
    return reply.raise_for_status().json()["outputs"]["output"]


def _draw(line: np.ndarray) -> str:
    return "".join(2 * SHADES[round(pixel * (len(SHADES) - 1))] for pixel in line)


def _verdict(top: dict[str, Any], row: int) -> str:
    return f"{top['label'][row][0]}, p = {top['probability'][row][0]:.3f}"


def _say_how_to_carry_on(bundle: Path, digits: np.ndarray) -> None:
    request = Path(os.path.abspath(bundle) + "-request.json")
    request.write_text(json.dumps({"inputs": digits.tolist(), "top": 3}) + "\n")
    installed = Path(sysconfig.get_path("scripts"), "dropserve")
    command = "dropserve" if shutil.which("dropserve") == str(installed) else _shown(installed)
    print(f"\nThe server has stopped. To carry on:\n  {command} serve {_shown(bundle)}")
    for route in ("predict", "uncertainty"):
        print(f"  curl http://127.0.0.1:3000/{route} -d @{_shown(request)}")


def _shown(path: Path) -> str:
    """As short as it can be written, and safe to paste into a shell."""
    whole = Path(os.path.abspath(path))
    inside = whole.is_relative_to(Path.cwd())
    return shlex.quote(str(whole.relative_to(Path.cwd()) if inside else whole))
