"""Score on Ray Data. This machine reads and writes; the actors need no shared disk."""

import logging
import os
import pickle
from collections.abc import Generator, Iterator
from contextlib import chdir
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pyarrow as pa

from ..runtime.bundle import read_bundle
from ..runtime.errors import DeviceError, DropserveError
from ..runtime.model import open_bundle
from .batches import Source
from .scorer import Job, Scored, Scorer

logger = logging.getLogger("dropserve")

# Losing workers this often, with no row done between, is no accident.
MAX_RESTARTS = 3


@dataclass(frozen=True)
class Cluster:
    address: str
    device: str
    threads: int | None


def score_on_cluster(
    cluster: Cluster, bundle: Path, source: Source, job: Job
) -> Generator[Scored, None, None]:
    """The batches' results, in order. Where a worker is lost, the rest take up its rows."""
    if not (find_spec("ray") and find_spec("pandas")):
        raise DropserveError('--ray needs Ray. In a checkout, run: pip install ".[ray]"')
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray

    ours = not ray.is_initialized()
    if ours:
        try:
            ray.init(cluster.address, logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise DropserveError(f"Ray cannot be reached at {cluster.address}: {error}") from None
    try:
        stored = ray.put(read_bundle(bundle))
        done = failures = 0
        while True:
            try:
                for scored in _attempt(cluster, stored, source, job, done):
                    done, failures = done + 1, 0
                    yield scored
                return
            # Ray would restart an actor itself, but waits for ever where its node has gone.
            except ray.exceptions.RayError as error:
                failures += 1
                if failures == MAX_RESTARTS:
                    raise DropserveError(f"Ray's workers keep failing: {error}") from None
                logger.warning("A Ray worker was lost. Going on from the last finished row.")
    finally:
        if ours:
            ray.shutdown()


def _attempt(
    cluster: Cluster, stored: Any, source: Source, job: Job, done: int
) -> Iterator[Scored]:
    import ray.data

    resources = ray.cluster_resources()
    gpus = 0 if cluster.device == "cpu" else int(resources.get("GPU", 0))
    if cluster.device.startswith("cuda") and not gpus:
        raise DeviceError("The Ray cluster has no GPU. Add one, or choose the device cpu.")
    threads = cluster.threads or 1
    room = sum(int(n["Resources"].get("CPU", 0)) // threads for n in ray.nodes() if n["Alive"])
    if not room:
        raise DeviceError(f"No node of the Ray cluster has {threads} CPUs. Lower --threads.")
    actors = gpus or room

    start: Any = ray.data.from_items([{"done": done}])
    context = start.context
    context.execution_options.preserve_order = True
    # Each batch is a block, and so a task, of its own.
    context.target_max_block_size = 1
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    batches = start.flat_map(_read, fn_args=(source, Path.cwd()), num_cpus=0, label_selector=here)
    results = batches.map(
        _Actor,
        fn_constructor_args=([stored], "cuda" if gpus else "cpu", threads, job),
        compute=ray.data.ActorPoolStrategy(min_size=1, max_size=actors, initial_size=actors),
        num_cpus=threads,
        num_gpus=min(gpus, 1),
        max_restarts=0,
    )
    for row in results.iter_rows():
        result = pickle.loads(row["pickled"])
        if isinstance(result, DropserveError):
            raise result
        yield result


# Our errors travel as values, so that whatever Ray raises means a lost worker.


def _read(row: dict[str, int], source: Source, folder: Path) -> Iterator[dict[str, bytes]]:
    with chdir(folder):
        try:
            for batch in source.batches(skip=int(row["done"])):
                # A slice would be pickled with all of the table that it was cut from.
                columns = [pa.concat_arrays(column.chunks) for column in batch.table.columns]
                table = pa.Table.from_arrays(columns, schema=batch.table.schema)
                yield {"pickled": pickle.dumps(replace(batch, table=table))}
        except DropserveError as error:
            yield {"pickled": pickle.dumps(error)}


class _Actor:
    def __init__(self, stored: list[Any], device: str, threads: int, job: Job) -> None:
        import ray

        self._scorer: Scorer | DropserveError
        try:
            bundle = ray.get(stored[0])
            self._scorer = Scorer(open_bundle(bundle, device, threads, "The bundle"), job)
        except DropserveError as error:
            self._scorer = error

    def __call__(self, row: dict[str, bytes]) -> dict[str, bytes]:
        batch = pickle.loads(row["pickled"])
        if isinstance(batch, DropserveError):
            return row
        try:
            if isinstance(self._scorer, DropserveError):
                raise self._scorer
            return {"pickled": pickle.dumps(self._scorer(batch))}
        except DropserveError as error:
            return {"pickled": pickle.dumps(error)}
