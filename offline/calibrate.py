"""Fit a calibration on held-out rows, and write it into a new bundle."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError, UncertaintyUnavailableError
from ..runtime.answers.estimate import Estimate, rows_first
from ..runtime.answers.finite import require_finite, require_finite_samples
from ..runtime.answers.options import Options
from ..runtime.bundle.folder import (
    MANIFEST,
    PLAIN,
    Bundle,
    read_bundle,
    read_manifest,
    staged,
    write_manifest,
)
from ..runtime.bundle.manifest import Calibration, Fit, Manifest, Output
from ..runtime.bundle.permissions import narrow
from ..runtime.model import Model, open_bundle
from ..runtime.rows import Arrays
from .feed.batches import Dataset
from .labels.labelled import EvaluationOptions, each_group, random_rows
from .labels.targets import Target
from .metrics.agreement import Agreement
from .metrics.answers import (
    aligned,
    classes_last,
    conformal_scores,
    noise_count,
    plain_answer,
    sampled_answer,
)
from .metrics.fitting import conformal_thresholds, fit_noise, fit_own_noise, fit_temperature

MIN_ROWS = 30
# The most logits, and the most scores, that are held. Beyond them, positions are sampled.
MAX_LOGITS = 1 << 24
MAX_SCORES = 1 << 21


@dataclass(frozen=True)
class Fitted:
    output: Output
    fit: Fit
    calibration: Calibration
    # The rows that gave the temperature or noise, and the others, which gave the thresholds.
    fit_rows: int
    threshold_rows: int
    notes: tuple[str, ...]


@dataclass(frozen=True)
class _Job:
    bundle: Bundle
    source: Dataset
    target: Target
    options: Options
    settings: EvaluationOptions
    agreement: Agreement

    def model(self, manifest: Manifest) -> Model:
        bundle = replace(self.bundle, manifest=manifest)
        return open_bundle(bundle, self.settings.device, self.settings.threads, "The bundle")

    def gather(
        self,
        title: str,
        model: Model,
        chosen: np.ndarray,
        most: int,
        columns: Callable[[Estimate, np.ndarray], list[np.ndarray]],
        *,
        samples: bool = False,
    ) -> list[np.ndarray]:
        """`columns` gives arrays of [rows, positions, ...], the first NaN where there is no label.

        Join about `most` labelled positions of each, and add weights that sum to one in each row.
        """
        options, sampler = replace(self.options, return_samples=samples), model.monte_carlo()
        sampler.check(options)

        def compute(arrays: Arrays, truth: np.ndarray) -> list[np.ndarray]:
            output = self.target.output
            estimate = sampler.estimate(arrays, options)[output.name]
            if estimate.samples is None:
                require_finite({output.name: estimate}, model.manifest)
            else:
                require_finite_samples(estimate.samples, output)
            return columns(estimate, truth)

        source = self.source
        if samples:
            rows = max(1, source.plan.run_rows * 16 // options.samples)
            source = replace(
                source, plan=replace(source.plan, run_rows=min(rows, source.plan.run_rows))
            )
        each, random, parts = max(1, most // chosen.sum()), np.random.default_rng(0), []
        for group in each_group(title, model, source, self.target, compute, self.settings, chosen):
            kept = ~np.isnan(group.result[0])
            for row in np.flatnonzero(kept.sum(axis=1) > each):
                kept[row, random.permutation(np.flatnonzero(kept[row]))[each:]] = False
            counts = kept.sum(axis=1)
            weights = 1 / counts.repeat(counts)
            parts.append([*(array[kept] for array in group.result), weights])
        joined = [np.concatenate(part) for part in zip(*parts, strict=True)]
        if joined[-1].sum() < MIN_ROWS // 6:
            raise InputError(f"Too few rows of {source.data.path} have a label to calibrate on.")
        return joined


def calibrate(
    bundle: str | os.PathLike[str],
    data: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    **options: Any,
) -> Fitted:
    """Write a copy of the bundle that is calibrated for one ensemble. `options` are `Settings`."""
    settings, original = EvaluationOptions(**options), read_bundle(bundle)
    manifest = original.manifest
    if manifest.sampler is None:
        raise UncertaintyUnavailableError(manifest.no_sampler_reason)
    _require_free(Path(destination), Path(bundle), manifest)
    source = settings.open(data, manifest)
    target, ensemble = settings.target(source, manifest), settings.ensemble(manifest)
    output, total = target.output, source.data.rows
    if total < MIN_ROWS:
        raise InputError(f"{data} has {total} rows, and a calibration needs at least {MIN_ROWS}.")
    notes = [*source.data.notes, *target.notes]
    others = {}
    if old := manifest.calibration:
        others = {name: fit for name, fit in old.outputs.items() if name != output.name}
        if others and (old.samples, old.seed) != (ensemble.samples, ensemble.seed):
            notes.append(
                f"Left out, being for other samples or seed: the fit of {', '.join(others)}."
            )
            others = {}

    def record(fit: Fit) -> Calibration:
        return Calibration(**ensemble.ensemble, outputs=others | {output.name: fit})

    def calibrated(fit: Fit) -> Manifest:
        return manifest.model_copy(update={"calibration": record(fit)})

    job = _Job(original, source, target, ensemble, settings, Agreement(target))
    with staged(destination) as folder:
        # The thresholds keep their promise only on rows that nothing else was fitted to.
        most = MAX_LOGITS // (ensemble.samples * (output.class_count or 1))
        first = random_rows(total, min(total // 3, max(most, MIN_ROWS)))
        fit = _temperature(job, first, most) if output.activation else _noise(job, first)
        thresholds = _thresholds(job, job.model(calibrated(fit)), ~first)
        job.agreement.require_the_models_order()
        job.agreement.require_better_than_chance()
        fit = fit.model_copy(update={"thresholds": thresholds})
        for name, content in original.files.items():
            (folder / name).write_bytes(content)
        write_manifest(folder, calibrated(fit))
        for path in folder, *folder.iterdir():
            narrow(path, like=Path(bundle, path.relative_to(folder)))
    return Fitted(output, fit, record(fit), int(first.sum()), int((~first).sum()), tuple(notes))


def _require_free(destination: Path, bundle: Path, manifest: Manifest) -> None:
    """Only another calibration of the same network is replaced, since that can be made again."""
    if destination.resolve() == bundle.resolve():
        raise InputError("A calibration is written as a new bundle. Choose another folder.")
    there = read_manifest(destination) if (destination / MANIFEST).exists() else manifest
    if there.files.get(PLAIN) != manifest.files[PLAIN]:
        raise InputError(
            f"{destination} holds the bundle of another network, so it was left as it is. "
            "Delete it, or choose another folder."
        )


def _temperature(job: _Job, chosen: np.ndarray, most: int) -> Fit:
    output = job.target.output

    def columns(estimate: Estimate, truth: np.ndarray) -> list[np.ndarray]:
        assert estimate.samples is not None
        # The estimate's own mean is NaN for a class that is ruled out with minus infinity.
        answer = plain_answer(estimate.samples.mean(axis=0), output)
        logits = [_logits(raw, output).reshape(answer.value.shape) for raw in estimate.samples]
        job.agreement.add(answer, truth := aligned(truth, answer))
        return [truth, np.stack(logits, axis=2)]

    # Without its activation the runtime gives logits, which do not saturate as probabilities do.
    model = job.model(job.bundle.manifest.as_raw())
    truth, logits, weights = job.gather("Temperature", model, chosen, most, columns, samples=True)
    return fit_temperature(logits, truth, weights)


def _logits(raw: np.ndarray, output: Output) -> np.ndarray:
    """One sample's logits with the classes last. A sigmoid is a softmax of two."""
    if output.activation == "softmax":
        values = classes_last(raw, output)
    else:
        yes = rows_first(raw, output)
        values = np.stack([1 - yes if output.activated else np.zeros_like(yes), yes], -1)
    return np.log(np.maximum(values, 1e-37)) if output.activated else values


