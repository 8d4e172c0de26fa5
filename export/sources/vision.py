"""What the image sources share: an image input, and preprocessing proven equal to theirs."""

import inspect
from dataclasses import replace

import torch
from PIL import Image
from torch import nn

from ...runtime.bundle.manifest import BATCH, ImagePreprocessing, TensorSpec
from ..interface.transforms import Transform, reproduces, summary
from .request import Source, explained

# Where the model takes any size: large enough for five halvings, and quick to verify.
_EXAMPLE_SIZE = (160, 192)


def first_parameter(model: nn.Module) -> str:
    return next(iter(inspect.signature(model.forward).parameters))


def without_preprocessing(source: Source, cause: str) -> Source:
    note = f"Preprocessing: none is stored, since {cause}. Callers send prepared arrays."
    return replace(source, preprocessing=None, files={}, notes=(*other_notes(source), note))


def other_notes(source: Source) -> tuple[str, ...]:
    return tuple(one for one in source.notes if not one.startswith("Preprocessing:"))


def with_image_input(
    source: Source, name: str, channels: int, size: tuple[int, ...] | None, mask: str | None = None
) -> Source:
    """Declare an image input of `size`, or of any size."""
    axes = size or ("height", "width")
    generator = torch.Generator().manual_seed(0)
    pixels = torch.randn(2, channels, *(size or _EXAMPLE_SIZE), generator=generator)
    example = {name: pixels}
    inputs = [TensorSpec(name=name, dtype="float32", shape=(BATCH, channels, *axes))]
    if mask:
        example[mask] = torch.ones_like(pixels[:, 0], dtype=torch.int64)
        example[mask][1, :, -pixels.shape[-1] // 4 :] = 0
        inputs.append(TensorSpec(name=mask, dtype="int64", shape=(BATCH, *axes)))
    return replace(source, example=example, inputs=tuple(inputs))


def with_image_preprocessing(
    source: Source, record: ImagePreprocessing, reference: Transform, origin: str
) -> Source:
    """Store `record` if it prepares images exactly as `reference`, the library's own code, does."""
    channels = source.inputs[0].shape[1]
    if channels not in (1, 3) or len(record.mean) != channels:
        return without_preprocessing(source, f"{origin} is not made for {channels}-channel images")
    if not reproduces(record, reference):
        return without_preprocessing(source, f"{origin} cannot be reproduced exactly")
    return replace(source, preprocessing=record, notes=(*source.notes, summary(record, origin)))


def with_input_of(source: Source, transform: Transform) -> Source:
    """Declare the input that the user's transform makes. An ONNX file has its own."""
    if not isinstance(source.model, nn.Module):
        return source
    first = next((one for one in source.model.modules() if isinstance(one, nn.Conv2d)), None)
    mode = "L" if first and first.in_channels == 1 else "RGB"
    with explained("The transform does not run on an image"):
        wide, tall = (transform(Image.new(mode, size)).shape for size in ((96, 64), (64, 96)))
    name = source.inputs[0].name if source.inputs else first_parameter(source.model)
    return with_image_input(source, name, wide[0], tuple(wide[1:]) if wide == tall else None)
