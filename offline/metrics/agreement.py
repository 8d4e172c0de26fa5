"""Notice labels that do not belong to the model's answers, before anything is made of them."""

import math
from collections import Counter

import numpy as np
from scipy.optimize import linear_sum_assignment

from ...errors import InputError
from ..labels.targets import Target
from .answers import Predictions, noise_count

# In standard deviations. Chance passes this once in about forty times.
CLEARLY = 2
# Trying other orders takes a table of every pair of classes.
_MOST_REORDERED = 2000
_NAME_THEM = "Give the data's classes in the model's order, as in --classes {}."


class Agreement:
    """Takes a group of rows at a time, in memory that does not follow their number."""

    def __init__(self, target: Target) -> None:
        self._target = target
        # For each class, label or value: the sums of 1, a, b, aa, bb and ab over answers a and
        # labels b.
        self._sums = np.zeros((6, 1))
        # How often each true class was answered with each class.
        self._pairs: Counter[tuple[int, int]] = Counter()

    def add(self, answer: Predictions, truth: np.ndarray) -> None:
        output, known = self._target.output, ~np.isnan(truth)
        value, label = answer.value[known], truth[known].astype(np.float64)
        if output.activation:
            size = value.shape[1]
            codes = label.astype(np.intp) * size + value.argmax(axis=1)
            for code, count in zip(*np.unique(codes, return_counts=True), strict=True):
                self._pairs[divmod(int(code), size)] += int(count)
        if output.task == "classification":
            index = label.astype(np.intp)
            counts = np.bincount(index, minlength=size)
            own = np.bincount(index, value[np.arange(len(index)), index], size)
            total = value.sum(axis=0, dtype=np.float64)
            squares = np.einsum("pc,pc->c", value, value, dtype=np.float64)
            sums = [np.full(size, len(index)), total, counts, squares, counts, own]
        else:
            size = noise_count(output)
            which = np.nonzero(known)[1] % size
            a = (value[:, 1] if output.activation else value).astype(np.float64)
            terms = np.ones_like(a), a, label, a * a, label * label, a * label
            sums = [np.bincount(which, term, size) for term in terms]
        self._sums = np.pad(self._sums, ((0, 0), (0, max(0, size - self._sums.shape[1]))))
        self._sums[:, :size] += sums

    def require_the_models_order(self) -> None:
        """Where the data gives its classes only an order, the answers must bear that order out."""
        target, pairs = self._target, self._pairs
        if target.output.task != "classification":
            return
        right, labels = self._right(), {label for label, _ in pairs}
        shifted = sum(count for (label, guess), count in pairs.items() if guess == label - 1)
        if len(labels) > 1 and 0 not in labels and _clearly_more(shifted, right):
            raise InputError(
                f"The labels seem to count from one: the model matches {right:,} of them as they "
                f"are, and {shifted:,} with one taken off. {_NAME_THEM.format('1,2,3')}"
            )
        if target.by_sorting and (not self._beats_chance() or self._another_order_fits()):
            raise InputError(
                "The bundle does not name its classes, and its answers do not confirm that they "
                f"are the folders in sorted order. {_NAME_THEM.format('dog,cat')}"
            )

    def doubts(self) -> list[str]:
        """What a report should say of labels that may not be the model's classes."""
        labels = {label for label, _ in self._pairs}
        if self._target.output.task != "classification" or len(labels) < 2:
            return []
        if len({k for pair in self._pairs for k in pair}) > _MOST_REORDERED:
            return []
        if self._another_order_fits():
            found = (
                "The model matches these labels clearly better with the classes in another order"
            )
        elif not self._beats_chance():
            found = (
                "The model matches these labels no better than chance, or they are too few to tell"
            )
        else:
            return []
        return [f"{found}. Are the classes mixed up? {_NAME_THEM.format('2,0,1')}"]

    def require_better_than_chance(self) -> None:
        if not self._beats_chance():
            advice = "Check that the label columns are the model's targets, in its order."
            if self._target.output.task == "classification":
                advice = f"Are the classes mixed up? {_NAME_THEM.format('dog,cat')}"
            raise InputError(
                "The model matches these labels no better than chance, or they are too few to "
                f"tell, so a calibration would mean nothing. {advice}"
            )

    def _right(self) -> int:
        return sum(count for (label, guess), count in self._pairs.items() if label == guess)

    def _another_order_fits(self) -> bool:
        """Judged on the classes that it moves, so that one swap shows among many that are right."""
        classes, places = np.unique([*self._pairs], return_inverse=True)
        table = np.zeros((len(classes), len(classes)), np.int32)
        table[*places.T] = list(self._pairs.values())
        own, best = linear_sum_assignment(table, maximize=True)
        moved = own[own != best]
        return _clearly_more(table[moved, best[moved]].sum(), table[moved, moved].sum())

    def _beats_chance(self) -> bool:
        """By correlation and not by accuracy: a rare class may be ranked well, yet never chosen."""
        output, count = self._target.output, self._sums[0]
        a, b, aa, bb, ab = self._sums[1:] / np.maximum(count, 1)
        varied = (aa - a * a > 1e-12 * aa) & (bb - b * b > 1e-12 * bb)
        if not varied.any():  # Where the labels are all alike, only being right is left.
            total, rate = self._pairs.total(), 1 / (output.class_count or len(count))
            return self._right() - total * rate > CLEARLY * math.sqrt(total * rate * (1 - rate))
        spread = ((aa - a * a) * (bb - b * b))[varied]
        scores = (ab - a * b)[varied] * np.sqrt(count[varied] / spread)
        variance = float(len(scores))
        if output.task == "classification":  # Each class is the absence of the others.
            variance *= len(scores) / max(len(scores) - 1, 1)
        return bool(scores.sum() > CLEARLY * math.sqrt(variance))


def _clearly_more(more: int, fewer: int) -> bool:
    return more - fewer > CLEARLY * math.sqrt(more + fewer)
