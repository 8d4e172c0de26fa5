"""Trace the network into an ONNX graph, with a marker for each draw that is not held."""

import logging
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from io import StringIO
from typing import Any

import onnx_ir as ir
import torch
from torch import nn
from torch.fx.experimental import _config as shape_config

from ....errors import ExportError
from ....runtime.bundle.manifest import BATCH, TensorSpec
from ....runtime.rows import Arrays
from ...graph.editing import MARKER
from ..probe.probe import Probe
from ..run.draws import Draw
from ..run.forward import run
from ..run.locations import Place, Places, is_users
from ..run.policy import Policy
from .failures import explain
from .index_guards import IndexGuards
from .packed import tracing_packed
from .spellings import traceable_spellings
from .translation import to_onnx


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


def capture(probe: Probe, policy: Policy, arrays: Arrays, specs: Sequence[TensorSpec]) -> Capture:
    traced = _Traced(probe, policy, specs)
    # Unlike DYNAMIC, AUTO lets the trace finish where an axis gets fixed, so we can say where.
    dynamic = torch.export.Dim.AUTO
    axes = tuple({i: dynamic for i, n in enumerate(s.shape) if isinstance(n, str)} for s in specs)
    tensors = tuple(probe.network.tensors(arrays))
    program = None
    try:
        with (
            _quiet(),
            probe.lifting(policy),
            # The trace must not assume a size other than one; and `torch.cond` needs the compiler.
            shape_config.patch(backed_size_oblivious=True),  # type: ignore[attr-defined]
            torch.compiler.set_stance("default"),
        ):
            program = torch.export.export(traced, tensors, dynamic_shapes=(axes,), strict=False)
            guards = _guards(traced.log.sizes, traced.log.fixed)
            model = to_onnx(program)
    except ExportError:
        raise
    except Exception as error:
        traced_graph = program.graph if program else None
        raise explain(error, probe.network.model, traced_graph) from error
    finally:
        probe.state.restore()
    _name_inputs(model, specs)
    return Capture(model, traced.log.draws, guards)


class _Log:
    """Opaque to the tracer, which undoes changes to a module's own lists."""

    def __init__(self, namespaces: Iterable[dict[str, Any]]) -> None:
        self.draws: list[Draw] = []
        self.namespaces = list(namespaces)
        self.sizes: list[tuple[str, Any]] = []
        # Where a dynamic axis was first tied to a number.
        self.fixed: Place | None = None

    def watch(self, shapes: Any) -> None:
        """Torch notes only its own line for this, which says nothing where it is in a library."""
        replace = shapes._set_replacement

        def noting(symbol: Any, value: Any, *rest: Any) -> Any:
            if value.is_number and symbol in {size.node._expr for _, size in self.sizes}:
                self.fixed = self.fixed or Places().next()
            return replace(symbol, value, *rest)

        shapes._set_replacement = noting


class _Traced(nn.Module):
    def __init__(self, probe: Probe, policy: Policy, specs: Sequence[TensorSpec]) -> None:
        super().__init__()
        self.network, self.policy, self.log = probe.network, policy, _Log(probe.namespaces.values())
        self.shapes = [spec.shape for spec in specs]
        self.ranged = [spec.vocabulary is not None for spec in specs]
        self.training = False

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        self.log.sizes = [
            (axis, size)
            for shape, tensor in zip(self.shapes, tensors, strict=True)
            for axis, size in zip(shape, tensor.shape, strict=True)
            if isinstance(axis, str)
        ]
        self.log.watch(self.log.sizes[0][1].node.shape_env)
        rows = [size for axis, size in self.log.sizes if axis == BATCH]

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

        checked = [tensor for tensor, known in zip(tensors, self.ranged, strict=True) if known]
        with (
            traceable_spellings(self.log.namespaces),
            IndexGuards(checked),
            tracing_packed(self.network.packing),
        ):
            return tuple(run(self.network, tensors, self.policy, marker, Places()).outputs.values())


def _symbols(size: Any) -> set[Any]:
    return size.node.expr.free_symbols if isinstance(size, torch.SymInt) else set()


def _guards(sizes: Sequence[tuple[str, Any]], fixed: Place | None) -> list[Guard]:
    """The user's tests of sizes. One that fixes a dynamic axis refuses the export."""
    axes = {size.node._expr: axis for axis, size in sizes}
    guards = []
    for guard in sizes[0][1].node.shape_env.guards:
        frame = guard.sloc.framework_loc
        if is_users(getattr(frame, "filename", __file__)):
            guards.append(Guard(guard.expr, axes, Place("", frame.filename, frame.lineno)))
    for axis, size in sizes:
        if not _symbols(size):
            lines = f"  {fixed.source}   {fixed.code}\n" if fixed else ""
            raise ExportError(
                f"The trace holds only for {axis} = {size}: the model loops over that axis in "
                f"Python, or turns its size into a plain number.\n{lines}Work on the whole tensor "
                f"at once, or give any axis other than {BATCH} its fixed size."
            )
    return guards


def _name_inputs(model: ir.Model, specs: Sequence[TensorSpec]) -> None:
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