def _noise(job: _Job, chosen: np.ndarray) -> Fit:
    output = job.target.output
    count = noise_count(output)

    def columns(estimate: Estimate, truth: np.ndarray) -> list[np.ndarray]:
        answer = sampled_answer(estimate, output)
        job.agreement.add(answer, truth := aligned(truth, answer))
        errors = truth - answer.value
        which = np.broadcast_to(np.arange(errors.shape[1]) % count, errors.shape)
        own = [answer.doubts["noise_variance"]] if output.own_variance else []
        return [errors, answer.doubts["variance"], *own, which]

    model = job.model(job.bundle.manifest.model_copy(update={"calibration": None}))
    *found, which, _ = job.gather("Noise", model, chosen, MAX_SCORES, columns)

    if len(np.unique(which)) < count:
        raise InputError(f"A value of {output.name!r} has too few labels to calibrate on.")
    by_value = ([column[which == k] for column in found] for k in range(count))
    if output.own_variance is None:
        return Fit(noise_variance=tuple(fit_noise(*one) for one in by_value))
    scales, powers = zip(*(fit_own_noise(*one) for one in by_value), strict=True)
    return Fit(noise_scale=scales, noise_power=powers)


def _thresholds(job: _Job, model: Model, chosen: np.ndarray) -> tuple[float, ...]:
    output = job.target.output

    def columns(estimate: Estimate, truth: np.ndarray) -> list[np.ndarray]:
        answer = sampled_answer(estimate, output)
        job.agreement.add(answer, truth := aligned(truth, answer))
        return [conformal_scores(answer, truth, output)]

    return conformal_thresholds(*job.gather("Thresholds", model, chosen, MAX_SCORES, columns))
