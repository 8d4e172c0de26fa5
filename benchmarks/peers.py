"""Other ways to take T Monte Carlo passes. Each is a function of the inputs and T."""

import copy
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import onnxruntime as ort
import torch
from baal.bayesian.caching_utils import MCCachingModule
from torch import nn

Inputs = tuple[torch.Tensor, ...]
Peer = Callable[[Inputs, int], object]

# Rows in one tiled pass. More is no faster on a CPU, and soon outgrows its memory.
_TILE = {"cpu": 32, "cuda": 256}


def bare_session(path: Path, threads: int, device: str) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    # Or its idle threads would spin while the next contestant is timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    cuda = ("CUDAExecutionProvider", {"use_tf32": 0})
    return ort.InferenceSession(
        path, options, [cuda if device == "cuda" else "CPUExecutionProvider"]
    )


def peers_of(model: nn.Module, plain_graph: Path, threads: int, device: str) -> dict[str, Peer]:
    """ONNX Runtime is given the plain graph. It draws nothing, so its times are a lower bound."""
    session = bare_session(plain_graph, threads, device)
    names = [one.name for one in session.get_inputs()]
    torch.set_num_threads(threads)
    torch.backends.cudnn.allow_tf32 = False
    sampling = _sampling(model, device)
    cached = MCCachingModule(_sampling(model, device))

    def onnx_pass(inputs: Inputs) -> np.ndarray:
        return session.run(None, {n: x.numpy() for n, x in zip(names, inputs, strict=True)})[0]

    def in_torch(network: nn.Module, batches: Callable[[Inputs, int], Iterator[Inputs]]) -> Peer:
        @torch.inference_mode()
        def run(inputs: Inputs, samples: int) -> object:
            inputs = tuple(_channels_last(x.to(device)) for x in inputs)
            return torch.cat([network(*batch) for batch in batches(inputs, samples)]).cpu()

        return run

    def looped(inputs: Inputs, samples: int) -> Iterator[Inputs]:
        return (inputs for _ in range(samples))

    def tiled(inputs: Inputs, samples: int) -> Iterator[Inputs]:
        step = max(1, _TILE[device] // len(inputs[0]))
        for start in range(0, samples, step):
            yield tuple(torch.cat([x] * min(step, samples - start)) for x in inputs)

    return {
        "ORT looped": lambda inputs, samples: list(map(onnx_pass, looped(inputs, samples))),
        "ORT tiled": lambda inputs, samples: list(map(onnx_pass, tiled(inputs, samples))),
        "torch tiled": in_torch(sampling, tiled),
        "baal": in_torch(cached, looped),
    }


def _channels_last(x: torch.Tensor) -> torch.Tensor:
    return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x


def _sampling(model: nn.Module, device: str) -> nn.Module:
    """Training mode, but for the norms and the layers that baal caches only in eval mode."""
    model = copy.deepcopy(model).to(device, memory_format=torch.channels_last).train()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d | nn.Conv2d | nn.Linear):
            module.training = False
    return model
