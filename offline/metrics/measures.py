"""Measure one kind of answer, plain or sampled, against the truth."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.stats import norm, spearmanr
from sklearn import metrics
from sklearn.calibration import calibration_curve

from ...errors import InputError
from ...runtime.bundle.manifest import Fit, Output
from ...runtime.uncertainty.calibration import threshold_for
from .answers import MIN_VARIANCE, Predictions, conformal_scores, noise_count
from .class_counts import COUNTED_COVERAGE, ClassCounts

BINS = 15
COVERAGES = (0.5, 0.8, 0.9, 0.95, 0.99)
CURVE_POINTS = 100
# Intervals are parted by width into this many groups of equal size.
WIDTH_GROUPS = 4
# What needs all positions at once is measured on a random sample of at most this many.
MAX_POSITIONS = 1 << 21
# A regression with more values than this is one signal, such as an image, and has no own targets.
MAX_TARGETS = 16
# scikit-learn takes a millisecond to check its arguments, so it is given this many values a call.
BUFFER_VALUES = 1 << 20

type Measures = dict[str, Any]


class Reservoir:
    """Columns of equal length, thinned evenly so that they stay within `MAX_POSITIONS`."""

    def __init__(self) -> None:
        self._parts: list[dict[str, np.ndarray]] = []
        self._size, self._rate = 0, 1.0
        self._random = np.random.default_rng(0)

    def add(self, columns: dict[str, np.ndarray]) -> None:
        self._keep(columns, self._rate)
        while self._size > MAX_POSITIONS:
            whole = self.columns()
            self._parts, self._size, self._rate = [], 0, self._rate / 2
            self._keep(whole, 0.5)

    def columns(self) -> dict[str, np.ndarray]:
        return {name: np.concatenate([p[name] for p in self._parts]) for name in self._parts[0]}

    def _keep(self, columns: dict[str, np.ndarray], rate: float) -> None:
        kept = self._random.random(len(next(iter(columns.values())))) < rate
        self._parts.append({name: column[kept] for name, column in columns.items()})
        self._size += int(kept.sum())


class Tally:
    """Takes a group of rows at a time, in memory that does not follow their number."""

    def __init__(self, output: Output, fit: Fit | None, names: Sequence[str]) -> None:
        """`names` are those of the classes or the targets, where they are known."""
        self._output, self._names = output, names if len(set(names)) == len(names) else ()
        levels = {c: threshold_for(fit, c) for c in COVERAGES} if fit else {}
        self._thresholds = {c: value for c, value in levels.items() if value is not None}
        self.positions = 0
        self._kept = Reservoir()
        self._sums: dict[Any, float] = defaultdict(float)
        self._waiting: list[tuple[np.ndarray, np.ndarray]] = []
        self._waiting_values = 0
        self._classes = ClassCounts(output, self._thresholds.get(COUNTED_COVERAGE))
        self._dense = False

    def add(self, answer: Predictions, truth: np.ndarray) -> None:
        labelled = ~np.isnan(truth)
        self.positions += int(labelled.sum())
        self._dense = self._dense or truth.shape[1] > 1
        columns = {name: doubt[labelled] for name, doubt in answer.doubts.items()}
        value, label = answer.value[labelled], truth[labelled]
        if self._output.activation:
            columns |= {"top": value.max(-1).clip(0, 1), "wrong": value.argmax(-1) != label}
            if self._waiting and self._waiting[0][0].shape[1] != value.shape[1]:
                raise InputError("The number of classes differs from row to row.")
            self._classes.add(answer, truth)
            self._waiting.append((value, label.astype(np.intp)))
            self._waiting_values += value.size
            if self._waiting_values >= BUFFER_VALUES:
                self._flush()
        else:
            which = np.nonzero(labelled)[1] % noise_count(self._output)
            columns |= {"truth": label, "value": value.astype(np.float64), "which": which}
            if answer.variance is not None:
                columns["predictive"] = answer.variance[labelled]
        self._kept.add(columns)
        if self._thresholds:
            self._add_conformal(answer, truth)

    def measures(self) -> Measures:
        kept = self._kept.columns()
        found = self._classification(kept) if self._output.activation else self._values(kept)
        for name in ("conformal_coverage", "conformal_size") if self._thresholds else ():
            count = self._sums["labelled rows"]
            found[name] = {str(c): self._sums[name, c] / count for c in self._thresholds}
        if not self._output.activation and 1 < noise_count(self._output) <= MAX_TARGETS:
            found["targets"] = {
                self._name(k): self._target({n: v[kept["which"] == k] for n, v in kept.items()})
                for k in np.unique(kept["which"])
            }
        return found

    def _name(self, index: int) -> str:
        return self._names[index] if index < len(self._names) else str(index)

    def _values(self, kept: dict[str, np.ndarray]) -> Measures:
        found = _regression(kept)
        if "predictive" in kept:
            found["coverage_by_width"] = _by_width(kept, self._thresholds.get(COUNTED_COVERAGE))
        return found

    def _target(self, kept: dict[str, np.ndarray]) -> Measures:
        """Targets may differ in their units, and measures of them all are then the largest's."""
        found = self._values(kept)
        for coverage, threshold in self._thresholds.items():
            reach = threshold * np.sqrt(kept["predictive"], dtype=np.float64)
            inside = abs(kept["truth"] - kept["value"]) <= reach
            found.setdefault("conformal_coverage", {})[str(coverage)] = inside.mean()
            found.setdefault("conformal_size", {})[str(coverage)] = 2 * reach.mean()
        return found

    def _add_conformal(self, answer: Predictions, truth: np.ndarray) -> None:
        """Each row counts once, however many positions it has, as in the calibration."""
        rows = ~np.isnan(truth).all(axis=1)
        scores = conformal_scores(answer, truth, self._output)[rows]
        self._sums["labelled rows"] += int(rows.sum())
        for coverage, threshold in self._thresholds.items():
            inside = (scores <= threshold).sum(axis=1) / (~np.isnan(scores)).sum(axis=1)
            if answer.variance is not None:
                size = 2 * threshold * np.sqrt(answer.variance[rows]).mean(axis=1)
            elif self._output.task == "multilabel":
                size = (-answer.value[rows, :, 1] <= threshold).sum(axis=1)
            else:
                size = (-answer.value[rows] <= threshold).sum(axis=2).mean(axis=1)
            self._sums["conformal_coverage", coverage] += float(inside.sum())
            self._sums["conformal_size", coverage] += float(size.sum())

    def _flush(self) -> None:
        if self._waiting_values:
            values, truth = (np.concatenate(part) for part in zip(*self._waiting, strict=True))
            p = values.astype(np.float64).clip(0)
            p /= p.sum(axis=1, keepdims=True)
            classes, guess = np.arange(p.shape[1]), p.argmax(axis=1)
            self._sums["accuracy"] += metrics.accuracy_score(truth, guess, normalize=False)
            self._sums["nll"] += metrics.log_loss(truth, p, labels=classes, normalize=False)
            self._sums["brier"] += metrics.brier_score_loss(truth, p, labels=classes) * len(p)
        self._waiting, self._waiting_values = [], 0

    def _classification(self, kept: dict[str, np.ndarray]) -> Measures:
        self._flush()
        top, wrong = kept.pop("top").astype(np.float64), kept.pop("wrong")
        found: Measures = {n: self._sums[n] / self.positions for n in ("accuracy", "nll", "brier")}
        accuracy, confidence = calibration_curve(
            ~wrong, top, pos_label=True, n_bins=BINS, strategy="uniform"
        )
        counts = np.bincount(np.searchsorted(np.linspace(0, 1, BINS + 1)[1:-1], top))
        counts = counts[counts > 0]
        found["ece"] = np.average(np.abs(accuracy - confidence), weights=counts)
        if counts_by_class := self._classes.found():
            found["classes"] = {self._name(k): one for k, one in counts_by_class.items()}
        if self._dense and self._output.task == "classification":
            found["mean_iou"] = self._classes.mean_iou()
        return found | {
            "reliability": {"confidence": confidence, "accuracy": accuracy, "count": counts},
            "error_auroc": {name: auroc(wrong, doubt) for name, doubt in kept.items()},
            "risk_coverage": {name: _risk_coverage(wrong, doubt) for name, doubt in kept.items()},
        }


