"""Input specs, written `name:dtype[batch,3,224,224]`, and examples made from them."""

import re
from collections.abc import Iterable, Mapping

import numpy as np

from ..errors import ExportError
from ..runtime.manifest import BATCH, Tensor

DTYPES = (
    *("float16", "float32", "float64", "bool"),
    *("int8", "int16", "int32", "int64", "uint8"),
)
_SPEC = re.compile(r"\s*(.+?)\s*:\s*(\w+)\s*\[([^\]]*)\]\s*")
# A size that strided networks can halve five times.
_DYNAMIC_SIZE = 32


def parse_spec(text: str) -> Tensor:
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
    return Tensor(name=match[1], dtype=match[2], shape=shape)


def as_specs(inputs: Iterable[str | Tensor] | str) -> list[Tensor]:
    """Parse the specs. If none names a batch axis, it is the first axis of each."""
    given = [inputs] if isinstance(inputs, str) else inputs
    specs = [parse_spec(spec) if isinstance(spec, str) else spec for spec in given]
    if any(BATCH in spec.shape for spec in specs):
        return specs
    first = next((spec.shape[0] for spec in specs if spec.shape), None)
    return [
        spec.model_copy(update={"shape": (BATCH, *spec.shape[1:])})
        if spec.shape[:1] == (first,)
        else spec
        for spec in specs
    ]


def example_for(
    specs: Iterable[str | Tensor], limits: Mapping[str, int] | None = None
) -> dict[str, np.ndarray]:
    """Made-up inputs. Integers are 0 or 1, which any embedding and any mask accepts."""
    random = np.random.default_rng(0)
    sizes = {axis: min(_DYNAMIC_SIZE, most) for axis, most in (limits or {}).items()} | {BATCH: 2}
    example = {}
    for spec in as_specs(specs):
        shape = [sizes.get(n, _DYNAMIC_SIZE) if isinstance(n, str) else n for n in spec.shape]
        if spec.dtype.startswith("float"):
            values = np.asarray(random.standard_normal(shape))
        else:
            values = np.asarray(random.integers(2, size=shape))
            if len(shape) > 1 and shape[-1] > 1:
                # Whichever value means padding, no row is then all padding.
                values[..., :2] = 1, 0
        example[spec.name] = values.astype(spec.dtype)
    return example
