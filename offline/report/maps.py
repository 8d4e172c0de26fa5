"""Keep the images that a segmentation is least certain of, for the report to draw."""

import heapq
from dataclasses import dataclass

import numpy as np

from ...runtime.bundle.manifest import Manifest, Output
from ...runtime.rows import row_index
from ..labels.labelled import Group
from ..metrics.answers import Predictions

SHOWN = 6


@dataclass(frozen=True)
class Map:
    row: int
    name: str
    entropy: float
    # None where the input is not a picture.
    image: np.ndarray | None
    # By title: class indices, or doubts.
    classes: dict[str, np.ndarray]
    doubts: dict[str, np.ndarray]


def least_certain(
    so_far: list[Map],
    group: Group,
    answer: Predictions,
    truth: np.ndarray,
    manifest: Manifest,
    output: Output,
) -> list[Map]:
    shape = [size for size in answer.shape if size != 1]
    # A multilabel output's third axis holds its labels, and is no depth.
    if not output.activation or len(shape) not in ((2, 3) if output.task != "multilabel" else (2,)):
        return so_far

    def plane(values: np.ndarray) -> np.ndarray:
        return _middle(values.reshape(shape)).copy()

    entropies = answer.doubts["entropy"].mean(axis=1)
    spec = next(spec for spec in manifest.inputs if spec.batch_axis is not None)
    maps = list(so_far)
    for k in np.argsort(-entropies, kind="stable")[:SHOWN]:
        if len(so_far) < SHOWN or entropies[k] > so_far[-1].entropy:
            image = _picture(group.arrays[spec.name][row_index(spec.batch_axis, k)], len(shape))
            classes = {"truth": plane(truth[k]), "predicted": plane(answer.value[k].argmax(-1))}
            names = [name for name in ("entropy", "mutual_information") if name in answer.doubts]
            doubts: dict[str, np.ndarray] = {name: plane(answer.doubts[name][k]) for name in names}
            row, entropy = int(group.rows[k]) + 1, float(entropies[k])
            maps.append(Map(row, group.name(k), entropy, image, classes, doubts))
    return heapq.nlargest(SHOWN, maps, key=lambda one: one.entropy)


def _middle(array: np.ndarray) -> np.ndarray:
    """A volume is shown by its middle slice."""
    return array if array.ndim == 2 else array[len(array) // 2]


def _picture(row: np.ndarray, rank: int) -> np.ndarray | None:
    """The input, from 0 to 1: in colour if it has three channels, or else its first."""
    if row.ndim == rank:
        row = row[None]
    if row.ndim != rank + 1:
        return None
    if row.shape[-1] < row.shape[0]:
        row = np.moveaxis(row, -1, 0)
    channels = [_middle(channel) for channel in row[: 3 if len(row) == 3 else 1]]
    picture = np.stack(channels, -1).astype(np.float32)
    return (picture - picture.min()) / (np.ptp(picture) or 1)
