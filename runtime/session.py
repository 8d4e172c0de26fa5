"""ONNX Runtime sessions, with the defaults that we need changed."""

import os
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import onnx

from ..errors import DeviceError, InputError
from .device import CPU, Device
from .onnx_file import Graph

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as state

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_FATAL = 4
# A run with bound inputs reports its failure as a plain RuntimeError.
_FAILURES = (state.Fail, state.InvalidArgument, state.RuntimeException, RuntimeError)


class Stop:
    """Lets another thread end the runs that are given it: they raise `TimeoutError`.

    ONNX Runtime looks at it between nodes, so the node in progress finishes first.
    """

    def __init__(self) -> None:
        self.options = ort.RunOptions()

    def set(self) -> None:
        self.options.terminate = True


class Session:
    """One graph on one device. Safe to share between threads."""

    def __init__(
        self,
        graph: Graph,
        device: Device = CPU,
        threads: int | None = None,
        *,
        optimize: bool = True,
        many_shapes: bool = False,
    ) -> None:
        options = ort.SessionOptions()
        options.log_severity_level = _FATAL
        options.intra_op_num_threads = threads or 0
        # Threads spin between the nodes of a run, but not between runs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        # ONNX Runtime keeps a memory plan for every combination of shapes that it has met.
        options.enable_mem_pattern = not many_shapes
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        if not optimize:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        if weights := graph.weights:
            # The session copies what it needs, so these may be freed once it is open.
            sizes = [len(data) for data in weights.values()]
            options.add_external_initializers_from_files_in_memory(
                list(weights), list(weights.values()), sizes
            )
        self.device = device
        self._session = _open(graph.model.SerializeToString(), options, device)
        self._inputs = [value.name for value in self._session.get_inputs()]
        self.outputs = [output.name for output in self._session.get_outputs()]

    def output_types(self) -> list[onnx.ValueInfoProto]:
        return [
            onnx.helper.make_tensor_value_info(
                output.name,
                onnx.TensorProto.DataType.Value(output.type[len("tensor(") : -1].upper()),
                # No axes may mean a scalar or an unknown rank.
                output.shape or None,
            )
            for output in self._session.get_outputs()
        ]

    def cpu_operators(self) -> Counter[str]:
        """The nodes that ONNX Runtime placed on the CPU, counted by operator."""
        parts = self._session.get_provider_graph_assignment_info()
        return Counter(
            n.op_type for part in parts if part.ep_name == _CPU for n in part.get_nodes()
        )

    def run(self, feeds: Mapping[str, np.ndarray], stop: Stop | None = None) -> list[np.ndarray]:
        try:
            return self._session.run(self.outputs, feeds, stop and stop.options)
        except _FAILURES as error:
            raise _explain(error) from error

    def run_bound(
        self, feeds: Mapping[str, Any], stop: Stop | None = None, *, to_host: bool = False
    ) -> dict[str, Any]:
        """From arrays or OrtValues to OrtValues, which stay on the device unless `to_host`."""
        binding = self._session.io_binding()
        place = CPU if to_host else self.device
        try:
            for name in self._inputs:
                if isinstance(value := feeds[name], np.ndarray):
                    binding.bind_cpu_input(name, value)
                else:
                    binding.bind_ortvalue_input(name, value)
            for name in self.outputs:
                binding.bind_output(name, place.kind, place.index)
            self._session.run_with_iobinding(binding, stop and stop.options)
        except _FAILURES as error:
            raise _explain(error) from error
        return dict(zip(self.outputs, binding.get_outputs(), strict=True))

    def release(self) -> None:
        """Give back the memory that past runs took, but for blocks in which an output still lives.

        An arena shrinks only at the end of a run, and a large run's own outputs would pin its
        largest blocks. So this is a run of its own, which stops before its first node.
        """
        stop, binding = Stop(), self._session.io_binding()
        stop.options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        stop.set()
        binding.bind_output(self.outputs[0])
        with suppress(*_FAILURES):
            self._session.run_with_iobinding(binding, stop.options)


def _open(graph: bytes, options: Any, device: Device) -> Any:
    if device.kind == "cpu":
        return ort.InferenceSession(graph, options, [_CPU], enable_fallback=0)
    ort.preload_dlls()
    cuda = {"device_id": device.index, "cudnn_conv_algo_search": "HEURISTIC", "use_tf32": 0}
    # Sessions share the card, so none may double its pool when it needs a little more.
    cuda["arena_extend_strategy"] = "kSameAsRequested"
    advice = "Install onnxruntime-gpu[cuda,cudnn] and a CUDA 13 driver, or choose the device cpu."
    try:
        session = ort.InferenceSession(graph, options, [(_CUDA, cuda)], enable_fallback=0)
    except _FAILURES as error:
        raise DeviceError(f"CUDA did not start on {device}: {error}\n{advice}") from error
    if session.get_providers()[0] != _CUDA:
        raise DeviceError(f"ONNX Runtime could not load CUDA for {device}. {advice}")
    return session


def _explain(error: Exception) -> Exception:
    if "terminate flag" in str(error):
        return TimeoutError("The run was stopped.")
    # What follows the last C++ signature is the cause; what precedes it names build paths.
    parts = re.split(r"Status Message: |\.(?:cc|h|cu):\d+ .*?\)(?: const)? ", str(error))
    cause = parts[-1].strip()
    if re.search(r"allocate memory|bad_alloc|out of memory|CUDA failure|CUDNN|CUBLAS", str(error)):
        return DeviceError(f"The device failed on this input: {cause}")
    return InputError(f"The network cannot run on this input: {cause}")
