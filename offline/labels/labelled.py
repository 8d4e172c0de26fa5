"""Go through a data set with a model, beside its labels."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ...errors import InputError
from ...runtime.answers.options import Options, options_for
from ...runtime.bundle.manifest import Manifest
from ...runtime.engine.device import DeviceChoice
from ...runtime.model import Model
from ...runtime.rows import Arrays
from ..feed.batches import Batch, Dataset, open_source
from ..feed.progress import progress_bar
from ..feed.row_errors import bad_row, in_order, run_rows
from ..read.arrow_values import take
from ..read.data import LABEL
from .targets import Target, choose_head, find_target, read_truth


@dataclass(frozen=True)
class EvaluationOptions:
    """The options of `evaluate` and `calibrate`: see docs/reference/evaluation.md."""

    samples: int | None = None
    seed: int | None = None
    label: str | Sequence[str] = ()
    head: str | None = None
    ignore: str | float | None = None
    classes: Sequence[str | int] = ()
    columns: Sequence[str] = ()
    encoding: str = "utf-8"
    decimal: str | None = None
    truncate: bool = False
    batch_size: int | None = None
    device: str | DeviceChoice = "auto"
    threads: int | None = None
    progress: bool = False

    def ensemble(self, manifest: Manifest) -> Options:
        return options_for(manifest, samples=self.samples, seed=self.seed)

    @property
    def label_names(self) -> Sequence[str]:
        return [self.label] if isinstance(self.label, str) else self.label

    def open(self, path: str | os.PathLike[str], manifest: Manifest) -> Dataset:
        labels = self.label_names or [LABEL]
        return open_source(
            path,
            manifest,
            columns=self.columns,
            labels=labels,
            batch_size=self.batch_size,
            encoding=self.encoding,
            decimal=self.decimal,
        )

    def target(self, source: Dataset, manifest: Manifest) -> Target:
        head = choose_head(manifest, self.head)
        ignore = None if self.ignore is None else str(self.ignore)
        return find_target(
            source, manifest, head, self.label_names, ignore, [*map(str, self.classes)]
        )


@dataclass(frozen=True)
class Group[Result]:
    """Rows that ran together."""

    # Their indices in the data set, and their inputs.
    rows: np.ndarray
    arrays: Arrays
    result: Result
    name: Callable[[int], str]


def each_group[Result](
    title: str,
    model: Model,
    source: Dataset,
    target: Target | None,
    compute: Callable[[Arrays, np.ndarray], Result],
    settings: EvaluationOptions,
    chosen: np.ndarray | None = None,
) -> Iterator[Group[Result]]:
    """What `compute` makes of inputs and their labels, for the rows that the mask `chosen` marks.

    A measure that left a bad row out would be of other data, so the first one ends the pass.
    """
    plan, turn = source.plan, threading.Lock()
    mask = np.ones(source.data.rows, bool) if chosen is None else chosen

    def work(batch: Batch) -> list[Group[Result]]:
        def run(arrays: Arrays, rows: np.ndarray) -> Group[Result]:
            truth = read_truth(take(batch.table, rows), target) if target else np.empty(0)
            with turn:
                result = compute(arrays, truth)
            return Group(batch.first + rows, arrays, result, lambda k: plan.name(batch, rows[k]))

        groups = []
        rows = np.flatnonzero(mask[batch.first : batch.first + len(batch)])
        for some, group in run_rows(model, plan, batch, run, truncate=settings.truncate, rows=rows):
            if isinstance(group, InputError):
                raise bad_row(plan, batch, some[0], group)
            groups.append(group)
        return groups

    with progress_bar(int(mask.sum()), title, settings.progress) as bar:
        for groups in in_order(work, source.batches(), plan, settings.threads):
            for group in groups:
                bar.update(len(group.rows))
                yield group


def random_rows(total: int, count: int) -> np.ndarray:
    """A mask that is always the same. Files are often sorted by class, so the head will not do."""
    return np.random.default_rng(0).permutation(total) < count
