"""Export with every check beside a bare `torch.onnx.export`; `predict` beside a bare session.

python benchmarks/exporting.py [NETWORK...]
"""

import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime as ort
import torch
from networks import NETWORKS, Network

import dropserve
from dropserve.export import export_model
from dropserve.models import MLP

SMALL = Network(lambda: MLP(dropout=0.2, survival=0.8).eval(), lambda n: (torch.randn(n, 64),))


def timed(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def export_times(network: Network, folder: Path) -> tuple[float, float]:
    model, example = network.build(), network.inputs(2)
    axes = {0: "batch", 1: "tokens"} if network.options else {0: "batch"}
    shapes = tuple(axes for _ in example)
    bare = partial(torch.onnx.export, model, example, folder / "bare.onnx", dynamic_shapes=shapes)
    ours = partial(export_model, model, example, folder / "bundle", **network.options)
    return timed(ours), timed(partial(bare, verbose=False))


def predict_times(network: Network, bundle: Path) -> tuple[float, float]:
    """Medians of alternating calls, on one thread."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(bundle / "model.onnx", options, ["CPUExecutionProvider"])
    model, times = dropserve.load(bundle, "cpu", threads=1), []
    for _ in range(100):
        inputs = {session.get_inputs()[0].name: network.inputs(1)[0].numpy()}
        times.append(
            [timed(partial(model.predict, inputs)), timed(partial(session.run, None, inputs))]
        )
    return tuple(np.median(times, axis=0))


def main() -> None:
    networks = {"mlp": SMALL, **NETWORKS}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        export_times(SMALL, folder)  # Both pay for their imports here.
        for name in sys.argv[1:] or networks:
            ours, bare = export_times(networks[name], folder)
            print(
                f"{name}: export {ours:.1f} s, bare {bare:.1f} s, {ours / bare:.2f} times",
                flush=True,
            )
            if name == "head-only":
                ours, bare = predict_times(networks[name], folder / "bundle")
                print(f"{name}: predict {ours * 1e3:.2f} ms, bare session {bare * 1e3:.2f} ms")


if __name__ == "__main__":
    main()
