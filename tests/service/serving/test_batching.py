"""Requests submitted in one turn of the event loop are certain to meet in the batcher."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from prometheus_client import REGISTRY
from serving import ENDLESS, assert_close, eventually, rows

from dropserve import InputError
from dropserve.runtime.answers.options import Options
from dropserve.service.errors import Refusal
from dropserve.service.serving import merging, scheduler
from dropserve.service.serving.memory import Room
from dropserve.service.serving.scheduler import Job, Pace, Scheduler
from dropserve.service.serving.served import Served
from dropserve.service.settings import Settings


@pytest.fixture
def together(model, monkeypatch):
    """Give the answers to (inputs, options) pairs, and how many batches succeeded."""
    monkeypatch.setattr(scheduler, "BATCH_SECONDS", 1e6)

    def count(name):
        labels = [{"model": name, "kind": kind} for kind in ("predict", "uncertainty")]
        return sum(REGISTRY.get_sample_value("dropserve_batch_rows_count", one) for one in labels)

    async def run(name, requests):
        served = Served(name, model(name), Settings())
        before = count(name)
        prepared = [(model(name).prepare(x), options) for x, options in requests]
        jobs = [served.submit(*one, served.admit(*one), Room(1 << 30)) for one in prepared]
        answers = await asyncio.gather(*(job.answer for job in jobs), return_exceptions=True)
        return answers, count(name) - before

    return lambda name, requests: asyncio.run(run(name, requests))


def test_predictions_of_equal_shape_share_a_batch(together, model):
    sizes = [(1, 3), (2, 5), (3, 3), (1, 5)]
    inputs = [(np.arange(n * width).reshape(n, width), np.full(n, n)) for n, width in sizes]
    answers, runs = together("pair", [(one, None) for one in inputs])
    assert runs == 2
    for one, answer in zip(inputs, answers, strict=True):
        for name, expected in model("pair").predict(one).items():
            assert_close(answer[name], expected)


def test_a_batched_estimate_equals_the_lone_one(together, model):
    early = {"samples": 1024, "tolerance": 0.003, "return_samples": True}
    asked = [{"seed": 1}, {"seed": 2}, early] * 4
    inputs = [rows(1 + index % 2, index) * (1 + index) / 4 for index in range(len(asked))]
    answers, runs = together("mlp", [(x, Options(**o)) for x, o in zip(inputs, asked, strict=True)])
    assert runs == 3
    assert len({len(answer["output"].samples) for answer in answers[2::3]}) > 1
    for x, options, answer in zip(inputs, asked, answers, strict=True):
        for field, expected in model("mlp").uncertainty(x, **options)["output"].arrays().items():
            assert_close(answer["output"].arrays()[field], expected)


def test_a_request_that_fails_in_the_network_fails_alone(together):
    good = np.arange(1, 9, dtype=np.float32)[None]
    (first, bad, last), _ = together("lookup", [(good, None), (good * 99, None), (good * 2, None)])
    assert isinstance(bad, InputError)
    assert (first["output"].item(), last["output"].item()) == (2, 6)


def test_rows_that_affect_each_other_are_neither_merged_nor_sliced(together, model):
    inputs = [rows(2, 0), rows(3, 1)]
    answers, runs = together("centred", [(x, None) for x in inputs])
    assert runs == 2
    for x, answer in zip(inputs, answers, strict=True):
        assert_close(answer["output"], x - x.mean(0))
    with pytest.raises(StopIteration):
        next(merging.predict(model("centred"), [{"x": rows(5)}], None, work=1))


def test_a_large_prediction_runs_in_slices(model):
    work = 2.5 * model("mlp").needs({"x": rows(1)}).work
    steps = merging.predict(model("mlp"), [{"x": rows(5)}], None, work)
    assert [next(steps) for _ in range(2)] == [None] * 2
    with pytest.raises(StopIteration) as done:
        next(steps)
    assert_close(done.value.value[0]["output"], model("mlp").predict(rows(5))["output"])


def counting_batcher(patience, ran):
    """Its pace is 1,000 units of work a second, so a batch holds 100."""

    def start(jobs, budget):
        ran.append([job.work for job in jobs])
        yield
        return [{}] * len(jobs)

    return Scheduler(start, Pace(1e9, 1e6), patience, ("counting", "predict"))


def test_batches_are_budgeted_by_work_and_a_cancelled_job_never_runs():
    async def run():
        queue, jobs = counting_batcher(60, ran), [Job({}, None, 0, 1, work) for work in sizes]
        for job in jobs:
            queue.submit(job)
        jobs.pop().answer.cancel()
        await asyncio.gather(*(job.answer for job in jobs))

    ran, sizes = [], [60, 500, 50, 30, 1]
    asyncio.run(run())
    assert ran == [[60, 30], [50], [500]]


def test_too_much_queued_work_refuses_a_large_job_but_not_a_small_one():
    async def run():
        queue = counting_batcher(1, [])
        queue.submit(Job({}, None, 0, 1, 5000))
        queue.submit(Job({}, None, 0, 1, 10))
        with pytest.raises(Refusal, match="overloaded"):
            queue.submit(Job({}, None, 0, 1, 5000))

    asyncio.run(run())


def test_large_jobs_take_turns_in_the_room_and_an_abandoned_one_leaves_it():
    def start(jobs, budget):
        inside.add(jobs[0])
        for _ in range(3):
            time.sleep(scheduler.TURN_SECONDS)
            peaks.append(sum(job.memory for job in inside))
            yield
        inside.remove(jobs[0])
        return [{}]

    async def run():
        room = Room(100)
        queues = [Scheduler(start, Pace(1e9, 1), 60, ("room", "predict")) for _ in range(2)]
        sizes = [70, 60, 50, 40, 30, 20]
        jobs = [Job({}, None, None, 1, size, size, room) for size in sizes]
        for index, job in enumerate(jobs):
            queues[index % 2].submit(job)
        await asyncio.sleep(0)
        jobs.pop(1).abandon()
        await asyncio.gather(*(job.answer for job in jobs))
        await asyncio.wait_for(room.take(100), 10)

    inside, peaks = set(), []
    asyncio.run(run())
    assert len(peaks) == 5 * 3
    assert max(peaks) <= 100


def test_abandoning_a_job_stops_the_run_that_it_is_in(model):
    def start(jobs, budget):
        running.set()
        assert abandoned.wait(60)
        return (yield from merging.predict(model("mlp"), [{"x": rows(1)}], jobs[0].stop, budget))

    async def run():
        failed = asyncio.Queue()
        job = Job({}, None, None, 1, 1)
        Scheduler(start, Pace(1, 1), 60, ("stop", "predict"), failed.put_nowait).submit(job)
        await asyncio.to_thread(running.wait, 60)
        job.abandon()
        abandoned.set()
        return await asyncio.wait_for(failed.get(), 60)

    running, abandoned = threading.Event(), threading.Event()
    assert isinstance(asyncio.run(run()), TimeoutError)


def test_concurrent_callers_each_get_their_own_answer(server, model):
    def call(seed):
        x = rows(1 + seed % 3, seed)
        if seed % 7 == 0:
            assert server.post("/predict", model="mlp", inputs=[[seed]]).status_code == 400
        plain = server.outputs("/predict", model="mlp", inputs=x.tolist())
        sampled = server.outputs("/uncertainty", model="mlp", inputs=x.tolist(), seed=seed % 2)
        assert_close(plain["output"], model("mlp").predict(x)["output"])
        expected = model("mlp").uncertainty(x, seed=seed % 2)["output"]
        assert_close(sampled["output"]["mean"], expected.mean)

    model("mlp")
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(call, range(128)))


def test_others_are_answered_during_a_large_job_which_ends_when_its_caller_goes(server):
    started, gone = (
        server.metric("queue_seconds_count"),
        server.metric("errors_total", status="499"),
    )
    with server.begin("/uncertainty", **ENDLESS):
        eventually(lambda: server.metric("queue_seconds_count") > started)
        assert server.http.get("/readyz").status_code == 200
        server.outputs("/predict", model="mlp", inputs=rows(1).tolist())
        server.outputs("/uncertainty", model="mlp", inputs=rows(1).tolist())
        assert server.metric("errors_total", status="499") == gone
    eventually(lambda: server.metric("errors_total", status="499") == gone + 1)
    eventually(lambda: server.workers()[0].cpu_percent(0.2) < 10, seconds=10)