def auroc(positive: np.ndarray, doubt: np.ndarray) -> float | None:
    """The chance that a positive is doubted more than a negative; None without one of each."""
    return metrics.roc_auc_score(positive, doubt) if 0 < positive.sum() < len(positive) else None


def _regression(kept: dict[str, np.ndarray]) -> Measures:
    errors, which = kept["truth"] - kept["value"], kept["which"]
    # The plain network has no variance, so it gets the best constant one for each of its values.
    constant = np.bincount(which, errors**2)[which] / np.bincount(which)[which]
    scale = np.sqrt(np.maximum(kept.get("predictive", constant), MIN_VARIANCE, dtype=np.float64))
    found = {
        "rmse": metrics.root_mean_squared_error(kept["truth"], kept["value"]),
        "nll": -norm.logpdf(errors, scale=scale).mean(),
        "coverage": {
            str(c): np.mean(abs(errors) <= norm.interval(c)[1] * scale) for c in COVERAGES
        },
    }
    for name in (name for name in ("variance", "predictive_variance") if name in kept):
        curve = _risk_coverage(errors**2, kept[name])
        # Within each value, or else one of a larger scale would pass for a less certain one.
        pairs = [(kept[name][which == k], abs(errors[which == k])) for k in np.unique(which)]
        ranked = [spearmanr(*pair).statistic for pair in pairs if all(map(np.ptp, pair))]
        found.setdefault("error_correlation", {})[name] = np.mean(ranked) if ranked else None
        found.setdefault("risk_coverage", {})[name] = curve | {"risk": np.sqrt(curve["risk"])}
    return found


