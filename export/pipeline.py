"""The stages of an export, in order."""

import gc
import os
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from ..errors import ExportError
from ..runtime.bundle.folder import staged
from ..runtime.bundle.manifest import Precision, Preprocessing, Task, TensorSpec
from .draft import write
from .drafting.plain import add_raw_inputs, draft_plain
from .drafting.sampler import add_sampler
from .drafting.table import add_table, encode_example
from .interface.columns import ColumnNames
from .interface.outputs import Labels, Meaning, label_names
from .interface.specs import as_specs
from .interface.transforms import Transform
from .interface.variances import read_variances
from .onnx_file.foreign import read_onnx
from .options import InterfaceOptions, SamplingOptions
from .precision.lowering import MAX_CHANGE, NEEDS_EXAMPLES, PrecisionGoal, lower
from .pytorch.reading import read_torch
from .pytorch.run.distributions import unchecked_arguments
from .pytorch.run.forward import plain_torch
from .reference.original import Original
from .report import Report
from .verify.padding import add_padding_proof
from .verify.sequences import add_extent

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator

# Tracing changes process-wide state in torch.
_ONE_AT_A_TIME = threading.Lock()


def export_model(
    model: nn.Module | os.PathLike[str],
    example: Any,
    destination: str | os.PathLike[str],
    *,
    task: Task | Mapping[str, Task] | None = None,
    class_axis: int | None = None,
    labels: Labels | None = None,
    variance: str | Sequence[str] | None = None,
    inputs: Iterable[str | TensorSpec] | None = None,
    limits: Mapping[str, int] | None = None,
    strip: Sequence[str] | None = None,
    always_on: Sequence[str] | None = None,
    uncertainty: bool = True,
    precision: Precision | None = "fp32",
    max_change: float | None = None,
    columns: ColumnNames | None = None,
    input_scaler: Any = None,
    target_scaler: Any = None,
    preprocessing: Preprocessing | Transform | BaseEstimator | None = None,
    files: Mapping[str, bytes] | None = None,
    rate_hint: str | None = None,
) -> Report:
    """Write a checked bundle for a torch module, or for the path of an ONNX file.

    The model is left as it was. If anything is refused, nothing is written.
    docs/reference/export.md describes the options.
    """
    scaled = tuple(map(str, getattr(target_scaler, "feature_names_in_", ())))
    variances = read_variances(variance, class_axis)
    meaning = Meaning(task, class_axis, label_names(labels), scaled, variances)
    goal = PrecisionGoal(precision or "fp32", MAX_CHANGE if max_change is None else max_change)
    if precision == "int8" and example is None:
        raise ExportError(NEEDS_EXAMPLES)
    interface = InterfaceOptions(
        example=example,
        specs=as_specs(inputs or ()),
        limits=dict(limits or {}),
        columns=columns,
        input_scaler=input_scaler,
        target_scaler=target_scaler,
        variances=variances,
        preprocessing=preprocessing,
    )
    sampling = SamplingOptions(
        wanted=uncertainty,
        strip=_patterns(strip or ()),
        always_on=_patterns(always_on or ()),
        rate_hint=rate_hint,
    )

    with _exporting(), staged(destination) as folder:
        interface, table = encode_example(interface)
        original = _read(model, interface, sampling)
        draft = draft_plain(original, meaning)
        draft = add_raw_inputs(draft, original, interface)
        draft = add_table(draft, table)
        draft = add_sampler(draft, original, sampling)
        draft = lower(draft, original, goal)
        draft = draft.with_files(files or {})
        draft = add_padding_proof(draft)
        draft = add_extent(draft, original.example)
        manifest = write(draft, folder)
    return Report(Path(destination), manifest, draft.largest_difference, original.name, draft.notes)


def _read(model: Any, interface: InterfaceOptions, sampling: SamplingOptions) -> Original:
    if isinstance(model, str | os.PathLike):
        return read_onnx(Path(model), interface, sampling)
    return read_torch(model, interface, sampling)


def _patterns(sites: Sequence[str]) -> tuple[str, ...]:
    return (sites,) if isinstance(sites, str) else tuple(sites)


@contextmanager
def _exporting() -> Iterator[None]:
    with (
        _ONE_AT_A_TIME,
        plain_torch(),
        unchecked_arguments(),
        # The model is run many times, on made-up inputs too, and every result is verified.
        warnings.catch_warnings(action="ignore"),
        _young_garbage_only(),
    ):
        yield


@contextmanager
def _young_garbage_only() -> Iterator[None]:
    """Tracing sets off full collections, each over all of torch's objects: a sixth of its time."""
    thresholds = gc.get_threshold()
    gc.set_threshold(50_000, 20, 1_000_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
