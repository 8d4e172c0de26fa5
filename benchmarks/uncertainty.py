"""Monte Carlo sampling beside its peers, in one run: time, time at equal error, and memory.

pip install --group bench && pip install --no-deps baal
python benchmarks/uncertainty.py [--device cuda]
"""

import argparse
import itertools
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from networks import NETWORKS, Network
from peers import Inputs, Peer, peers_of

import dropserve
from dropserve.export import export_model

# Above this many passes only the fastest peer for those rows is run, to keep the run short.
EVERY_PEER_UP_TO = 64
# The gain of stratifying differs much from row to row, so it is taken over several.
ERROR_ROWS, ERROR_SEEDS = 8, 40
_SEEDS = itertools.count()

_PEAK_MEMORY = """
import pickle, re, sys, dropserve
dropserve.load(sys.argv[1], "cpu").uncertainty(pickle.load(sys.stdin.buffer), int(sys.argv[2]))
print(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
"""


def seconds(run: Callable[[Inputs], object], network: Network, rows: int, budget: float) -> float:
    """The mean over as many calls as fit the budget, each on new inputs."""
    times: list[float] = []
    while sum(times) < budget:
        inputs = network.inputs(rows)
        start = time.perf_counter()
        run(inputs)
        times.append(time.perf_counter() - start)
    return float(np.mean(times))


def budget(rows: int, samples: int) -> float:
    """Shared work depends on the draws, so the headline cell is averaged for longest."""
    return 4 if (rows, samples) == (1, 32) else 0.7


def time_peer(peer: Peer, network: Network, rows: int, samples: int) -> float:
    return seconds(lambda inputs: peer(inputs, samples), network, rows, budget(rows, samples))


def time_ours(model: dropserve.Model, network: Network, rows: int, samples: int) -> float:
    """Every call has a new seed, so no plan is cached."""

    def run(inputs: Inputs) -> None:
        while True:
            try:
                model.uncertainty(inputs, samples, next(_SEEDS))
                return
            except dropserve.InputError as error:
                if "Nothing is dropped" not in str(error):
                    raise

    return seconds(run, network, rows, budget(rows, samples))


def plain_passes(model: dropserve.Model, network: Network) -> float:
    """In short alternating turns, so that a drift in the machine's speed meets both alike."""
    turns: list[tuple[float, float]] = []
    end = time.perf_counter() + 4
    while time.perf_counter() < end:
        sampled = seconds(lambda x: model.uncertainty(x, 32, next(_SEEDS)), network, 1, 0.03)
        turns.append((sampled, seconds(model.predict, network, 1, 0.03)))
    sampled, plain = np.mean(turns, axis=0)
    return sampled / plain


def independent_samples(model: dropserve.Model, network: Network) -> int:
    """How many independent samples give the squared error that our mean has at T = 32."""
    inputs = network.inputs(ERROR_ROWS)
    runs = [model.uncertainty(inputs, 32, seed)["output"] for seed in range(ERROR_SEEDS)]
    error = np.var([run.mean for run in runs], axis=0, ddof=1).sum()
    # Dividing by T leaves each variance short by exactly that error.
    variance = np.mean([run.variance for run in runs], axis=0).sum() + error
    return round(variance / error)


def peak_megabytes(bundle: Path, network: Network, samples: int) -> float:
    inputs = pickle.dumps(tuple(x.numpy() for x in network.inputs(1)))
    command = [sys.executable, "-c", _PEAK_MEMORY, bundle, str(samples)]
    return int(subprocess.run(command, input=inputs, capture_output=True, check=True).stdout) / 1024


def measure(name: str, folder: Path, args: argparse.Namespace) -> list[str]:
    """Print the network's rows of the table, and return the remarks that follow it."""
    network, bundle = NETWORKS[name], folder / name
    torch_model = network.build()
    if not bundle.exists():
        export_model(
            torch_model, network.inputs(2), bundle, task="classification", **network.options
        )
    model = dropserve.load(bundle, args.device, args.threads)
    # torch has no WebGPU, so on an NVIDIA card the peers take CUDA.
    beside = "cuda" if args.device != "cpu" and torch.cuda.is_available() else "cpu"
    peers = peers_of(torch_model, bundle / "model.onnx", args.threads, beside)
    for peer in peers.values():
        peer(network.inputs(1), 2)
    model.uncertainty(network.inputs(1))

    fastest: dict[int, str] = {}
    remarks = []
    for rows, samples in sorted(itertools.product(args.rows, args.samples), key=np.prod):
        few = rows * samples <= EVERY_PEER_UP_TO or rows not in fastest
        chosen = peers if few else [fastest[rows]]
        times = {peer: time_peer(peers[peer], network, rows, samples) for peer in chosen}
        best = fastest[rows] = min(times, key=times.__getitem__)
        ours = time_ours(model, network, rows, samples)
        cells = [f"{times[peer] * 1e3:,.0f}" if peer in times else "" for peer in peers]
        row = [name, rows, samples, f"{ours * 1e3:,.1f}", *cells, f"{times[best] / ours:.1f}"]
        print("|", " | ".join(map(str, row)), "|", flush=True)
        if (rows, samples) != (1, 32):
            continue
        remarks.append(f"{name}: T = 32 costs {plain_passes(model, network):.2f} plain passes")
        if name in args.equal_error:
            needed = independent_samples(model, network)
            ratio = time_peer(peers[best], network, 1, needed) / ours
            remarks.append(f"{name}: {ratio:.1f} times {best} at equal error ({needed} samples)")
    if name in args.memory:
        small, large = (peak_megabytes(bundle, network, samples) for samples in (32, 1024))
        remarks.append(f"{name}: peak {small:.0f} MB at T = 32 and {large:.0f} MB at T = 1,024")
    return remarks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 8])
    parser.add_argument("--samples", nargs="+", type=int, default=[8, 32, 256])
    parser.add_argument("--equal-error", nargs="*", default=["resnet50", "distilbert"])
    parser.add_argument("--memory", nargs="*", default=["resnet50", "distilbert"])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--device", choices=["cpu", "cuda", "webgpu"], default="cpu")
    parser.add_argument("--bundles", type=Path, help="a folder in which to keep the exports")
    args = parser.parse_args()
    print(
        "| network | rows | T | dropserve | ORT looped | ORT tiled | torch tiled | baal | ratio |"
    )
    print("|---" * 9 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        remarks = [measure(name, args.bundles or Path(scratch), args) for name in args.networks]
    print("", *itertools.chain(*remarks), sep="\n")


if __name__ == "__main__":
    main()