def _by_width(kept: dict[str, np.ndarray], threshold: float | None) -> Measures:
    """How often the intervals hold the truth, from the narrowest group of them to the widest.

    They are the conformal ones where there is a threshold, and otherwise those of a normal law.
    """
    factor = norm.interval(COUNTED_COVERAGE)[1] if threshold is None else threshold
    reach, which = factor * np.sqrt(kept["predictive"], dtype=np.float64), kept["which"]
    # Ranked within each value, or else the groups would only tell large targets from small ones.
    counts = np.bincount(which)
    ranks = np.empty_like(which)
    ranks[np.lexsort((reach, which))] = np.arange(len(which))
    groups = (ranks - (counts.cumsum() - counts)[which]) * WIDTH_GROUPS // counts[which]
    inside = abs(kept["truth"] - kept["value"]) <= reach
    members = [groups == group for group in np.unique(groups)]
    return {
        "asked": COUNTED_COVERAGE,
        "conformal": threshold is not None,
        "count": [int(some.sum()) for some in members],
        "width": [2 * reach[some].mean() for some in members],
        "coverage": [inside[some].mean() for some in members],
    }


def _risk_coverage(loss: np.ndarray, doubt: np.ndarray) -> dict[str, np.ndarray]:
    """For thresholds on the doubt: the share of positions at or below each, and their mean loss."""
    order = np.argsort(doubt)
    shares = np.arange(1, CURVE_POINTS + 1) / CURVE_POINTS
    thresholds = np.unique(np.quantile(doubt, shares, method="inverted_cdf"))
    counts = doubt[order].searchsorted(thresholds, side="right")
    risk = loss[order].cumsum()[counts - 1] / counts
    return {"threshold": thresholds, "coverage": counts / len(doubt), "risk": risk}
