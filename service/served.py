"""One version of one bundle, loaded and warmed, with its queues."""

from collections.abc import Callable, Sequence
from functools import partial

from ..errors import InputError, UncertaintyUnavailableError
from ..runtime.manifest import BATCH
from ..runtime.model import Model
from ..runtime.options import Options, options_for
from ..runtime.rows import Arrays, count_rows, join_key, row_size
from ..runtime.statistics import MOMENTS
from . import batches, metrics
from .batcher import Batcher, Job, Pace
from .errors import too_large
from .settings import Settings
from .warming import warm


class Served:
    """A request keeps the one that it began with, so a swap cannot change its answer."""

    def __init__(
        self,
        name: str,
        model: Model,
        settings: Settings,
        on_error: Callable[[Exception], None] | None = None,
    ) -> None:
        self.name, self.model, self.manifest = name, model, model.manifest
        self.version = model.version
        self.inputs = {spec.name: spec for spec in self.manifest.inputs}
        self.trial = trial = warm(model, uncertainty=settings.uncertainty)
        self._settings = settings

        self._batched = [name for name, spec in self.inputs.items() if spec.batch_axis is not None]
        self._trial_size = size = row_size(trial.inputs, self.manifest.inputs)
        self._fixed_values = self._growing_values = 0
        for output in self.manifest.outputs if trial.outputs else ():
            if any(isinstance(axis, str) and axis != BATCH for axis in output.shape):
                self._growing_values += trial.outputs[output.name].size
            else:
                self._fixed_values += trial.outputs[output.name].size

        # Predictions have a thread of their own, so that no Monte Carlo job can hold them up.
        patience = settings.limits.seconds / 2
        pace = Pace(size, trial.predict_seconds)
        self._plain = Batcher(partial(_predict, model), pace, patience, (name, "predict"), on_error)
        pace = Pace(size * options_for(self.manifest).samples, trial.sample_seconds)
        start = partial(_sample, name, model)
        self._sampled = Batcher(start, pace, patience, (name, "uncertainty"), on_error)

    def require_uncertainty(self, options: Options) -> None:
        if not self._settings.uncertainty:
            raise InputError("This server gives no uncertainty: it runs with --no-uncertainty.")
        if self.manifest.sampler is None:
            raise UncertaintyUnavailableError(self.manifest.no_sampler_reason)
        if options.samples > (limit := self._settings.limits.samples):
            raise InputError(f"samples must be a whole number from 2 to {limit}.")

    def submit(self, arrays: Arrays, options: Options | None) -> tuple[Job, int]:
        """Queue validated arrays. Also give about how many numbers their answer will hold."""
        limits = self._settings.limits
        rows = count_rows(arrays, self.manifest.inputs)
        if rows > limits.rows:
            raise too_large(f"The request has {rows:,} rows", limits.rows, "rows")
        size = sum([arrays[name].size for name in self._batched])
        values = rows * self._fixed_values + self._growing_values * size // self._trial_size
        if options:
            values *= len(options.fields or MOMENTS) + options.return_samples * options.samples
        if values > limits.reply_values:
            found = f"The reply would hold about {values:,} numbers"
            raise too_large(found, limits.reply_values, "reply-values")
        key = join_key(arrays, self.manifest)
        work = size * (options.samples if options else 1)
        job = Job(arrays, options, key and (options, key), rows, work)
        (self._sampled if options else self._plain).submit(job)
        return job, values


def _predict(model: Model, jobs: Sequence[Job], budget: float) -> batches.Steps:
    most_rows = max(1, int(budget * jobs[0].rows / jobs[0].work))
    return batches.predict(model, [job.arrays for job in jobs], most_rows)


def _sample(name: str, model: Model, jobs: Sequence[Job], budget: float) -> batches.Steps:
    requests, options = [job.arrays for job in jobs], jobs[0].options
    assert options is not None
    whole = yield from batches.sample(model, requests, options)
    metrics.count_estimates(name, model.manifest.sampled_outputs, whole)
    return batches.split_estimates(whole, requests, model.manifest)
