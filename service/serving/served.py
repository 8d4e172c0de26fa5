"""One version of one bundle, loaded and warmed, with its queues."""

from collections.abc import Callable, Sequence
from functools import partial

from ...errors import InputError, UncertaintyUnavailableError
from ...runtime.answers.options import Options
from ...runtime.model import Model
from ...runtime.rows import Arrays, join_key
from .. import metrics
from ..errors import too_large
from ..settings import Settings
from . import merging
from .admission import Admission, Ticket
from .memory import FREE_BYTES, Room
from .scheduler import Job, Pace, Scheduler, StartSteps
from .warming import warm

# A request that cannot be cut finer than this runs beside the others, and not among them.
LONG_SECONDS = 0.25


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
        self.admit = Admission(model, settings, trial.inputs)

        def queues(kind: str, start: StartSteps, pace: Pace) -> tuple[Pace, Scheduler, Scheduler]:
            given = start, pace, settings.limits.seconds / 2, (name, kind), on_error
            return pace, Scheduler(*given), Scheduler(*given)

        # Each queue has its thread, so that no Monte Carlo job can hold up a prediction.
        predict = partial(_predict, model, settings.limits.reply_values)
        self._plain = queues("predict", predict, trial.predicting)
        self._sampled = queues("uncertainty", partial(_sample, name, model), trial.sampling)

    def require_uncertainty(self, options: Options) -> None:
        if not self._settings.uncertainty:
            raise InputError("This server gives no uncertainty: it runs with --no-uncertainty.")
        if self.manifest.sampler is None:
            raise UncertaintyUnavailableError(self.manifest.no_sampler_reason)
        if options.samples > (limit := self._settings.limits.samples):
            raise InputError(f"samples must be a whole number from 2 to {limit}.")

    def submit(self, arrays: Arrays, options: Options | None, ticket: Ticket, room: Room) -> Job:
        """Queue validated arrays, with the ticket that `admit` gave them."""
        key = join_key(arrays, self.manifest)
        job = Job(arrays, options, key and (options, key), ticket.rows, ticket.work)
        pace, ordinary, large = self._sampled if options else self._plain
        if ticket.running > FREE_BYTES:
            job.memory, job.room = ticket.running, room
        (large if job.room or ticket.step > pace.work_in(LONG_SECONDS) else ordinary).submit(job)
        return job


def _predict(model: Model, most: int, jobs: Sequence[Job], budget: float) -> merging.Steps:
    answers = yield from merging.predict(model, [job.arrays for job in jobs], jobs[0].stop, budget)
    # Admission could only guess the size of such a reply.
    for answer in answers if model.sizes_follow_values else ():
        if (values := sum(array.size for array in answer.values())) > most:
            raise too_large(f"The answer holds {values:,} numbers", most, "reply-values")
    return answers


def _sample(name: str, model: Model, jobs: Sequence[Job], budget: float) -> merging.Steps:
    requests, options = [job.arrays for job in jobs], jobs[0].options
    assert options is not None
    whole = yield from merging.sample(model, requests, options, jobs[0].stop)
    metrics.count_estimates(name, model.manifest.sampled_outputs, whole)
    return merging.split_estimates(whole, requests, model.manifest)
