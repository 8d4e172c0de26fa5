"""Prometheus metrics. No label takes its value from a caller, so the series are bounded."""

import os
from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np
from prometheus_client import REGISTRY, CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

from ..runtime.answers.estimate import Estimate, rows_first
from ..runtime.answers.ragged import is_ragged
from ..runtime.bundle.manifest import Output

FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
# Observing a row costs more than predicting it with a small model.
MAX_OBSERVED_ROWS = 64


def _decades(low: int, high: int, steps: Sequence[float] = (1, 2.5, 5)) -> list[float]:
    return [float(f"{step}e{power}") for power in range(low, high) for step in steps]


def _histogram(name: str, meaning: str, labels: list[str], buckets: Sequence[float]) -> Histogram:
    return Histogram(f"dropserve_{name}", meaning, labels, buckets=buckets)


_SECONDS = _decades(-4, 2)
_LANE, _ROUTE, _OUTPUT = ["model", "kind"], ["model", "route"], ["model", "output"]

REQUESTS = Counter("dropserve_requests", "Inference requests, by status.", [*_ROUTE, "status"])
ERRORS = Counter("dropserve_errors", "Inference requests that failed.", [*_ROUTE, "status"])
SAMPLES = Counter("dropserve_samples", "Samples drawn, summed over rows.", ["model"])
RELOADS = Counter("dropserve_reloads", "Replaced bundles, by outcome.", ["model", "outcome"])
REQUEST_SECONDS = _histogram("request_seconds", "From headers to reply.", _ROUTE, _SECONDS)
QUEUE_SECONDS = _histogram("queue_seconds", "A request's wait for its batch.", _LANE, _SECONDS)
COMPUTE_SECONDS = _histogram("compute_seconds", "The time that a batch ran.", _LANE, _SECONDS)
BATCH_ROWS = _histogram("batch_rows", "Rows in a batch.", _LANE, [2**n for n in range(17)])
UNCERTAINTY = {
    name: _histogram(name, f"A row's {name}, averaged over its elements.", _OUTPUT, buckets)
    for name, buckets in {
        "variance": _decades(-10, 10, (1, 3)),
        "entropy": _decades(-4, 1, (1, 2, 3, 5, 7)),
        "mutual_information": _decades(-6, 1),
    }.items()
}


def count_request(model: str, route: str, status: int, seconds: float) -> None:
    counters, duration = _request_series(model, route, status)
    for counter in counters:
        counter.inc()
    duration.observe(seconds)


@cache
def _request_series(model: str, route: str, status: int) -> tuple[list[Counter], Histogram]:
    counters = [REQUESTS, ERRORS] if status >= 400 else [REQUESTS]
    return [c.labels(model, route, status) for c in counters], REQUEST_SECONDS.labels(model, route)


def count_estimates(
    model: str, outputs: Sequence[Output], estimates: Mapping[str, Estimate]
) -> None:
    SAMPLES.labels(model).inc(int(next(iter(estimates.values())).samples_used.sum()))
    for output in outputs:
        arrays = estimates[output.name].arrays()
        for name in UNCERTAINTY.keys() & arrays.keys():
            series = UNCERTAINTY[name].labels(model, output.name)
            array = arrays[name]
            for value in _row_means(array if is_ragged(array) else rows_first(array, output, name)):
                series.observe(value)


def _row_means(rows: np.ndarray) -> list[float]:
    rows = rows[:: -(-len(rows) // MAX_OBSERVED_ROWS)]
    if is_ragged(rows):
        rows = np.array([row.mean() for row in rows])
    means = rows.reshape(len(rows), -1).mean(axis=1)
    # One NaN would stay in the histogram's sum for ever.
    return means[np.isfinite(means)].tolist()


def exposition() -> bytes:
    """The metrics of every worker, in Prometheus's text format."""
    if FOLDER_VARIABLE not in os.environ:
        return generate_latest(REGISTRY)
    registry = CollectorRegistry()
    MultiProcessCollector(registry)
    return generate_latest(registry)
