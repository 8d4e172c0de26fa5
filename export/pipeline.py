"""The stages of an export, in order."""

import gc
import os
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import nn

from ..errors import ExportError, UncertaintyUnavailableError
from ..runtime.bundle.folder import PLAIN, SAMPLER, staged, write_manifest
from ..runtime.bundle.manifest import (
    Check,
    Manifest,
    Precision,
    Preprocessing,
    Sampler,
    Task,
    TensorSpec,
)
from ..runtime.engine.self_test import WITNESS, make_witness
from ..runtime.engine.session import Session
from ..runtime.rows import row_size
from .graph.editing import serialise, tidy
from .interface.columns import ColumnNames, name_columns
from .interface.outputs import Labels, Meaning, describe_outputs, label_names
from .interface.scalers import read_scaler, require_scalable
from .interface.specs import as_specs, describe_inputs, example_for
from .interface.transforms import Transform, read_transform, require_fit, summary
from .onnx_file.foreign import OnnxOrigin
from .precision.lowering import MAX_CHANGE, NEEDS_EXAMPLES, PrecisionGoal, lower
from .pytorch.run.forward import plain_torch
from .pytorch.run.network import Network
from .pytorch.run.private_copy import private_copy
from .pytorch.torch_origin import TorchOrigin
from .reference.origin import Origin, Plain, UnknownSiteError
from .report import Report
from .sampler.builder import build_sampler
from .sampler.layout import measure
from .sampler.site_shapes import place_sites
from .verify.padding import with_padding_proof
from .verify.plain import match_reference, open_plain, require_clean, rows_are_independent
from .verify.sampler import verify_sampler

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
    inputs: Iterable[str | TensorSpec] = (),
    limits: Mapping[str, int] | None = None,
    strip: Sequence[str] = (),
    uncertainty: bool = True,
    precision: Precision = "fp32",
    max_change: float = MAX_CHANGE,
    columns: ColumnNames | None = None,
    input_scaler: Any = None,
    target_scaler: Any = None,
    preprocessing: Preprocessing | Transform | None = None,
    files: Mapping[str, bytes] | None = None,
    rate_hint: str | None = None,
) -> Report:
    """Write a checked bundle for a torch module, or for the path of an ONNX file.

    The model is left as it was. If anything is refused, nothing is written. docs/export.md
    describes the options.
    """
    scaled = tuple(map(str, getattr(target_scaler, "feature_names_in_", ())))
    meaning = Meaning(task, class_axis, label_names(labels), scaled)
    target = PrecisionGoal(precision, max_change)
    if precision == "int8" and example is None:
        raise ExportError(NEEDS_EXAMPLES)
    strip = [strip] if isinstance(strip, str) else list(strip)
    with (
        _ONE_AT_A_TIME,
        staged(destination) as folder,
        plain_torch(),
        # The model is run many times, on made-up inputs too, and every result is verified.
        warnings.catch_warnings(action="ignore"),
        _young_garbage_only(),
    ):
        scalers = input_scaler, target_scaler
        origin = _open(model, example, as_specs(inputs), dict(limits or {}), strip, scalers)
        plain = origin.plain()
        names = name_columns(columns, plain.inputs, origin.given, input_scaler)
        preprocessing = _preprocessing(preprocessing, plain.inputs, origin.notes)
        manifest, difference = _write_plain(folder, origin, plain, meaning)
        try:
            if not uncertainty:
                raise UncertaintyUnavailableError("The bundle was exported with --no-uncertainty.")
            manifest = _write_sampler(folder, origin, plain, manifest, rate_hint)
        except UncertaintyUnavailableError as error:
            manifest = _without_sampler(manifest, str(error), origin)
        except UnknownSiteError, OSError:
            raise
        except Exception as error:
            raise ExportError(
                f"dropserve failed while it built the sampler: {type(error).__name__}: {error}\n"
                "Please report that. Export with --no-uncertainty to get the plain network alone."
            ) from error
        manifest = lower(folder, manifest, target, origin.example, plain.trials)
        if manifest.precision != "fp32":
            graph = {path.name: path.read_bytes() for path in folder.glob(f"{PLAIN}*")}
            _write_witness(folder, open_plain(graph), manifest, plain)
        _write(folder, files or {})
        extras = {"columns": names, "preprocessing": preprocessing, "stripped": (*origin.stripped,)}
        manifest = with_padding_proof(folder, manifest.model_copy(update=extras))
        manifest = write_manifest(folder, manifest)
    return Report(Path(destination), manifest, difference, origin.reference, tuple(origin.notes))


