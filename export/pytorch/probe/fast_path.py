"""Hold the network to torch's fused attention, which users get under `no_grad` and we turn off.

The fused path is not only faster. Given a padding mask, `nn.TransformerEncoder` returns zeros at
padded positions, and a fused layer skips the methods that a subclass overrides.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ....errors import ExportError
from ....runtime.bundle.manifest import BATCH, TensorSpec
from ....runtime.rows import Arrays, take_rows
from ...reference.comparison import Comparison
from ...reference.trials import Trial
from ..run.forward import CALLER_FUSES
from ..run.policy import Policy
from ..run.private_copy import PATH, all_modules
from .probe import Probe

_FIX = "build the encoder with enable_nested_tensor=False, and validate it again"


class _Zeroing:
    """A hook for an encoder's last layer, which does to each row what the fused path does."""

    def __init__(self) -> None:
        self.masked = False
        self.padded: Tensor | None = None

    def __call__(self, layer: nn.Module, args: Any, kwargs: Any, output: Tensor) -> Tensor:
        mask = kwargs.get("src_key_padding_mask")
        if mask is None or kwargs.get("src_mask") is not None or output.ndim != 3:
            return output
        padded = mask != 0
        # Torch drops padding only where it all lies on the right.
        gaps = (padded.long().cumsum(1) > 0) & ~padded
        padded = padded & ~gaps.any(1, keepdim=True)
        if not torch.compiler.is_exporting():
            self.masked, self.padded = True, padded
        return output.masked_fill(padded.unsqueeze(-1), 0)


def match_fast_path(
    probe: Probe,
    policy: Policy,
    specs: Sequence[TensorSpec],
    trials: Sequence[Trial],
    comparison: Comparison,
) -> bool:
    """Refuse a network that the fused path changes, unless it is only at padded positions.

    In that case the network is made to do the same, and the result is true.
    """
    modules = [module for _, module in all_modules(probe.network.model)]
    if not (CALLER_FUSES.get() and any(isinstance(m, nn.MultiheadAttention) for m in modules)):
        return False
    encoders = [m for m in modules if isinstance(m, nn.TransformerEncoder)]
    encoders = [m for m in encoders if getattr(m, "use_nested_tensor", False)]
    zeroed = [e for e in encoders if _padding_shows(probe, policy, e, trials[0], comparison)]
    # A stripped site needs our rewriting, and that alone turns the fused path off.
    for trial in () if policy.held else trials:
        # One row with padding in its midst takes the whole batch off the fused path.
        rows = np.arange(trial.sizes[BATCH])[:, None]
        batches = [take_rows(trial.inputs, specs, r) for r in rows] if zeroed else [trial.inputs]
        for arrays in batches:
            with _zeroing(zeroed):
                ours = probe.call(arrays)
            if fault := comparison.mismatch(_fused(probe, arrays, ours), ours, trial.inputs):
                raise ExportError(
                    f"{type(probe.network.model).__name__} answers otherwise under no_grad, where "
                    f"torch takes its fast path for attention: {fault}. That path skips the "
                    "methods that a layer overrides, and reads a mask of floats as yes or no. Turn "
                    "it off with torch.backends.mha.set_fastpath_enabled(False), validate the "
                    "model again, and export it in that state."
                )
    for encoder in zeroed:
        encoder.layers[-1].register_forward_hook(_Zeroing(), with_kwargs=True)
    probe.remember()
    return bool(zeroed)


def _fused(probe: Probe, arrays: Arrays, otherwise: Arrays) -> Arrays:
    torch.backends.mha.set_fastpath_enabled(True)
    try:
        return probe.call(arrays)
    except RuntimeError, AssertionError:
        return otherwise  # Nobody has validated an answer that torch cannot give.
    finally:
        torch.backends.mha.set_fastpath_enabled(False)


@contextmanager
def _zeroing(encoders: Sequence[nn.TransformerEncoder]) -> Iterator[_Zeroing]:
    hook = _Zeroing()
    with ExitStack() as stack:
        for encoder in encoders:
            stack.enter_context(encoder.layers[-1].register_forward_hook(hook, with_kwargs=True))
        yield hook


def _padding_shows(
    probe: Probe,
    policy: Policy,
    encoder: nn.TransformerEncoder,
    trial: Trial,
    comparison: Comparison,
) -> bool:
    """Whether the outputs hold padded positions. Any wider effect of those refuses the export."""
    name = f"{vars(encoder)[PATH] or 'The model'} (nn.TransformerEncoder)"
    for arrays in _padded_variants(probe.network.model, trial.inputs):
        try:
            with _zeroing([encoder]) as hook:
                fused = probe.call(arrays, policy)
        except Exception:
            continue  # A made-up input may lie outside the model's domain.
        if not hook.masked:
            return False
        assert hook.padded is not None
        padded = hook.padded.numpy()
        if not padded.any() or padded.all(1).any():
            continue
        plain = probe.call(arrays, policy)
        if not comparison.mismatch(fused, plain):
            return False
        if fault := comparison.mismatch(_unpadded(fused, padded), _unpadded(plain, padded)):
            raise ExportError(
                f"{name} returns zeros at padded positions under no_grad, on torch's fast path, "
                f"but not in training or with gradients on. The model reads those positions, so "
                f"it has two answers: {fault}.\nLeave padded positions out of what follows, as in "
                f"a masked mean. Or {_FIX}."
            )
        return True
    raise ExportError(
        f"{name} returns zeros at padded positions on torch's fast path, and the example has none "
        f"on which to check that. Pass an example whose first row is padded on the right. Or "
        f"{_FIX}."
    )


def _unpadded(outputs: Arrays, padded: np.ndarray) -> Arrays:
    """With zeros for the padded positions, in each output that has a value for each position."""
    outputs = {name: array.copy() for name, array in outputs.items()}
    for array in outputs.values():
        if array.shape[:2] == padded.shape and array.ndim > 2:
            array[padded] = 0
        elif array.shape[::2] == padded.shape and array.ndim == 3:
            array.swapaxes(1, 2)[padded] = 0
    return outputs


def _padded_variants(model: nn.Module, inputs: Arrays) -> Iterator[Arrays]:
    """The inputs, and then with one of them changed in each way that may mean padding."""
    yield inputs
    named = [
        value
        for _, module in all_modules(model)
        for key, value in vars(module).items()
        if "pad" in key and type(value) is int
    ]
    for name, array in inputs.items():
        if array.ndim == 1 and array.dtype.kind == "i":
            yield inputs | {name: np.maximum(array // 2, 1)}
        for value in dict.fromkeys([0, 1, *named]) if array.ndim > 1 else ():
            changed = array.copy()
            changed[:, max(1, array.shape[1] // 2) :] = np.array(value).astype(array.dtype)
            yield inputs | {name: changed}
