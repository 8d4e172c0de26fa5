"""A made-up input and the verified graph's answer: proof that a device computes that network."""

from collections.abc import Callable, Mapping, Sequence
from io import BytesIO

import numpy as np

from ...errors import DeviceError, DropserveError
from ..bundle.manifest import BATCH, Manifest, TensorSpec
from ..made_up import made_up
from ..rows import Arrays

WITNESS = "witness.npz"
# The share of an output's size by which a device may differ. Rounding stays far below it.
TOLERANCE = {"fp32": 0.01, "fp16": 0.1, "int8": 0.25}
_KEPT_VALUES = 4096

type RunGraph = Callable[[Arrays], Sequence[np.ndarray]]


def make_witness(run: RunGraph, manifest: Manifest, sizes: Mapping[str, int]) -> bytes | None:
    """None if no made-up input gets a steady answer. Nothing of the user's example is in it."""
    random = np.random.default_rng(0)
    for low, high in ((-1, 1), (0.5, 1), (1, 1)):
        inputs = {
            s.name: _test_input(s, {**sizes, BATCH: 1}, random, low, high) for s in manifest.inputs
        }
        nudged = {
            n: a * a.dtype.type(1 + 1e-6) if a.dtype.kind == "f" else a for n, a in inputs.items()
        }
        try:
            answer = excerpts(run(inputs))
            again = excerpts(run(nudged))
        except DropserveError:
            continue
        if difference(again, answer) <= TOLERANCE[manifest.precision] / 4:
            arrays = {f"input{index}": array for index, array in enumerate(inputs.values())}
            arrays |= {f"output{index}": array for index, array in enumerate(answer)}
            np.savez(file := BytesIO(), **arrays)  # type: ignore[arg-type]
            return file.getvalue()
    return None


def read_witness(content: bytes, manifest: Manifest) -> tuple[Arrays, list[np.ndarray]]:
    with np.load(BytesIO(content)) as arrays:
        inputs = {spec.name: arrays[f"input{i}"] for i, spec in enumerate(manifest.inputs)}
        return inputs, [arrays[f"output{i}"] for i in range(len(arrays) - len(inputs))]


def require_same_answer(
    actual: Sequence[np.ndarray],
    expected: list[np.ndarray],
    manifest: Manifest,
    device: object,
    graph: str = "network",
) -> None:
    gap = difference(excerpts(actual), expected)
    if not gap <= TOLERANCE[manifest.precision]:
        raise DeviceError(
            f"The device {device} does not compute the exported {graph}: its answer to the "
            f"bundle's test input is off by {gap:.0%}. Use another device, or other "
            "versions of ONNX Runtime and the driver."
        )


def absolute_errors(found: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Equal infinities differ by nothing, and a NaN by NaN."""
    with np.errstate(invalid="ignore"):
        return np.where(found == wanted, 0, np.abs(found.astype(np.float64) - wanted))


def _test_input(
    spec: TensorSpec, sizes: Mapping[str, int], random: np.random.Generator, low: float, high: float
) -> np.ndarray:
    def values(shape: list[int]) -> object:
        if spec.dtype.startswith("float"):
            return random.uniform(low, high, shape)
        return random.integers(spec.vocabulary, size=shape) if spec.vocabulary else low < high

    return made_up(spec, sizes, values)


def excerpts(outputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Evenly spaced values of each floating-point output. An index can flip on a near tie."""
    floats = [output.reshape(-1) for output in outputs if output.dtype.kind == "f"]
    return [values[:: len(values) // _KEPT_VALUES + 1] for values in floats]


def difference(actual: list[np.ndarray], expected: list[np.ndarray]) -> float:
    """The largest, as a share of the output's size. It is NaN if either holds a NaN."""
    shares = [0.0]
    for found, wanted in zip(actual, expected, strict=True):
        if found.shape != wanted.shape:
            return np.inf
        # A masked logit is equal on both sides, and no measure of the rest.
        size = np.abs(wanted).max(where=np.abs(wanted) < 1e30, initial=0)
        shares.append(absolute_errors(found, wanted).max(initial=0) / max(float(size), 1e-4))
    return float(np.max(shares))
