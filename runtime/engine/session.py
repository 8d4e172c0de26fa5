"""One graph on one device: an ONNX Runtime session, with the defaults that we need changed."""

import logging
import threading
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import onnx

from ...errors import DeviceLostError, DropserveError
from ..bundle.onnx_file import Graph
from . import index_checks
from .backends import BACKENDS
from .backends.backend import FATAL, ort
from .device import CPU, Device
from .failures import cause_of, explain
from .replay import Replay, with_fixed_shapes
from .self_test import difference

logger = logging.getLogger("dropserve")

# Each holds its own copy of the weights.
MOST_REPLAYS = 8
# The share of an output's size by which a replay may differ: fixed shapes fuse a little otherwise.
_REPLAY_TOLERANCE = {False: 1e-3, True: 0.02}
_ONE_CAPPED_RUN = threading.Lock()


class Stop:
    """Lets another thread end the runs that are given it: they raise `TimeoutError`.

    ONNX Runtime looks at it between nodes, so the node in progress finishes first.
    """

    def __init__(self) -> None:
        self.options = ort.RunOptions()

    def set(self) -> None:
        self.options.terminate = True


class Session:
    """Safe to share between threads."""

    def __init__(
        self,
        graph: Graph,
        device: Device = CPU,
        threads: int | None = None,
        *,
        optimize: bool = True,
        many_shapes: bool = False,
        callers_inputs: Collection[str] = (),
    ) -> None:
        if device.kind != "cpu":
            graph = index_checks.with_index_checks(graph, callers_inputs)
        self.device, self._backend, self._threads = device, BACKENDS[device.kind], threads
        try:
            with self._backend.lock:
                self._session = self._open(graph, optimize=optimize, many_shapes=many_shapes)
        except Exception as error:
            if device.kind == "cpu":
                raise
            raise self._explain(error) from error
        self._inputs = [value.name for value in self._session.get_inputs()]
        self._computed = [output.name for output in self._session.get_outputs()]
        self.outputs = [name for name in self._computed if name != index_checks.OUTSIDE]
        self._graph, self._capturing = graph if device.captures else None, False
        # By the shapes of their inputs. None marks shapes that cannot be captured.
        self._replays: dict[tuple[Any, ...], Replay | None] = {}

    def output_types(self) -> list[onnx.ValueInfoProto]:
        return [
            onnx.helper.make_tensor_value_info(
                output.name,
                onnx.TensorProto.DataType.Value(output.type[len("tensor(") : -1].upper()),
                # No axes may mean a scalar or an unknown rank.
                output.shape or None,
            )
            for output in self._session.get_outputs()[: len(self.outputs)]
        ]

    def cpu_operators(self) -> Counter[str]:
        """The nodes that ONNX Runtime placed on the CPU, counted by operator."""
        parts, cpu = self._session.get_provider_graph_assignment_info(), BACKENDS["cpu"].provider
        return Counter(n.op_type for part in parts if part.ep_name == cpu for n in part.get_nodes())

    def run(self, feeds: Mapping[str, np.ndarray], stop: Stop | None = None) -> list[np.ndarray]:
        try:
            if self.device.captures and (replay := self._replay_for(feeds)):
                return self._checked(replay.run(feeds))
            with self._turn():
                return self._checked(
                    self._session.run(self._computed, feeds, stop and stop.options)
                )
        except Exception as error:
            raise self._explain(error) from error

    def run_bound(
        self, feeds: Mapping[str, Any], stop: Stop | None = None, *, to_host: bool = False
    ) -> dict[str, Any]:
        """From arrays or OrtValues to OrtValues, which stay on the device unless `to_host`."""
        try:
            if self.device.captures and (replay := self._replay_for(feeds)):
                values = list(map(ort.OrtValue.ortvalue_from_numpy, replay.run(feeds)))
            else:
                with self._turn():
                    values = self._run_bound(feeds, stop, CPU if to_host else self.device)
        except Exception as error:
            raise self._explain(error) from error
        return dict(zip(self.outputs, self._checked(values), strict=True))

    def release(self) -> None:
        """Give back the memory that past runs took, but for blocks in which an output still lives.

        An arena shrinks only at the end of a run, and a large run's own outputs would pin its
        largest blocks. So this is a run of its own, which stops before its first node.
        """
        stop, binding = Stop(), self._session.io_binding()
        arenas = self._backend.arenas(self.device)
        stop.options.add_run_config_entry("memory.enable_memory_arena_shrinkage", arenas)
        stop.set()
        binding.bind_output(self.outputs[0])
        with self._backend.lock, suppress(Exception):
            self._session.run_with_iobinding(binding, stop.options)

    @contextmanager
    def capturing(self) -> Iterator[None]:
        """Once, before it is shared: the shapes that run in the block are replayed from then on."""
        self._capturing = self._graph is not None
        try:
            yield
        finally:
            self._graph, self._capturing = None, False

    def _turn(self) -> AbstractContextManager[Any]:
        return self._alone() if self.device.run_cap else self._backend.lock

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """Capped runs take turns and keep nothing, so that all of them together stay in one cap."""
        with _ONE_CAPPED_RUN:
            try:
                yield
            finally:
                self.release()

    def _open(
        self,
        graph: Graph,
        *,
        optimize: bool = True,
        many_shapes: bool = False,
        captured: bool = False,
    ) -> Any:
        options = ort.SessionOptions()
        options.log_severity_level = FATAL
        options.intra_op_num_threads = self._threads or 0
        # Threads spin between the nodes of a run, but not between runs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        # ONNX Runtime keeps a memory plan, and a block, for every mix of shapes that it has met.
        options.enable_mem_pattern = not many_shapes and self.device.kind == "cpu"
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        if not optimize:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        if weights := graph.weights:
            # The session copies what it needs, so these may be freed once it is open.
            sizes = [len(data) for data in weights.values()]
            options.add_external_initializers_from_files_in_memory(
                list(weights), list(weights.values()), sizes
            )
        content = graph.model.SerializeToString()
        if cap := self.device.run_cap:
            # Weights are there twice while ONNX Runtime repacks them.
            held = 2 * (len(content) + sum(map(len, graph.weights.values())))
            return self._backend.open_capped(content, options, self.device, cap + held)
        return self._backend.open(content, options, self.device, captured=captured)

    def _run_bound(self, feeds: Mapping[str, Any], stop: Stop | None, place: Device) -> list[Any]:
        binding = self._session.io_binding()
        for name in self._inputs:
            if isinstance(value := feeds[name], np.ndarray):
                binding.bind_cpu_input(name, value)
            else:
                binding.bind_ortvalue_input(name, value)
        for name in self._computed:
            where = CPU if name == index_checks.OUTSIDE else place
            binding.bind_output(name, where.kind, where.index)
        self._session.run_with_iobinding(binding, stop and stop.options)
        return binding.get_outputs()

    def _checked(self, values: list[Any]) -> list[Any]:
        if len(values) > len(self.outputs):
            index_checks.require_inside(values.pop())
        return values

    def _replay_for(self, feeds: Mapping[str, Any]) -> Replay | None:
        values = [feeds[name] for name in self._inputs]
        key = tuple(v.shape if isinstance(v, np.ndarray) else tuple(v.shape()) for v in values)
        if self._capturing and key not in self._replays and len(self._replays) < MOST_REPLAYS:
            self._replays[key] = None
            self._replays[key] = self._capture({n: np.asarray(feeds[n]) for n in self._inputs})
        return self._replays.get(key)

    def _capture(self, feeds: dict[str, np.ndarray]) -> Replay | None:
        """None unless the replay gives the ordinary run's answer."""
        assert self._graph is not None
        with self._backend.lock:
            expected = self._session.run(self._computed, feeds)
        fixed = Graph(with_fixed_shapes(self._graph.model, feeds), self._graph.weights)
        try:
            replay = Replay(partial(self._open, fixed, captured=True), self.device, feeds, expected)
            gap = difference(replay.run(feeds), expected)
        except Exception as error:
            logger.info("A graph runs node by node, since it was not captured: %s", cause_of(error))
            return None
        if gap <= _REPLAY_TOLERANCE[self.device.coarse]:
            return replay
        logger.warning("A graph runs node by node, since its replay was off by %.1f%%.", 100 * gap)
        return None

    def _explain(self, error: Exception) -> Exception:
        if self._backend.is_lost(self.device, str(error)):
            return DeviceLostError(f"The device {self.device} was lost: {cause_of(error)}")
        return error if isinstance(error, DropserveError) else explain(error, self.device)
