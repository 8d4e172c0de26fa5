"""Packed sequences as a graph can take them: in any order, and padded back to the input's width.

Torch pads them back to the batch's longest row, which ties a row's answer to its neighbours. Where
an experiment shows that no real position depends on that width, the input's own is used instead.
"""

import gc
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import rnn

PACK, PAD = rnn.pack_padded_sequence, rnn.pad_packed_sequence
# Beyond any activation, so that a maximum or a minimum over the padding shows.
_JUNK = 1e3
# Times the largest activation: enough to show too, and yet a sum loses no digits to it.
_SWING = 4.0


@dataclass
class Packing:
    """Stands in for torch's two functions, under whatever names the model imported them."""

    holders: list[tuple[dict[str, Any], str, Any]]
    full_width: bool = False
    # For the experiment: what two more steps of padding hold.
    junk: float | None = None
    # Or they lie above and below the padding by `junk` times the largest value, and so cancel.
    balanced: bool = False
    # The lengths and the width of each packing of the latest pass, by its `batch_sizes`.
    packed: dict[int, tuple[Tensor, Tensor, int]] = field(default_factory=dict)
    # What a trace uses for the two functions.
    traced: Mapping[Any, Callable[..., Any]] = field(default_factory=dict)

    @classmethod
    def found(cls) -> Packing:
        dicts = [holder for holder in gc.get_referrers(PACK, PAD) if type(holder) is dict]
        return cls(
            [
                (holder, name, value)
                for holder in dicts
                for name, value in holder.items()
                if (value is PACK or value is PAD) and holder is not globals()
            ]
        )

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        ours = self.traced or {PACK: self._pack, PAD: self._pad}
        self.packed.clear()
        try:
            for holder, name, real in self.holders:
                holder[name] = ours[real]
            yield
        finally:
            for holder, name, real in self.holders:
                holder[name] = real

    def places(self, steps: int) -> tuple[Tensor, int] | None:
        """For packed data of that many steps: where each lies among all rows' padded steps, laid
        end to end, and how many those are."""
        for _, lengths, width in reversed(self.packed.values()):
            if steps == lengths.sum() > len(lengths) > 1:
                padded = torch.arange(len(lengths) * width).view(-1, width)
                return PACK(padded, lengths, True, False).data, padded.numel()
        return None

    def _pack(
        self, input: Tensor, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True
    ) -> rnn.PackedSequence:
        lengths, width = torch.as_tensor(lengths).long(), input.shape[int(batch_first)]
        if lengths.max() > width:
            raise ValueError(f"A length of {int(lengths.max())} exceeds the {width} steps given.")
        in_order = enforce_sorted and bool((lengths[:-1] >= lengths[1:]).all())
        sequence = PACK(input, lengths, batch_first, in_order)
        self.packed[id(sequence.batch_sizes)] = sequence.batch_sizes, lengths, width
        return sequence

    def _pad(
        self,
        sequence: rnn.PackedSequence,
        batch_first: bool = False,
        padding_value: float = 0.0,
        total_length: int | None = None,
    ) -> tuple[Tensor, Tensor]:
        known = self.packed.get(id(sequence.batch_sizes))
        if total_length is not None or known is None:
            return PAD(sequence, batch_first, padding_value, total_length)
        if self.junk is None:
            return PAD(sequence, batch_first, padding_value, known[2] if self.full_width else None)
        longest = len(sequence.batch_sizes)
        padded, lengths = PAD(sequence, batch_first, padding_value, longest + 2)
        more = padded.narrow(int(batch_first), longest, 2)
        if self.balanced:
            swing = self.junk * sequence.data.abs().max()
            more.select(int(batch_first), 0).add_(swing)
            more.select(int(batch_first), 1).sub_(swing)
        else:
            more.fill_(self.junk)
        return padded, lengths


def width_is_idle(packing: Packing, run: Callable[[], Mapping[str, Tensor]]) -> bool:
    """Whether the input's width gives what torch's does, when `run` calls the model."""
    try:
        expected = run()
    except Exception:
        return True  # Torch has no answer here to differ from.

    def agree(answers: list[Mapping[str, Tensor]]) -> bool:
        return all(_begins_with(one[name], expected[name]) for one in answers for name in expected)

    try:
        answers = []
        for packing.junk in (_JUNK, -_JUNK):
            answers.append(run())
        if not agree(answers):
            # A sum over the steps reads the padding, and yet more zeros add nothing to it.
            answers, packing.balanced = [], True
            for packing.junk in (0, _SWING, -_SWING):
                answers.append(run())
    except Exception:
        # Something else has the padding's width: a mask made from the input, or from the lengths.
        packing.junk, packing.full_width = None, True
        try:
            answers = [run()]
        except Exception:
            answers = []
    packing.junk, packing.balanced, packing.full_width = None, False, False
    return bool(answers) and agree(answers)


def _begins_with(longer: Tensor, expected: Tensor) -> bool:
    start = longer[*map(slice, expected.shape)]
    scale = float(expected.double().nan_to_num(0, 0, 0).abs().max())
    return start.shape == expected.shape and start.allclose(expected, 1e-4, 1e-5 * min(scale, 1))