@contextmanager
def _young_garbage_only() -> Iterator[None]:
    """Tracing sets off full collections, each over all of torch's objects: a sixth of its time."""
    thresholds = gc.get_threshold()
    gc.set_threshold(50_000, 20, 1_000_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def _open(
    model: Any,
    example: Any,
    specs: list[TensorSpec],
    limits: dict[str, int],
    strip: list[str],
    scalers: tuple[Any, Any],
) -> Origin:
    before, after = map(read_scaler, scalers, ("input_scaler", "target_scaler"), strict=True)
    if isinstance(model, str | os.PathLike):
        if before or after:
            raise ExportError("Scalers can be folded into a torch model, but not an ONNX file.")
        return OnnxOrigin(Path(model), example, specs, limits, strip)
    if example is None and specs:
        example = example_for(specs, limits)
    network = Network(private_copy(model), example, [spec.name for spec in specs])
    network.scalings = before, after
    described = describe_inputs(network.example, specs)
    if before:
        require_scalable(described, before)
    return TorchOrigin(network, described, limits, strip)


def _preprocessing(
    given: Any, inputs: Sequence[TensorSpec], notes: list[str]
) -> Preprocessing | None:
    if given is None or isinstance(given, Preprocessing):
        if given and given.kind == "image":
            require_fit(given, inputs)
        return given
    record = read_transform(given, inputs)
    notes.append(summary(record, "your transform"))
    return record


def _write_plain(
    folder: Path, origin: Origin, plain: Plain, meaning: Meaning
) -> tuple[Manifest, float]:
    tidy(plain.model, list(plain.trials[0].expected))
    files = serialise(plain.model, PLAIN)
    clean = require_clean(PLAIN, files)
    with _writing(folder, files):
        session = open_plain(files)
        matches, difference = match_reference(plain, session, origin.reference)
        outputs = describe_outputs(plain.model.graph, plain.trials, meaning)
        batchable = rows_are_independent(plain, session, outputs)
    manifest = Manifest(
        inputs=plain.inputs,
        outputs=tuple(outputs),
        limits=plain.limits,
        batchable=batchable,
        checks=(*plain.checks, clean, matches),
    )
    _write_witness(folder, session, manifest, plain)
    return manifest, difference


def _write_witness(folder: Path, session: Session, manifest: Manifest, plain: Plain) -> None:
    (folder / WITNESS).unlink(missing_ok=True)
    if witness := make_witness(session.run, manifest, plain.trials[0].sizes):
        _write(folder, {WITNESS: witness})


def _write_sampler(
    folder: Path, origin: Origin, plain: Plain, manifest: Manifest, rate_hint: str | None
) -> Manifest:
    marked = origin.marked(plain)
    if marked is None:
        cause = (
            "every site was stripped"
            if origin.stripped
            else "no dropout or stochastic depth acts in training mode"
        )
        hint = rate_hint or origin.rate_hint
        raise UncertaintyUnavailableError(
            f"Nothing can be sampled: {cause}." + ("" if origin.stripped else f" {hint}")
        )
    if not manifest.sampled_outputs:
        raise UncertaintyUnavailableError("No output is floating point. Return the logits too.")
    graph, example = marked.model.graph, plain.trials[0]
    layout = measure(marked.model, plain.inputs, example.inputs)
    placed = place_sites(graph, layout, marked.sites)
    build_sampler(graph, layout, placed, plain.inputs)
    tidy(marked.model, list(example.expected))
    files = serialise(marked.model, SAMPLER)
    try:
        clean = require_clean(SAMPLER, files)
    except ExportError as error:
        raise UncertaintyUnavailableError(f"In training mode: {error}") from error
    sites = tuple(one.site for one in placed.values())
    draft = Sampler(sites=sites, mode="single", input_size=row_size(example.inputs, plain.inputs))
    manifest = manifest.model_copy(update={"sampler": draft})
    with _writing(folder, files):
        sampler, checks = verify_sampler(
            files, manifest, plain, marked, list(placed.values()), origin.reference
        )
    every_check = (*manifest.checks, *marked.checks, clean, *checks)
    return manifest.model_copy(update={"sampler": sampler, "checks": every_check})


def _without_sampler(manifest: Manifest, reason: str, origin: Origin) -> Manifest:
    skipped = Check(name=f"{SAMPLER} matches {origin.reference}", status="not run")
    checks = (*manifest.checks, skipped)
    return manifest.model_copy(update={"no_sampler_reason": reason, "checks": checks})


@contextmanager
def _writing(folder: Path, files: Mapping[str, bytes]) -> Iterator[None]:
    """Write the files while the block verifies them, and take them back if it fails."""
    with ThreadPoolExecutor(1) as pool:
        written = pool.submit(_write, folder, files)
        try:
            yield
        except Exception:
            written.result()
            for name in files:
                (folder / name).unlink()
            raise
        written.result()


def _write(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        if Path(name).name != name or (folder / name).exists():
            raise ExportError(f"{name!r} cannot be the name of a file added to the bundle.")
        (folder / name).write_bytes(content)
