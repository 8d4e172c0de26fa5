"""Count answers class by class, since a mean over all rows hides a rare class that fails."""

import numpy as np

from ...runtime.bundle.manifest import Output
from .answers import Predictions, pick

COUNTED_COVERAGE = 0.9


class ClassCounts:
    """A multilabel output counts each label where it is on. `threshold` is that of its sets."""

    def __init__(self, output: Output, threshold: float | None) -> None:
        self._by_label, self._threshold = output.task == "multilabel", threshold
        self._counted = not self._by_label or (len(output.shape) == 2 and bool(output.row_values))
        self._counts: dict[str, np.ndarray] = {}

    def add(self, answer: Predictions, truth: np.ndarray) -> None:
        if not self._counted:
            return
        guess, known = answer.value.argmax(-1), ~np.isnan(truth)
        size, true_class, guessed_class = answer.value.shape[-1], truth, guess
        labelled = predicted = known
        if self._by_label:
            size, labelled, predicted = truth.shape[1], truth == 1, known & (guess == 1)
            true_class = guessed_class = np.broadcast_to(np.arange(size), truth.shape)
        found = {
            "labelled": true_class[labelled],
            "predicted": guessed_class[predicted],
            "right": true_class[labelled & (guess == truth)],
        }
        if self._threshold is not None:
            found["covered"] = true_class[
                labelled & (-pick(answer.value, truth) <= self._threshold)
            ]
        for name, classes in found.items():
            counts = np.bincount(classes.astype(np.intp), minlength=size)
            self._counts[name] = self._counts.get(name, 0) + counts

    def found(self) -> dict[int, dict[str, int]]:
        """By index, for the classes that are labelled or predicted."""
        counts = self._counts
        met = np.flatnonzero(counts["labelled"] + counts["predicted"]).tolist() if counts else []
        return {k: {name: int(count[k]) for name, count in counts.items()} for k in met}

    def mean_iou(self) -> float:
        counts = self.found().values()
        shares = [c["right"] / (c["labelled"] + c["predicted"] - c["right"]) for c in counts]
        return float(np.mean(shares))
