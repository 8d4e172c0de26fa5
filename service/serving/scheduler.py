"""The greedy batcher. It never waits: it runs whatever arrived while the last batch ran.

All of its state belongs to the event loop. Its one thread only advances a batch's steps.
"""

import asyncio
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from operator import attrgetter
from time import perf_counter
from typing import Any

from ...runtime.answers.options import Options
from ...runtime.engine.session import Stop
from ...runtime.rows import Arrays
from .. import metrics
from ..errors import overloaded
from .memory import Room
from .merging import Answer, Steps

# A batch holds about this much work; a longer one gives way to others this often, if it can.
BATCH_SECONDS = 0.1
TURN_SECONDS = 0.01
# How much of the measured pace survives each batch.
MEMORY = 0.9


@dataclass(eq=False, slots=True)
class Job:
    arrays: Arrays
    options: Options | None
    key: Hashable | None
    rows: int
    work: int
    # What it must take from that room before it starts, if it is large.
    memory: int = 0
    room: Room | None = None
    answer: asyncio.Future[Answer] = field(default_factory=asyncio.Future)
    queued: float = field(default_factory=perf_counter)
    started: bool = False
    # Only a job that runs alone may stop its run.
    stop: Stop | None = None

    def abandon(self) -> None:
        self.answer.cancel()
        if self.stop:
            self.stop.set()
        elif not self.started:
            self.arrays = {}

    def enter(self) -> bool:
        """Take its memory, if it can have that now."""
        return self.started or not self.room or self.room.take_now(self.memory)


type StartSteps = Callable[[Sequence[Job], float], Steps]


@dataclass(eq=False, slots=True)
class MergedJobs:
    jobs: list[Job]
    steps: Steps
    seconds: float = 0.0

    def advance(self) -> Sequence[Answer] | Exception | None:
        """Run for one turn. None means that there is more to do."""
        began = perf_counter()
        try:
            while perf_counter() - began < TURN_SECONDS:
                next(self.steps)
        except StopIteration as done:
            return done.value
        except Exception as error:
            return error
        finally:
            self.seconds += perf_counter() - began
        return None


@dataclass(slots=True)
class Pace:
    """Recent work, and the time that it took."""

    work: float
    seconds: float

    def add(self, work: int, seconds: float) -> None:
        self.work = MEMORY * self.work + work
        self.seconds = MEMORY * self.seconds + seconds

    def work_in(self, seconds: float) -> float:
        return seconds * self.work / self.seconds


async def _entered(job: Job) -> bool:
    """Wait for its memory. False if it was abandoned meanwhile."""
    assert job.room is not None
    taking = asyncio.create_task(job.room.take(job.memory))
    either: list[asyncio.Future[Any]] = [taking, job.answer]
    await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
    if not job.answer.done():
        return True
    if not taking.cancel():
        job.room.give(job.memory)
    return False


class Scheduler:
    """One queue and one thread. `start` makes a batch's steps, given the work that fits in one."""

    def __init__(
        self,
        start: StartSteps,
        pace: Pace,
        patience: float,
        labels: tuple[str, str],
        on_error: Callable[[Exception], None] | None = None,
    ) -> None:
        self._on_error = on_error
        self._start, self._pace, self._patience = start, pace, patience
        self._jobs: list[Job] = []
        self._batches: dict[Job, MergedJobs] = {}
        self._backlog = 0
        self._task: asyncio.Task[None] | None = None
        self._thread = ThreadPoolExecutor(1, "-".join(labels))
        self._queue_seconds = metrics.QUEUE_SECONDS.labels(*labels)
        self._compute_seconds = metrics.COMPUTE_SECONDS.labels(*labels)
        self._batch_rows = metrics.BATCH_ROWS.labels(*labels)

    def submit(self, job: Job) -> None:
        """Queue a job, or refuse it now if it would wait too long."""
        bearable = self._pace.work_in(self._patience)
        if self._backlog > bearable:
            # A job is not held up by more than its own size of any other. And small runs are
            # mostly overhead, so their pace says nothing of a job larger than all of them.
            most = min(job.work, self._pace.work)
            if sum(min(other.work, most) for other in self._jobs) > bearable:
                raise overloaded(f"more than {self._patience:g} s of work is queued")
        self._jobs.append(job)
        self._backlog += job.work
        if self._task is None:
            self._task = asyncio.create_task(self._drain())

    async def _drain(self) -> None:
        loop, oldest = asyncio.get_running_loop(), True
        try:
            while self._forget_finished():
                # The oldest job's turns finish everything; the smallest's keep it from a long wait.
                job = self._jobs[0] if oldest else min(self._jobs, key=attrgetter("work"))
                oldest = not oldest
                if not job.enter():
                    # Jobs that have their memory must end before this one can have it.
                    job = next((other for other in self._jobs if other.started), job)
                    if not (job.started or await _entered(job)):
                        continue
                batch = self._batches.get(job) or self._gather(job)
                outcome = await loop.run_in_executor(self._thread, batch.advance)
                if outcome is not None:
                    self._settle(batch, outcome)
                # An abandoned batch's memory goes with the last reference to its steps.
                del batch, outcome
        finally:
            self._task = None

    def _forget_finished(self) -> bool:
        for job in self._jobs:
            if job.room and job.started and job.answer.done():
                job.room.give(job.memory)
        self._jobs = [job for job in self._jobs if not job.answer.done()]
        self._batches = {job: b for job, b in self._batches.items() if not job.answer.done()}
        self._backlog = sum(job.work for job in self._jobs)
        return bool(self._jobs)

    def _gather(self, first: Job) -> MergedJobs:
        budget = self._pace.work_in(BATCH_SECONDS)
        jobs, work = [first], first.work
        for job in self._jobs if first.key is not None else ():
            fits = not job.started and job is not first and work + job.work <= budget
            if fits and job.key == first.key and not job.answer.done() and job.enter():
                jobs.append(job)
                work += job.work
        first.stop = Stop() if len(jobs) == 1 else None
        batch, now = MergedJobs(jobs, self._start(jobs, budget)), perf_counter()
        for job in jobs:
            self._batches[job] = batch
            if not job.started:
                job.started = True
                self._queue_seconds.observe(now - job.queued)
        return batch

    def _settle(self, batch: MergedJobs, outcome: Sequence[Answer] | Exception) -> None:
        if isinstance(outcome, Exception):
            if self._on_error:
                self._on_error(outcome)
            for job in batch.jobs:
                self._batches.pop(job, None)
                # Which of several is at fault is not known, so each runs again, alone.
                job.key = None
                if len(batch.jobs) == 1 and not job.answer.done():
                    job.answer.set_exception(outcome)
            return
        for job, answer in zip(batch.jobs, outcome, strict=True):
            if not job.answer.done():
                job.answer.set_result(answer)
        self._pace.add(sum(job.work for job in batch.jobs), batch.seconds)
        self._compute_seconds.observe(batch.seconds)
        self._batch_rows.observe(sum(job.rows for job in batch.jobs))
