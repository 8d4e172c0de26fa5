"""What a graph holds and computes at each node, for any sizes of its inputs."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from .growth import Growth
from .shapes import Shape, Step, TensorFacts, operands

# ONNX Runtime orders the nodes in its own way, and its arena has gaps.
_MARGIN = 1.25
# Writing an element takes about as long as this many multiply-adds inside a matrix product.
_WORK_PER_ELEMENT = 32
_VIEWS = {"Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity"}
_RECURRENT = {"LSTM", "GRU", "RNN"}
# The CPU's convolutions keep channels in blocks of this many.
_CHANNEL_BLOCK = 16


@dataclass(frozen=True, slots=True, eq=False)
class Cost:
    """Of one row; or of the whole input, where rows affect each other."""

    # The most bytes that are held at once, and the work of all nodes.
    memory: int
    work: int
    # The shape of each output, and the numbers in them all.
    outputs: tuple[Shape, ...]
    values: int
    # A sampler's figures are those of one path. These are its most bytes before the first split
    # of the paths and from each to the next, and the work that precedes the first.
    stretches: tuple[int, ...]
    shared_work: int


@dataclass(slots=True)
class _Buffer:
    axes: list[int]
    item_bytes: int
    # The first and the last node during which it is held.
    first: int
    last: int


class Ledger:
    """Every buffer's size and life, and every node's work, as products of growing lengths."""

    def __init__(
        self,
        walks: Sequence[Sequence[Step]],
        base: Sequence[int],
        inputs: Mapping[str, int],
        outputs: Sequence[str],
    ) -> None:
        """`walks` are those of the probes of `base`. `inputs` gives the stretch that each opens."""
        # An axis is known by its length at each probe. The first pads shapes to one rank.
        self._axes = {(1,) * len(walks): 0}
        stretches, shapes = dict(inputs), dict[str, list[int]]()
        owners: dict[str, _Buffer] = {}
        order: list[int] = []
        tensors, scratch, works = [], [], []
        for steps in zip(*walks, strict=True):
            node, now = steps[0].node, len(order)
            for name, *values in zip(node.output, *(s.outputs for s in steps), strict=False):
                shapes[name] = self._follow([value.shape for value in values])
            read = [name for name in operands(node) if name in stretches]
            if not read:  # It is computed once, from the weights.
                continue
            order.append(max(stretches[name] for name in read))
            for name in owners.keys() & read:
                owners[name].last = now
            for name, value in zip(node.output, steps[0].outputs, strict=False):
                stretches[name] = order[-1]
                if node.op_type in _VIEWS and node.input[0] in owners:
                    owners[name] = owners[node.input[0]]
                elif name:
                    owners[name] = _Buffer(shapes[name], _item_bytes(value), now, now)
                    tensors.append(owners[name])
                    works.append((shapes[name], _WORK_PER_ELEMENT, order[-1]))
            scratch.append(_Buffer(self._follow([_scratch(step) for step in steps]), 4, now, now))
            works.append((self._follow([_products(step) for step in steps]), 1, order[-1]))
        for name in owners.keys() & outputs:
            owners[name].last = len(order) - 1
        buffers = _reused(tensors, order) + scratch
        self._growth = Growth(base, np.array(list(self._axes), float))
        self._outputs = [shapes.get(name, []) for name in outputs]
        self._order, self._stretches = np.array(order, int), max(inputs.values()) + 1
        self._buffers = _Products([(buffer.axes, buffer.item_bytes) for buffer in buffers])
        self._births = np.array([buffer.first for buffer in buffers], int)
        self._deaths = np.array([buffer.last + 1 for buffer in buffers], int)
        self._works = _Products([(axes, factor) for axes, factor, _ in works])
        self._shared = np.array([stretch == 0 for *_, stretch in works], bool)

    def cost(self, *sizes: int) -> Cost:
        lengths, nodes = self._growth.at(sizes), len(self._order)
        held, work = _MARGIN * self._buffers.at(lengths), self._works.at(lengths)
        change = np.bincount(self._births, held, nodes + 1)
        change -= np.bincount(self._deaths, held, nodes + 1)
        peaks = np.ones(self._stretches)
        np.maximum.at(peaks, self._order, change.cumsum()[:-1])
        outputs = tuple(tuple(map(int, lengths[axes])) for axes in self._outputs)
        return Cost(
            memory=int(peaks.max()),
            work=max(1, int(work.sum())),
            outputs=outputs,
            values=sum(map(math.prod, outputs)),
            stretches=tuple(map(int, peaks)),
            shared_work=int(work[self._shared].sum()),
        )

    def _follow(self, shapes: Sequence[Shape]) -> list[int]:
        """The axes of one tensor, given its shape at each probe."""
        if len(set(map(len, shapes))) > 1:
            shapes = [(math.prod(shape),) for shape in shapes]
        return [self._axes.setdefault(axis, len(self._axes)) for axis in zip(*shapes, strict=True)]


def _reused(tensors: Sequence[_Buffer], order: Sequence[int]) -> list[_Buffer]:
    """ONNX Runtime holds on to a buffer that a later tensor of the same shape can take over."""
    alike: defaultdict[Hashable, list[_Buffer]] = defaultdict(list)
    for tensor in tensors:
        others = alike[*tensor.axes, tensor.item_bytes, order[tensor.first]]
        if free := [other for other in others if other.last < tensor.first]:
            max(free, key=lambda other: other.last).last = tensor.last
        else:
            others.append(tensor)
    return [buffer for buffers in alike.values() for buffer in buffers]


class _Products:
    def __init__(self, terms: Sequence[tuple[list[int], int]]) -> None:
        self._axes = np.zeros((len(terms), max((len(a) for a, _ in terms), default=0)), int)
        for row, (axes, _) in zip(self._axes, terms, strict=True):
            row[: len(axes)] = axes
        self._factors = np.array([factor for _, factor in terms], float)

    def at(self, lengths: np.ndarray) -> np.ndarray:
        return self._factors * lengths[self._axes].prod(axis=1)


def _item_bytes(value: TensorFacts) -> int:
    size = onnx.helper.tensor_dtype_to_np_dtype(value.kind).itemsize
    # The CPU computes most operators on half floats in single precision.
    return 4 if size == 2 else size


def _scratch(step: Step) -> Shape:
    """The floats that an operator holds while it runs, besides its inputs and outputs."""
    operator, shapes = step.node.op_type, [value.shape for value in step.inputs]
    if step.body:
        sizes = sorted(value.size for inner in _all(step.body) for value in inner.outputs)
        return (sum(sizes[-3:]),)
    if step.refused or not shapes:
        return ()
    if "Attention" in operator and len(shapes[0]) > 2:
        heads = [a.i for a in step.node.attribute if a.name in ("num_heads", "q_num_heads")]
        keys = shapes[1] if len(shapes[1:]) and len(shapes[1]) == len(shapes[0]) else shapes[0]
        return (2, *heads, *shapes[0][:-1], keys[-2])
    if operator in _RECURRENT:
        return (*shapes[0][:2], *shapes[1][:2])
    if operator == "ConvTranspose":
        return (*shapes[1][1:], *shapes[0][2:])
    if operator == "Conv" and len(made := step.outputs[0].shape) == 4:
        return (made[0], -(-made[1] // _CHANNEL_BLOCK) * _CHANNEL_BLOCK, *made[2:])
    return ()


def _products(step: Step) -> Shape:
    """Lengths whose product is the node's multiply-adds."""
    operator, shapes = step.node.op_type, [value.shape for value in step.inputs]
    if step.body:
        written = sum(value.size for inner in step.body for value in inner.outputs)
        multiplied = sum(math.prod(_products(inner)) for inner in step.body)
        return (step.turns, multiplied + _WORK_PER_ELEMENT * written)
    if step.refused or not shapes:
        return ()
    if "Attention" in operator:
        return (*_scratch(step), *shapes[0][-1:])
    if operator in _RECURRENT:
        return (*shapes[0][:2], *shapes[1][:2], sum(shapes[1][2:] + shapes[2][2:]))
    if operator == "ConvTranspose":
        return (*shapes[0], *shapes[1][1:])
    if operator in ("Conv", "ConvInteger"):
        return (*step.outputs[0].shape, *shapes[1][1:])
    if "MatMul" in operator or operator in ("Gemm", "Einsum"):
        return (*step.outputs[0].shape, *shapes[0][-1:])
    return ()


def _all(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        yield from _all(step.body)
