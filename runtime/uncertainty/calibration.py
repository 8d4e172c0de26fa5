"""Apply what `dropserve calibrate` fitted: observation noise, prediction sets and intervals.

A temperature is applied earlier: to each sample in the reduction graph, or to their mean.
"""

import math
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from ...errors import InputError
from ..answers.estimate import NOISES, Estimate
from ..answers.options import Options
from ..bundle.manifest import Fit, Manifest, Output
from .statistics import Accumulator

# `Fit.thresholds[k]` gives the coverage `(k + 1) / LEVELS`.
LEVELS = 1000


def fit_of(manifest: Manifest, output: Output) -> Fit | None:
    return manifest.calibration.outputs.get(output.name) if manifest.calibration else None


def temperature_of(manifest: Manifest, output: Output) -> float:
    fit = fit_of(manifest, output)
    return fit.temperature if fit else 1.0


def require_fitted(manifest: Manifest, options: Options) -> None:
    """Refuse a request that the bundle's calibration, or its lack of one, cannot answer."""
    calibration = manifest.calibration
    fits = list(calibration.outputs.values()) if calibration else []
    noises = [name for name in options.fields or () if name in NOISES]
    if noises and not any(output.own_variance for output in manifest.outputs):
        need = "a network that predicts its own variance, exported with --variance."
        if "noise_variance" in noises:
            raise InputError(f"noise_variance needs {need}")
        if not any(fit.noise_variance for fit in fits):
            raise InputError(
                "predictive_variance needs a regression bundle from `dropserve calibrate`, "
                f"or {need}"
            )
    if calibration is None:
        if options.coverage is not None:
            raise InputError("coverage needs a calibrated bundle. `dropserve calibrate` makes one.")
        return
    asked = options.samples, options.seed, options.tolerance
    if asked != (calibration.samples, calibration.seed, None):
        raise InputError(
            f"This bundle is calibrated for samples={calibration.samples} and "
            f"seed={calibration.seed}, with no tolerance. Ask for those, or calibrate "
            "again with other --samples and --seed."
        )
    if options.coverage and None in [threshold_for(fit, options.coverage) for fit in fits]:
        most = min(len(fit.thresholds) for fit in fits)
        advice = " Calibrate on more rows." if most < LEVELS - 1 else ""
        raise InputError(f"This calibration supports a coverage of up to {most / LEVELS}.{advice}")


def calibrated(
    sums: Accumulator, wanted: Collection[str], output: Output, fit: Fit, coverage: float | None
) -> Estimate:
    """The estimate of `sums`, with the fields that a calibration adds."""
    needed = ("mean", "variance", *NOISES)
    estimate = sums.estimate({*wanted, *needed}, fit.mean_temperature)
    mean, variance = estimate.mean, estimate.variance
    assert mean is not None
    assert variance is not None
    threshold = None if coverage is None else threshold_for(fit, coverage)
    if output.activation is None:
        if estimate.noise_variance is None:
            noise = _by_value(fit.noise_variance, output).astype(variance.dtype)
        else:
            scale, power = _by_value(fit.noise_scale, output), _by_value(fit.noise_power, output)
            with np.errstate(over="ignore"):
                noise = (scale * estimate.noise_variance**power).astype(variance.dtype)
            estimate = replace(estimate, noise_variance=noise)
        total = variance + noise
        estimate = replace(estimate, predictive_variance=total)
        if threshold is not None:
            reach = threshold * np.sqrt(total)
            estimate = replace(estimate, lower=mean - reach, upper=mean + reach)
    elif threshold is not None:
        estimate = replace(estimate, prediction_set=class_scores(mean, output) <= threshold)
    unwanted = [name for name in needed if name not in wanted]
    return replace(estimate, **dict.fromkeys(unwanted))  # type: ignore[arg-type]


def _by_value(fitted: tuple[float, ...], output: Output) -> np.ndarray:
    """One number for each value of a row, or one for them all, ready to broadcast."""
    shape = [size if isinstance(size, int) else 1 for size in output.shape]
    return np.array(fitted, np.float64).reshape(shape if len(fitted) > 1 else [1] * len(shape))


def class_scores(mean: np.ndarray, output: Output) -> np.ndarray:
    """How badly each class fits: its probability, negated so that a tiny one keeps its digits."""
    if not output.is_binary:
        return -mean
    if output.class_axis is None:
        return np.stack([mean - 1, -mean], -1)
    return np.concatenate([mean - 1, -mean], output.class_axis)


def threshold_for(fit: Fit, coverage: float) -> float | None:
    """That of the next level up, or None where the calibration had too few rows for it."""
    level = max(1, math.ceil(round(coverage * LEVELS, 6)))
    return fit.thresholds[level - 1] if level <= len(fit.thresholds) else None
