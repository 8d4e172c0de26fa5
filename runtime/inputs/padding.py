"""Texts and images of unequal size: stored in one padded batch, and run without the padding."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ...errors import InputError
from ..answers.ragged import join_answers
from ..bundle.manifest import Manifest
from ..rows import Arrays, take_rows


class Padded(dict[str, np.ndarray]):
    """Inputs whose padding the network must not see.

    `sizes` is [rows, axes]: what each row really fills of every input's last axes.
    """

    def __init__(self, arrays: Mapping[str, np.ndarray], sizes: np.ndarray, left: bool) -> None:
        super().__init__(arrays)
        self.sizes, self.left = sizes, left

    def groups(self, manifest: Manifest) -> Iterator[tuple[np.ndarray, Arrays]]:
        """The indices and the bare inputs of each set of rows that are of one size."""
        for size in np.unique(self.sizes, axis=0):
            rows = np.flatnonzero((self.sizes == size).all(axis=1))
            real: Any = (..., *(real_part(length, left=self.left) for length in size))
            yield rows, take_rows({n: a[real] for n, a in self.items()}, manifest.inputs, rows)

    def steps(
        self, manifest: Manifest, steps: Callable[[Arrays], Generator[None, None, dict[str, Any]]]
    ) -> Generator[None, None, dict[str, Any]]:
        """Send each group through `steps`, and put the answers back in the rows' order."""
        places, answers = [], []
        for rows, arrays in self.groups(manifest):
            places.append(rows)
            answers.append((yield from steps(arrays)))
            yield
        return join_answers(answers, places, manifest.outputs)


def real_part(length: int, *, left: bool) -> slice:
    return slice(-length, None) if left else slice(length)


def padded(arrays: Arrays, sizes: Sequence[Sequence[int]], *, left: bool = False) -> Arrays:
    """Mark a preprocessor's batch, unless its rows are all of one size."""
    table = np.array(sizes)
    return arrays if (table == table[0]).all() else Padded(arrays, table, left)


def padded_images(arrays: Arrays, manifest: Manifest) -> Arrays:
    """The same for a batch of images, whose mask tells their sizes."""
    record = manifest.preprocessing
    if record is None or record.kind != "image" or record.mask is None:
        return arrays
    mask = arrays[record.mask]
    return padded(arrays, np.stack([mask[:, :, 0].sum(1), mask[:, 0].sum(1)], axis=1).tolist())


def may_pad(manifest: Manifest) -> bool:
    """Whether padding would show in no answer: neither in its values, nor as more positions."""
    grows = any(isinstance(axis, str) for output in manifest.outputs for axis in output.row_shape)
    return manifest.paddable and not grows


def keep_padding(given: object, arrays: Arrays, manifest: Manifest) -> Arrays:
    """`arrays`, made from `given`, with its mark wherever the network may not see the padding."""
    if not isinstance(given, Padded) or may_pad(manifest):
        return arrays
    if not manifest.batchable:
        raise InputError(
            "The inputs differ in size. Padding may change this model's answers, and so would "
            "running them apart, since its rows affect each other. Send them one at a time, or "
            "as arrays that you have padded."
        )
    return Padded(arrays, given.sizes, given.left)
