"""How far the estimate moves from seed to seed, for each number of samples."""

from collections.abc import Sequence

import numpy as np

from ...errors import InputError
from ...runtime.answers.options import Options
from ...runtime.bundle.manifest import Manifest, Output
from ...runtime.model import Model
from ...runtime.rows import Arrays, count_rows, join_key, join_rows
from ..feed.progress import progress_bar
from .answers import Predictions, pick, sampled_answer

SAMPLES = (4, 8, 16, 32, 64, 128)
MAX_ROWS = 200


def rows_needed(total: int, run_rows: int) -> int:
    """As many as cost about what the evaluation itself does, and more where rows are cheap."""
    return min(total, MAX_ROWS, max(total // 50, run_rows // 16, 1))


def add_probe(groups: list[Arrays], arrays: Arrays, manifest: Manifest, run_rows: int) -> None:
    """Join the rows to the last group if they fit, since each group runs once for every seed."""
    key, specs = join_key(arrays, manifest), manifest.inputs
    alike = groups and key and key == join_key(groups[-1], manifest)
    if alike and count_rows(groups[-1], specs) + count_rows(arrays, specs) <= run_rows:
        arrays = join_rows([groups.pop(), arrays], specs)
    groups.append(arrays)


def error_against_samples(
    model: Model, groups: Sequence[Arrays], output: Output, progress: bool
) -> dict[str, list[float]]:
    """The mean is unbiased over seeds, so its spread between them is its error.

    For a classifier it is that of the likeliest class's probability.
    """
    sampler = model.monte_carlo()
    seeds = {samples: range(min(16, max(4, 256 // samples))) for samples in SAMPLES}
    curve: dict[str, list[float]] = {"samples": [], "error": []}
    total = sum(samples * len(some) for samples, some in seeds.items())
    with progress_bar(total, "Error against samples", progress, "samples") as bar:
        for samples, some in seeds.items():
            ensembles = [Options(samples, seed) for seed in some]
            try:
                for options in ensembles:
                    sampler.check(options)
            except InputError:  # Too few for anything to drop, so not a choice that users have.
                bar.update(samples * len(some))
                continue
            squares = []
            for arrays in groups:
                estimates = (sampler.estimate(arrays, one)[output.name] for one in ensembles)
                squares += _squared_errors([sampled_answer(one, output) for one in estimates])
            curve["samples"].append(samples)
            curve["error"].append(float(np.sqrt(np.mean(squares))))
            bar.update(samples * len(some))
    return curve


def _squared_errors(answers: Sequence[Predictions]) -> list[float]:
    """For each row, the mean over its positions."""
    values = [answer.value for answer in answers]
    if values[0].ndim == 3:
        likeliest = np.sum(values, axis=0).argmax(-1)
        values = [pick(value, likeliest) for value in values]
    return np.var(values, axis=0, ddof=1, dtype=np.float64).mean(axis=1).tolist()
