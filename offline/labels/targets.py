"""Read the labels that one output of a model is judged against."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import InputError
from ...runtime.bundle.manifest import ImagePreprocessing, Manifest, Output
from ..feed.batches import Dataset
from ..feed.matching import find, in_order_of, listed, resolve
from ..read.arrow_values import decoded, innermost, is_text, numbers
from ..read.data import LABEL, folded
from . import masks
from .class_folders import sorted_classes


@dataclass(frozen=True)
class Target:
    output: Output
    columns: tuple[str, ...]
    # The classes' names in order, where they are known.
    classes: tuple[str, ...]
    # Whether nothing but their sorted order ties them to the model's.
    by_sorting: bool
    ignore: str | None
    decimal: str
    # For labels that are the paths of masks: where those start, and how the images are cut.
    folder: Path
    images: ImagePreprocessing | None
    notes: tuple[str, ...]

    @property
    def names(self) -> tuple[str, ...]:
        """Of the classes; or of the labels or targets, which the data may name too."""
        if self.output.task == "classification":
            return self.classes
        return self.output.labels or (self.columns if len(self.columns) > 1 else ())


def choose_head(manifest: Manifest, name: str | None) -> Output:
    heads = {output.name: output.means() for output in manifest.outputs if output.task}
    if not heads:
        raise InputError(
            "The bundle does not say what its outputs mean. Export it with --task classification, "
            "multilabel or regression."
        )
    if name is None and len(heads) == 1:
        return next(iter(heads.values()))
    if name not in heads:
        raise InputError(f"Choose the labels' output with --head, from: {listed([*heads])}.")
    return heads[name]


def find_target(
    source: Dataset,
    manifest: Manifest,
    output: Output,
    asked: Sequence[str],
    ignore: str | None,
    spelled: Sequence[str],
) -> Target:
    """`spelled` is the user's list of the classes, if any, as the data has them."""
    data = source.data
    # A multilabel output's labels and a regression's targets may each have a column.
    named = () if output.task == "classification" else output.labels or ()
    if not asked and find(data, LABEL) is None:
        if not named:
            advice = "Put each image in a folder named after its class."
            raise InputError(
                f"{data.path} has no {LABEL!r}. It has: {listed(data.names)}. "
                + (advice if data.path.is_dir() else "Name the labels with --label NAME.")
                + "".join(f"\n{note}" for note in data.notes)
            )
        if lacking := [name for name in named if find(data, name) is None]:
            raise InputError(
                f"{data.path} has no {listed(lacking)}. It has: {listed(data.names)}. Rename the "
                "columns, or name them in the model's order with --label A,B."
            )
        asked = named
    columns = in_order_of(named, resolve(data, asked or [LABEL]))
    if fed := [name for group in source.plan.match.columns for name in group if name in columns]:
        raise InputError(f"{fed[0]!r} cannot be both an input of the model and its label.")
    classes = _classes(output, spelled)
    folders: tuple[str, ...] = ()
    if data.path.is_dir() and output.task == "classification":
        folders = sorted_classes(data, output, classes)
    notes = (f"The classes are the folders, sorted: {listed(folders, 5)}.",) if folders else ()
    record = manifest.preprocessing
    images = record if record and record.kind == "image" else None
    reading = ignore, data.decimal, data.path.parent, images
    return Target(output, columns, folders or classes, bool(folders), *reading, notes)


def _classes(output: Output, spelled: Sequence[str]) -> tuple[str, ...]:
    if output.task != "classification":
        if spelled:
            raise InputError(f"--classes is for a classification, and the task is {output.task}.")
        return ()
    count = output.class_count or len(spelled)
    if spelled and not len(set(spelled)) == len(spelled) == count:
        raise InputError(f"--classes must name each of the model's {count} classes once.")
    return tuple(spelled) or output.class_names


def read_truth(table: pa.Table, target: Target) -> np.ndarray:
    """Values or class indices with the rows first, and NaN where a label is to be ignored."""
    columns = [_column(table, name, target) for name in target.columns]
    if len({column.shape for column in columns}) > 1:
        raise InputError("The label columns differ in shape.")
    return columns[0] if len(columns) == 1 else np.stack(columns, axis=1)


def _column(table: pa.Table, name: str, target: Target) -> np.ndarray:
    try:
        cells, shape = innermost(decoded(table[name]))
    except InputError as error:
        raise InputError(f"{name!r} {error}.") from None
    words = is_text(cells.type) and not pc.starts_with(cells.cast(pa.string()), "[").true_count
    border: Any = False
    if target.output.activation and words:
        texts = [cell or "" for cell in cells.to_pylist()]
        values = np.array(texts).reshape(shape)
        if len(target.output.shape) > 2 and all(t.lower().endswith(masks.SUFFIXES) for t in texts):
            values = masks.read_masks([target.folder / text for text in texts], target.images)
            border = np.isnan(values)
            values[border] = np.nanmin(values)
    else:
        values = numbers(table, name, target.decimal, finite=False).astype(np.float64)
    if target.output.activation is None:
        ignored = _is_ignored(values, target.ignore)
        if not np.isfinite(values[~ignored]).all():
            raise InputError(f"{name!r} is empty, or holds NaN or infinity.")
        return np.where(ignored, np.nan, values)
    distinct, places = np.unique(values, return_inverse=True)
    known = {folded(label): k for k, label in enumerate(target.classes)}
    known |= {label: k for k, label in enumerate(target.classes)}
    indices = [_class_index(value, known, target) for value in distinct.tolist()]
    return np.where(border, np.nan, np.array(indices)[places].reshape(values.shape))


def _is_ignored(values: np.ndarray, ignore: str | None) -> np.ndarray:
    number = _number(ignore or "")
    if number is None:
        return np.zeros(values.shape, bool)
    return np.isnan(values) if np.isnan(number) else values == number


def _class_index(value: str | float, known: dict[str, int], target: Target) -> float:
    text = value.strip() if isinstance(value, str) else f"{value:.15g}"
    number = _number({"true": "1", "false": "0"}.get(text.lower(), text))
    spellings = [text, folded(text)] + ([] if number is None else [f"{number:.15g}"])
    if target.ignore in spellings:
        return np.nan
    for spelling in spellings:
        if spelling in known:
            return known[spelling]
    count = target.output.class_count
    # Where the classes are named by numbers, a number that names none is not an index.
    numbered = target.classes and all(_number(label) is not None for label in target.classes)
    if number is not None and not numbered and number.is_integer():  # noqa: SIM102
        if 0 <= number < (count or np.inf):
            return number
    choices = f"the indices 0 to {count - 1}" if count else "indices from 0"
    if target.classes:
        choices = listed(target.classes, 10) + ("" if numbered else f", or {choices}")
    raise InputError(
        f"The label {text[:60]!r} is not one of the classes: {choices}. If it stands for one, "
        "give --classes: all of them as the data spells them, in the model's order. If "
        "it marks a position without a label, pass it as --ignore."
    )


def _number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None
