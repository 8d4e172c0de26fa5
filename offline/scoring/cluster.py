"""Score on Ray Data. This machine reads and writes; the actors need no shared disk."""

import logging
import os
import pickle
import socket
import warnings
from collections.abc import Generator, Iterator
from contextlib import chdir
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pyarrow as pa

from ...errors import DeviceError, DropserveError, InputError
from ...runtime.bundle.folder import read_bundle
from ...runtime.engine.device import DeviceChoice
from ...runtime.model import open_bundle
from ..feed.batches import Batch, Dataset
from .scorer import Scored, Scorer, ScoringTask

logger = logging.getLogger("dropserve")

# Losing workers this often, with no row done between, is no accident.
MAX_RESTARTS = 3
CONNECT_SECONDS = 10
# A task costs tens of milliseconds to schedule, so it holds as many batches as these allow.
TASK_BYTES = 8 << 20
TASK_ROWS = 1 << 14
TASKS_FOR_EACH_ACTOR = 32


@dataclass(frozen=True)
class Cluster:
    address: str
    device: DeviceChoice
    threads: int | None


def score_on_cluster(
    cluster: Cluster, bundle: Path, source: Dataset, job: ScoringTask
) -> Generator[Scored]:
    """The batches' results, in order. Where a worker is lost, the rest take up its rows."""
    if not (find_spec("ray") and find_spec("pandas")):
        raise DropserveError('--ray needs Ray. In a checkout, run: pip install ".[ray]"')
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray

    # Ray disconnects at exit. Doing so sooner, while its threads still fetch, ends the process.
    if not ray.is_initialized():
        _connect(cluster.address)
    stored = ray.put(read_bundle(bundle))
    done = failures = 0
    while True:
        try:
            for scored in _attempt(cluster, stored, source, job, done):
                done, failures = done + len(scored.errors), 0
                yield scored
            return
        # Ray would restart an actor itself, but waits for ever where its node has gone.
        except ray.exceptions.RayError as error:
            failures += 1
            if failures == MAX_RESTARTS:
                raise DropserveError(f"Ray's workers keep failing: {error}") from None
            logger.warning("A Ray worker was lost. Going on from the last finished row.")


def _connect(address: str) -> None:
    import ray

    host, _, port = address.rpartition(":")
    if address != "auto" and ("://" in host or not port.isdigit()):
        raise InputError("--ray takes HOST:PORT or auto, on a node of a cluster that is running.")
    try:
        if address != "auto":
            # Ray itself tries a wrong address for many minutes.
            socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS).close()
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise DropserveError(f"Ray cannot be reached at {address}: {error}") from None


def _attempt(
    cluster: Cluster, stored: Any, source: Dataset, job: ScoringTask, done: int
) -> Iterator[Scored]:
    import ray.data

    resources = ray.cluster_resources()
    gpus = 0 if cluster.device.name == "cpu" else int(resources.get("GPU", 0))
    if cluster.device.name.startswith("cuda") and not gpus:
        raise DeviceError("The Ray cluster has no GPU. Add one, or choose the device cpu.")
    threads = cluster.threads or 1
    room = sum(int(n["Resources"].get("CPU", 0)) // threads for n in ray.nodes() if n["Alive"])
    if not room:
        raise DeviceError(f"No node of the Ray cluster has {threads} CPUs. Lower --threads.")
    actors = gpus or room

    start: Any = ray.data.from_items([{"done": done}])
    context = start.context
    context.execution_options.preserve_order = True
    # Each of its rows is a block, and so a task, of its own.
    context.target_max_block_size = 1
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    rows = min(TASK_ROWS, source.data.rows // (actors * TASKS_FOR_EACH_ACTOR))
    tasks = start.flat_map(
        _read, fn_args=(source, Path.cwd(), rows), num_cpus=0, label_selector=here
    )
    # `max_restarts` has no successor yet, which is why the extra stops short of Ray 2.64.
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
    results = tasks.map(
        _Actor,
        fn_constructor_args=([stored], "cuda" if gpus else "cpu", threads, job),
        compute=ray.data.ActorPoolStrategy(min_size=1, max_size=actors, initial_size=actors),
        num_cpus=threads,
        num_gpus=min(gpus, 1),
        max_restarts=0,
    )
    for row in results.iter_rows():
        yield from _unpack(row)


def _pack(items: list[Any] | DropserveError) -> dict[str, bytes]:
    """Our errors travel as values, so that whatever Ray raises means a lost worker."""
    return {"pickled": pickle.dumps(items)}


def _unpack(row: dict[str, bytes]) -> list[Any]:
    items = pickle.loads(row["pickled"])
    if isinstance(items, DropserveError):
        raise items
    return items


def _read(
    start: dict[str, int], source: Dataset, folder: Path, most: int
) -> Iterator[dict[str, bytes]]:
    task: list[Batch] = []
    rows = size = 0
    with chdir(folder):
        try:
            for batch in source.batches(int(start["done"])):
                # A slice would be pickled with all of the table that it was cut from.
                columns = [pa.concat_arrays(column.chunks) for column in batch.table.columns]
                table = pa.Table.from_arrays(columns, schema=batch.table.schema)
                task.append(replace(batch, table=table))
                rows += len(batch)
                size += table.nbytes + sum(map(len, batch.images or ()))
                if rows >= most or size >= TASK_BYTES:
                    yield _pack(task)
                    task, rows, size = [], 0, 0
            yield _pack(task)
        except DropserveError as error:
            yield _pack(error)


class _Actor:
    def __init__(
        self, stored: list[Any], device: DeviceChoice, threads: int, job: ScoringTask
    ) -> None:
        self._stored, self._device, self._threads, self._job = stored[0], device, threads, job

    @cached_property
    def _scorer(self) -> Scorer:
        import ray

        model = open_bundle(ray.get(self._stored), self._device, self._threads, "The bundle")
        return Scorer(model, self._job)

    def __call__(self, task: dict[str, bytes]) -> dict[str, bytes]:
        try:
            return _pack([self._scorer(batch) for batch in _unpack(task)])
        except DropserveError as error:
            return _pack(error)
