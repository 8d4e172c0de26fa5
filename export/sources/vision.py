"""What the image sources share: an image input, and preprocessing proven equal to theirs."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from ...runtime.images import ImagePreprocessor
from ...runtime.manifest import BATCH, ImagePreprocessing, Tensor
from .request import Source

# Wide, tall, small and narrow, with odd margins: where resizing and cropping rules part ways.
_PROBE_SIZES = ((301, 214), (215, 334), (37, 41), (403, 101))
# Where the model takes any size: large enough for five halvings, and quick to verify.
_EXAMPLE_SIZE = (160, 192)


def first_parameter(model: nn.Module) -> str:
    return next(iter(inspect.signature(model.forward).parameters))


def without_preprocessing(source: Source, cause: str) -> Source:
    note = f"Preprocessing: none is stored, since {cause}. Callers send prepared arrays."
    kept = (one for one in source.notes if not one.startswith("Preprocessing:"))
    return replace(source, preprocessing=None, files={}, notes=(*kept, note))


def with_image_input(
    source: Source, name: str, channels: int, size: tuple[int, ...] | None, mask: str | None = None
) -> Source:
    """Declare an image input of `size`, or of any size."""
    axes = size or ("height", "width")
    generator = torch.Generator().manual_seed(0)
    pixels = torch.randn(2, channels, *(size or _EXAMPLE_SIZE), generator=generator)
    example = {name: pixels}
    inputs = [Tensor(name=name, dtype="float32", shape=(BATCH, channels, *axes))]
    if mask:
        example[mask] = torch.ones_like(pixels[:, 0], dtype=torch.int64)
        example[mask][1, :, -pixels.shape[-1] // 4 :] = 0
        inputs.append(Tensor(name=mask, dtype="int64", shape=(BATCH, *axes)))
    return replace(source, example=example, inputs=tuple(inputs))


def with_image_preprocessing(
    source: Source, record: ImagePreprocessing, reference: Callable[[Image.Image], Any], origin: str
) -> Source:
    """Store `record` if it prepares images exactly as `reference`, the library's own code, does."""
    generator = np.random.default_rng(0)
    mode = "RGBA" if record.alpha == "white" else {1: "L", 3: "RGB"}.get(len(record.mean))
    channels = source.inputs[0].shape[1]
    if mode is None or len(record.mean) != channels:
        return without_preprocessing(source, f"{origin} is not made for {channels}-channel images")
    for width, height in _PROBE_SIZES:
        image = Image.frombytes(mode, (width, height), generator.bytes(width * height * len(mode)))
        ours = ImagePreprocessor(record)(image)[record.input][0]
        theirs = np.asarray(reference(image))
        if ours.shape != theirs.shape or not np.allclose(ours, theirs, rtol=1e-5, atol=1e-5):
            return without_preprocessing(source, f"{origin} cannot be reproduced exactly")
    crop = ", crop to {}x{}".format(*record.crop) if record.crop else ""
    size = record.size[0] if record.fit == "shorter" else "{}x{}".format(*record.size)
    note = (
        f"Preprocessing: {origin}: {record.interpolation} resize ({record.fit}, {size}){crop}, "
        f"mean {list(record.mean)}, std {list(record.std)}."
    )
    return replace(source, preprocessing=record, notes=(*source.notes, note))
