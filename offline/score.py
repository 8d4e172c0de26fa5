"""Stream a data set through a bundle into a file of results."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa
from tqdm import tqdm

from ..errors import InputError
from ..runtime.answers.options import options_for
from ..runtime.bundle.folder import read_bundle, read_manifest
from ..runtime.bundle.manifest import Manifest
from ..runtime.engine.device import DeviceChoice, as_choice
from ..runtime.model import open_bundle
from .feed.batches import Dataset, open_source
from .feed.progress import progress_bar
from .feed.row_errors import BadRow, in_order
from .read.data import PATH
from .scoring.cluster import Cluster, score_on_cluster
from .scoring.scorer import Scored, Scorer, ScoringTask
from .write.results import value_names
from .write.staging import staged_file
from .write.writers import SUFFIXES, write

ERROR = "error"
SHOWN_FAULTS = 10
# With this many bad rows before any good one, the fault is the file's.
MAX_LEADING_FAULTS = 1000


@dataclass
class Summary:
    rows: int = 0
    bad_rows: int = 0
    # The first few bad rows, each with its number and its cause.
    faults: list[str] = field(default_factory=list)
    notes: tuple[str, ...] = ()


def score(
    bundle: str | os.PathLike[str],
    data: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    samples: int | None = None,
    seed: int | None = None,
    fields: Sequence[str] | None = None,
    coverage: float | None = None,
    columns: Sequence[str] = (),
    encoding: str = "utf-8",
    decimal: str | None = None,
    truncate: bool = False,
    keep_going: bool = False,
    batch_size: int | None = None,
    device: str | DeviceChoice = "auto",
    threads: int | None = None,
    ray: str | None = None,
    progress: bool = False,
) -> Summary:
    """Write predictions, and with `samples` uncertainty. Options: docs/reference/scoring.md."""
    target = Path(destination)
    suffix = target.suffix.lower()
    if suffix not in SUFFIXES:
        raise InputError(f"The result's name must end in one of: {', '.join(SUFFIXES)}.")
    if target.exists() and os.path.exists(data) and target.samefile(data):
        raise InputError(f"{target} is the input itself. Choose another name for the result.")
    manifest = read_manifest(bundle)
    given = {"samples": samples, "seed": seed, "fields": fields, "coverage": coverage}
    sampled = any(value is not None for value in given.values())
    options = options_for(manifest, **given) if sampled else None
    typed = suffix in (".parquet", ".jsonl")

    with staged_file(target) as path:
        source = open_source(
            data,
            manifest,
            columns=columns,
            batch_size=batch_size,
            encoding=encoding,
            decimal=decimal,
            typed=typed,
        )
        kept = _kept(source, arrays=suffix == ".npz")
        job = ScoringTask(source.plan, options, kept, suffix != ".npz", truncate, keep_going)
        if ray:
            scored = score_on_cluster(
                Cluster(ray, as_choice(device), threads), Path(bundle), source, job
            )
        else:
            scorer = Scorer(open_bundle(read_bundle(bundle), device, threads, bundle), job)
            scored = in_order(scorer, source.batches(), source.plan, threads)
        summary, prefix = Summary(notes=source.data.notes), _free_prefix(manifest, job)
        classes = {prefix + name: names for name, names in value_names(manifest).items()}
        with closing(scored), progress_bar(source.data.rows, "Scoring", progress) as bar:
            write(path, suffix, _tables(_counted(scored, summary, bar), job, prefix), classes)
    return summary


def _kept(source: Dataset, *, arrays: bool) -> tuple[str, ...]:
    data = source.data
    if arrays:
        # Nothing else tells which image of a folder a row belongs to.
        return (PATH,) if data.path.is_dir() else ()
    whole_inputs = {group[0] for group in source.plan.match.columns if len(group) == 1}
    return tuple(name for name in data.names if not (data.arrays and name in whole_inputs))


def _free_prefix(manifest: Manifest, job: ScoringTask) -> str:
    """What goes before the results' names, so that none is the name of an input's column."""
    names = [output.name for output in manifest.outputs] + [ERROR] * job.keep_going
    prefix = ""
    while any(f"{own}.".startswith(f"{prefix}{name}.") for own in job.kept for name in names):
        prefix += "predicted."
    return prefix


def _counted(scored: Iterable[Scored], summary: Summary, bar: tqdm) -> Iterator[Scored]:
    for part in scored:
        rows = len(part.errors)
        summary.rows += rows
        summary.bad_rows += len(part.faults)
        summary.faults = [*summary.faults, *part.faults][:SHOWN_FAULTS]
        bar.update(rows)
        yield part


def _tables(scored: Iterable[Scored], job: ScoringTask, prefix: str) -> Iterator[pa.Table]:
    """The tables of the result. Bad rows at the start wait for a good one to show its columns."""
    waiting: list[Scored] = []
    schema = None
    for part in scored:
        if part.faults and not job.keep_going:
            raise BadRow(f"{part.faults[0]} Mend the row, or pass --keep-going to mark bad rows.")
        waiting.append(part)
        schema = schema if part.results is None else part.results.schema
        if schema is None:
            if sum(len(one.errors) for one in waiting) >= MAX_LEADING_FAULTS:
                break
            continue
        for one in waiting:
            if one.results is None:
                results = {kind.name: pa.nulls(len(one.errors), kind.type) for kind in schema}
            else:
                results = dict(zip(schema.names, one.results.columns, strict=True))
            results |= {ERROR: one.errors} if job.keep_going else {}
            own = dict(zip(one.own.column_names, one.own.columns, strict=True))
            yield pa.table(own | {prefix + name: column for name, column in results.items()})
        waiting = []
    if waiting:
        count = sum(len(one.errors) for one in waiting)
        raise BadRow(f"None of the first {count:,} rows can be scored.\n{waiting[0].faults[0]}")
