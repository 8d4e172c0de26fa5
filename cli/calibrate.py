"""Fit a temperature or noise, and conformal thresholds, on held-out data; write a new bundle."""

import argparse

from .jobs import LABEL_OPTIONS, configure_job, configure_labels, job_options, warn


def configure(parser: argparse.ArgumentParser) -> None:
    configure_job(parser, "NEW_DIR", "the calibrated bundle's folder")
    configure_labels(parser)


def run(args: argparse.Namespace) -> None:
    from ..offline.calibrate import calibrate
    from ..offline.read.data import shown
    from ..runtime.uncertainty.calibration import LEVELS

    fitted = calibrate(args.bundle, args.data, args.output, **job_options(args, *LABEL_OPTIONS))
    warn(fitted.notes)
    fit, ensemble = fitted.fit, fitted.calibration
    found = f"Temperature {fit.temperature:.3g} for each sample"
    if fit.mean_temperature != 1:
        found = f"Temperature {fit.mean_temperature:.3g} for the samples' mean"
    if noises := [f"{noise**0.5:.3g}" for noise in fit.noise_variance]:
        found = f"Noise of standard deviation {_first(noises)}"
    if pairs := list(zip(fit.noise_scale, fit.noise_power, strict=True)):
        laws = _first([f"{scale:.3g} * v^{power:.3g}" for scale, power in pairs])
        found = f"Noise of variance {laws}, where v is the network's own"
    print(f"{found}, from {fitted.fit_rows:,} rows.")
    most = len(fit.thresholds) / LEVELS
    print(f"Thresholds for a coverage of up to {most}, from the other {fitted.threshold_rows:,}.")
    print(f"Wrote {shown(args.output)}, for {ensemble.samples} samples of seed {ensemble.seed}.")


def _first(words: list[str]) -> str:
    return ", ".join(words[:8] + ["..."] * (len(words) > 8))
