"""The user's rows, cut into batches for calibration and others on which to judge the result."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ...runtime.answers.options import MAX_SAMPLES
from ...runtime.bundle.manifest import Manifest, Site, TensorSpec
from ...runtime.rows import Arrays, count_rows, row_size, take_rows
from ...runtime.uncertainty.noise import Ensemble
from ...runtime.uncertainty.plan import plan, spans
from ...runtime.uncertainty.rare_drops import varies

# More rows than this move neither the ranges nor the verdict.
MOST_ROWS = 512
# A quarter of the rows is held out, once there are this many.
FEWEST_ROWS = 8
# In elements: the inputs of a batch, and the widest activation of a calibration run.
_BATCH_SIZE = 1 << 11
_RUN_WIDTH = 1 << 21
_BATCH_ROWS = 16
_SAMPLES_PER_ROW = 4
_FEWEST_SAMPLES = 128


@dataclass(frozen=True)
class Examples:
    calibration: list[Arrays]
    # The calibration batches again, where there are too few rows to hold any out.
    judged: list[Arrays]

    @property
    def held_out(self) -> bool:
        return self.judged is not self.calibration


def distinct_rows(example: Arrays, specs: Sequence[TensorSpec]) -> np.ndarray:
    """In a fixed random order, since files are often sorted by class. A copy is no new evidence."""
    found: dict[bytes, int] = {}
    for row in np.random.default_rng(0).permutation(count_rows(example, specs)).tolist():
        arrays = take_rows(example, specs, slice(row, row + 1)).values()
        digest = hashlib.sha256(b"".join(a.tobytes() for a in arrays)).digest()
        found.setdefault(digest, row)
        if len(found) == MOST_ROWS:
            break
    return np.array(list(found.values()))


def split_examples(example: Arrays, manifest: Manifest) -> Examples:
    rows = distinct_rows(example, manifest.inputs)
    size = int(np.clip(_BATCH_SIZE // row_size(example, manifest.inputs), 2, _BATCH_ROWS))

    def batches(chosen: np.ndarray) -> list[Arrays]:
        parts = np.array_split(chosen, max(1, len(chosen) // size))
        return [take_rows(example, manifest.inputs, part) for part in parts]

    if len(rows) < FEWEST_ROWS:
        every = batches(rows)
        return Examples(every, every)
    held = len(rows) // 4
    return Examples(batches(rows[held:]), batches(rows[:held]))


def varied_ensemble(sites: Sequence[Site], samples: int, seed: int) -> Ensemble:
    """An ensemble of at least that size in which something drops."""
    while not varies(ensemble := Ensemble(sites, samples, seed)) and samples < MAX_SAMPLES:
        samples *= 2
    return ensemble


def noisy_feeds(batches: Sequence[Arrays], manifest: Manifest) -> Iterator[Arrays]:
    """The sampler's inputs under its real noise, with other sub-networks for each row."""
    sampler, specs = manifest.sampler, manifest.inputs
    assert sampler is not None
    parts = batches
    if manifest.batchable:
        parts = [
            take_rows(batch, specs, slice(row, row + 1))
            for batch in batches
            for row in range(count_rows(batch, specs))
        ]
    samples = max(_SAMPLES_PER_ROW, -(-_FEWEST_SAMPLES // len(parts)))
    # Seed 0 is the one that agreement is measured with.
    for seed, part in enumerate(parts, 1):
        ensemble = varied_ensemble(sampler.sites, samples, seed)
        for span in spans(ensemble):
            for chunk in plan(ensemble, span, _RUN_WIDTH if sampler.mode == "shared" else 0):
                yield part | chunk.feeds
