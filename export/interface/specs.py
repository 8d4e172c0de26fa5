"""Input specs, written `name:dtype[batch,3,224,224]`: read, fitted to an example, or made one."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial

import numpy as np

from ...errors import ExportError
from ...runtime.bundle.manifest import BATCH, TensorSpec
from ...runtime.made_up import made_up
from ...runtime.rows import Arrays

DTYPES = (
    *("float16", "float32", "float64", "bool"),
    *("int8", "int16", "int32", "int64", "uint8"),
)
_SPEC = re.compile(r"\s*(.+?)\s*:\s*(\w+)\s*\[([^\]]*)\]\s*")
# A size that strided networks can halve five times.
_DYNAMIC_SIZE = 32


def parse_spec(text: str) -> TensorSpec:
    match = _SPEC.fullmatch(text)
    axes = [axis.strip() for axis in match[3].split(",")] if match and match[3].strip() else []
    if not match or not all(re.fullmatch(r"[1-9]\d*|[A-Za-z_]\w*", axis) for axis in axes):
        raise ExportError(
            f"Cannot read the input {text!r}. Write it as name:dtype[batch,3,224,224], with a word "
            "for each dynamic axis."
        )
    if match[2] not in DTYPES:
        raise ExportError(f"Input {text!r} has an unknown type. Use one of: {', '.join(DTYPES)}.")
    shape = tuple(int(axis) if axis.isdigit() else axis for axis in axes)
    return TensorSpec(name=match[1], dtype=match[2], shape=shape)


def as_specs(inputs: Iterable[str | TensorSpec] | str) -> list[TensorSpec]:
    """Parse the specs. If none names a batch axis, it is the first axis of each."""
    given = [inputs] if isinstance(inputs, str) else inputs
    specs = [parse_spec(spec) if isinstance(spec, str) else spec for spec in given]
    for name, count in Counter(spec.name for spec in specs).items():
        if count > 1:
            raise ExportError(f"The input {name} is described twice. Keep one.")
    if any(BATCH in spec.shape for spec in specs):
        return specs
    first = next((spec.shape[0] for spec in specs if spec.shape), None)
    return [
        spec.model_copy(update={"shape": (BATCH, *spec.shape[1:])})
        if spec.shape[:1] == (first,)
        else spec
        for spec in specs
    ]


def describe_inputs(example: Arrays, given: Sequence[TensorSpec]) -> tuple[TensorSpec, ...]:
    """The given specs, checked against the example; for other inputs, a batch and fixed sizes."""
    specs = {spec.name: spec for spec in given}
    if unknown := specs.keys() - example.keys():
        raise ExportError(
            f"The model has no input named {', '.join(sorted(unknown))}. Its inputs are "
            f"{', '.join(example)}."
        )
    sizes: dict[str, int] = {}
    for name, spec in specs.items():
        shape = example[name].shape
        if len(shape) != len(spec.shape) or any(
            size != (axis if isinstance(axis, int) else sizes.setdefault(axis, size))
            for axis, size in zip(spec.shape, shape, strict=True)
        ):
            raise ExportError(f"The example's {name} has shape {list(shape)}, which is not {spec}.")
    rows = sizes.get(BATCH, next(len(array) for array in example.values() if array.ndim))
    described = []
    for name, array in example.items():
        if array.size == 0:
            raise ExportError(f"The example's {name} is empty. It needs at least one row.")
        plain = (BATCH, *array.shape[1:]) if array.shape[:1] == (rows,) else array.shape
        axes = specs[name].shape if name in specs else plain
        finite = bool(np.isfinite(array).all())
        described.append(TensorSpec(name=name, dtype=array.dtype.name, shape=axes, finite=finite))
    return tuple(described)


def example_for(
    specs: Iterable[str | TensorSpec], limits: Mapping[str, int] | None = None
) -> dict[str, np.ndarray]:
    """Made-up inputs. Integers are 0 or 1, which any embedding and any mask accepts."""
    random = np.random.default_rng(0)
    sizes = {axis: min(_DYNAMIC_SIZE, most) for axis, most in (limits or {}).items()} | {BATCH: 2}

    def values(spec: TensorSpec, shape: list[int]) -> np.ndarray:
        if spec.dtype.startswith("float"):
            return random.standard_normal(shape)
        if spec.shape == (BATCH,) and "len" in spec.name.lower():
            # A packed sequence takes no empty row, and may need the longest first.
            longest = min([_DYNAMIC_SIZE, *(limits or {}).values()])
            return np.array([longest, (longest + 1) // 2])
        whole = np.asarray(random.integers(2, size=shape))
        if len(shape) > 1 and shape[-1] > 1:
            # Whichever value means padding, no row is then all padding.
            whole[..., :2] = 1, 0
        return whole

    every = defaultdict(lambda: _DYNAMIC_SIZE, sizes)
    return {spec.name: made_up(spec, every, partial(values, spec)) for spec in as_specs(specs)}
