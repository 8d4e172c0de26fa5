"""Trace the network into an ONNX graph, with a marker for each draw that is not held."""

import logging
import re
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch import nn
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from ..errors import ExportError
from ..runtime.manifest import BATCH, Tensor
from ..runtime.session import Arrays
from .draws import Draw
from .graphs import MARKER
from .lowering import to_onnx
from .places import Place, Places, is_users
from .policy import Policy
from .probe import Probe
from .running import run


@dataclass(frozen=True)
class Guard:
    """A test of sizes in the user's code. The graph holds only the side that the example took."""

    condition: Any
    axes: dict[Any, str]
    place: Place


@dataclass(frozen=True)
class Capture:
    model: ir.Model
    # By the `site` attribute of the markers.
    draws: list[Draw]
    guards: list[Guard]


def capture(probe: Probe, policy: Policy, arrays: Arrays, specs: Sequence[Tensor]) -> Capture:
    traced = _Traced(probe, policy, specs)
    dynamic = torch.export.Dim.DYNAMIC
    axes = tuple({i: dynamic for i, n in enumerate(s.shape) if isinstance(n, str)} for s in specs)
    tensors = tuple(probe.network.tensors(arrays))
    try:
        with (
            _quiet(),
            # The trace must not assume a size other than one; and `torch.cond` needs the compiler.
            shape_config.patch(backed_size_oblivious=True),  # type: ignore[attr-defined]
            torch.compiler.set_stance("default"),
        ):
            program = torch.export.export(traced, tensors, dynamic_shapes=(axes,), strict=False)
            guards = _guards(program, specs)
            model = to_onnx(program)
    except Exception as error:
        raise _explain(error, type(probe.network.model).__name__) from error
    finally:
        probe.state.restore()
    _name_inputs(model, specs)
    return Capture(model, traced.log.draws, guards)


class _Log:
    """Opaque to the tracer, which undoes changes to a module's own lists."""

    def __init__(self) -> None:
        self.draws: list[Draw] = []


class _Traced(nn.Module):
    def __init__(self, probe: Probe, policy: Policy, specs: Sequence[Tensor]) -> None:
        super().__init__()
        self.network, self.policy, self.log = probe.network, policy, _Log()
        self.batch_axes = [spec.batch_axis for spec in specs]
        self.training = False

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        pairs = zip(tensors, self.batch_axes, strict=True)
        rows = [tensor.shape[axis] for tensor, axis in pairs if axis is not None]

        def marker(draw: Draw, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
            batch = set().union(*map(_symbols, rows))
            self.log.draws.append(draw)
            attributes: dict[str, Any] = {
                "site": len(self.log.draws) - 1,
                "dynamic": [int(bool(_symbols(size) - batch)) for size in shape] or [0],
            }
            sizes = torch.tensor(list(shape), dtype=torch.int64)
            noise = torch.onnx.ops.symbolic(
                "::".join(MARKER), [sizes], attributes, dtype=torch.float32, shape=shape, version=1
            )
            return noise.to(dtype)

        return tuple(run(self.network, tensors, self.policy, marker, Places()).outputs.values())


def _symbols(size: Any) -> set[Any]:
    return size.node.expr.free_symbols if isinstance(size, torch.SymInt) else set()


def _guards(program: Any, specs: Sequence[Tensor]) -> list[Guard]:
    values = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder")]
    sizes: list[tuple[Any, str]] = [
        (size.node, axis)
        for spec, value in zip(specs, values[-len(specs) :], strict=True)
        for axis, size in zip(spec.shape, value.shape, strict=True)
        if isinstance(axis, str) and isinstance(size, torch.SymInt)
    ]
    axes = {node._expr: axis for node, axis in sizes}
    guards = []
    for guard in sizes[0][0].shape_env.guards:
        frame = guard.sloc.framework_loc
        if is_users(getattr(frame, "filename", __file__)):
            guards.append(Guard(guard.expr, axes, Place("", frame.filename, frame.lineno)))
    return guards


def _name_inputs(model: ir.Model, specs: Sequence[Tensor]) -> None:
    """Give the inputs our names, and their axes our words wherever a shape mentions them."""
    words = {}
    for value, spec in zip(model.graph.inputs, specs, strict=True):
        value.name = spec.name
        for size, axis in zip(value.shape or (), spec.shape, strict=True):
            if isinstance(axis, str):
                words[str(size)] = axis
    for value in [*model.graph.inputs, *(o for n in model.graph.all_nodes() for o in n.outputs)]:
        if value.shape is not None:
            value.shape = ir.Shape([_reword(size, words) for size in value.shape])


def _reword(size: Any, words: dict[str, str]) -> int | str | None:
    if isinstance(size, int) or size.value is None:
        return size if isinstance(size, int) else None
    return words.get(size.value) or re.sub(r"\w+", lambda s: words.get(s[0], s[0]), size.value)


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns about things that we verify, and prints whole graphs when it fails."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(level)


def _explain(error: BaseException, name: str) -> ExportError:
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    frames = [frame for link in chain for frame in traceback.extract_tb(link.__traceback__)]
    ours = [frame for frame in frames if is_users(frame.filename) and "onnx" not in frame.filename]
    where = (
        f"\n  {Path(ours[-1].filename).name}:{ours[-1].lineno}   {ours[-1].line}" if ours else ""
    )
    cause_text = str(chain[-1]).strip().split("\n")[0][:400]
    if any(isinstance(link, GuardOnDataDependentSymNode) for link in chain):
        return ExportError(
            f"{name} lets a tensor's values steer Python, so a graph would keep only the path that "
            f"the example took.{where}\nUse torch.where or torch.cond there."
        )
    if "specialized" in str(error) or "specialization" in str(error):
        return ExportError(
            f"{name} works only at the example's size of an axis that must be dynamic: it loops "
            f"over that axis in Python, or compares its size with a number.{where}\nWork on the "
            f"whole tensor at once, or give any axis other than {BATCH} its fixed size."
        )
    return ExportError(
        f"Torch cannot trace {name} into ONNX: {type(chain[-1]).__name__}: {cause_text}{where}\n"
        "Rewrite that step with tensor operations that torch.onnx.export supports."
    )
