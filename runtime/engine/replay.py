"""A run of fixed shapes, recorded once, which a GPU then repeats with a single launch."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import onnx

from .backends import BACKENDS
from .device import Device

# The CUDA provider keeps its recordings by thread, and would record again in any other.
_THREAD = ThreadPoolExecutor(1, "replay")
_VIEWS = {"Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity"}


def with_fixed_shapes(model: onnx.ModelProto, feeds: Mapping[str, np.ndarray]) -> onnx.ModelProto:
    """ONNX Runtime then folds all arithmetic on sizes, whose uploads a recording cannot hold."""
    fixed = onnx.ModelProto()
    fixed.CopyFrom(model)
    fixed.graph.ClearField("value_info")
    for value in fixed.graph.input:
        if value.name in feeds:
            kind, shape = value.type.tensor_type.elem_type, feeds[value.name].shape
            value.type.CopyFrom(onnx.helper.make_tensor_type_proto(kind, shape))
    for value in fixed.graph.output:
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
    outputs = {value.name for value in fixed.graph.output}
    for node in list(fixed.graph.node):
        if node.op_type in _VIEWS and (name := node.output[0]) in outputs:
            # A view is copied into its output, and WebGPU records kernels but not copies.
            view = f"{name}.view"
            for other in fixed.graph.node:
                other.input[:] = [view if one == name else one for one in other.input]
            node.output[0] = view
            fixed.graph.node.append(onnx.helper.make_node("Max", [view, view], [name]))
    return fixed


class Replay:
    """Safe to share between threads. Its outputs are copies, since a replay reuses its buffers."""

    def __init__(
        self,
        open_session: Callable[[], Any],
        device: Device,
        feeds: Mapping[str, np.ndarray],
        outputs: Sequence[np.ndarray],
    ) -> None:
        self._lock = BACKENDS[device.kind].lock
        self._held: dict[str, np.ndarray] = {}

        def buffer(like: np.ndarray) -> Any:
            make = self._session.create_ortvalue_from_shape_and_type
            return make(like.shape, like.dtype, device.kind, device.index)

        def bind() -> None:
            with self._lock:
                self._session = open_session()
                self._binding = self._session.io_binding()
                self._inputs = {name: buffer(array) for name, array in feeds.items()}
                for name, value in self._inputs.items():
                    self._binding.bind_ortvalue_input(name, value)
                for output, like in zip(self._session.get_outputs(), outputs, strict=True):
                    self._binding.bind_ortvalue_output(output.name, buffer(like))

        _THREAD.submit(bind).result()
        # Recorded on other values than it is proved on, so that a frozen input shows.
        for _ in ("warm", "record"):
            self.run({name: np.zeros_like(array) for name, array in feeds.items()})

    def run(self, feeds: Mapping[str, Any]) -> list[np.ndarray]:
        return _THREAD.submit(self._run, feeds).result()

    def _run(self, feeds: Mapping[str, Any]) -> list[np.ndarray]:
        with self._lock:
            for name, value in self._inputs.items():
                # Each upload waits for the device, and a sampler's noise seldom changes.
                if name not in self._held or not np.array_equal(self._held[name], feeds[name]):
                    self._held.pop(name, None)
                    value.update_inplace(array := np.array(feeds[name], order="C"))
                    self._held[name] = array
            self._session.run_with_iobinding(self._binding)
            return self._binding.copy_outputs_to_cpu()
