"""Describe a torchvision transform as preprocessing, and prove that ours gives what it gives."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image

from ...errors import ExportError, InputError
from ...runtime.bundle.manifest import ImagePreprocessing, TensorSpec
from ...runtime.inputs.arrays import convert
from ...runtime.inputs.images import ImagePreprocessor

type Transform = Callable[[Image.Image], Any]

# Wide, tall, small and narrow, with odd margins: where resizing and cropping rules part ways.
_PROBE_SIZES = ((301, 214), (215, 334), (37, 41), (403, 101))
# Torch rounds otherwise than Pillow when it resizes a tensor: by this many of a pixel's 255 steps.
_TENSOR_ROUNDING = 1.5
_MODES: dict[tuple[int | str, ...], str] = {(1,): "L", (3,): "RGB"}
_NO_SETTINGS = {"Grayscale", "RGB", "ToPureTensor", "ToImage", "PILToTensor"}
_SCALING = {"ToTensor", "MaybeToTensor", "ConvertImageDtype"}
_KNOWN = "Resize, CenterCrop, Grayscale, ToTensor (or ToImage and ToDtype) and Normalize"


def is_transformer(preprocessing: Any) -> bool:
    """Whether it is scikit-learn's, for a table, and not a transform of images."""
    return hasattr(preprocessing, "fit") and hasattr(preprocessing, "get_params")


def read_transform(transform: Any, inputs: Sequence[TensorSpec]) -> ImagePreprocessing:
    """The user's own transform, for a model whose one input is images."""
    spec, channels = inputs[0], inputs[0].shape[1:2]
    if len(inputs) > 1 or spec.batch_axis != 0 or len(spec.shape) != 4 or channels not in _MODES:
        raise ExportError(
            "A transform makes one input of shape [batch, 1 or 3, height, width], and the model "
            f"takes {', '.join(map(str, inputs))}. Export it without one, and send prepared arrays."
        )
    fields: dict[str, Any] = {"input": spec.name, "scale": 1.0, "mean": 0.0, "std": 1.0}
    for step in _steps(transform):
        fields |= _settings(step)
    sizes: Sequence[Any] = _PROBE_SIZES
    if "fit" not in fields:
        if "crop" in fields or not all(isinstance(size, int) for size in spec.shape[2:]):
            raise ExportError(
                "The transform has no Resize. Add one, or give the input a fixed height and width "
                "with --input (inputs= in Python)."
            )
        # It takes images of the model's size alone, and on those a resize does nothing.
        fields |= {"fit": "stretch", "size": spec.shape[2:], "interpolation": "bilinear"}
        sizes = [spec.shape[:1:-1]]
    for name in ("mean", "std"):
        fields[name] = np.resize(np.array(fields[name], float), len(_MODES[channels])).tolist()
    record = ImagePreprocessing(**fields)
    require_fit(record, inputs)
    advice = f"Use {_KNOWN}, once each and in that order, so that it makes {spec}."
    try:
        same = reproduces(record, transform, sizes, _TENSOR_ROUNDING)
    except (RuntimeError, TypeError, ValueError) as error:
        raise ExportError(f"The transform fails on an image: {error}\n{advice}") from error
    if not same:
        raise ExportError(f"The transform cannot be reproduced without torch. {advice}")
    return record


def require_fit(record: ImagePreprocessing, inputs: Sequence[TensorSpec]) -> None:
    specs = {spec.name: spec for spec in inputs}
    made = ImagePreprocessor(record)(Image.new("RGB", _PROBE_SIZES[0]))
    try:
        if made.keys() != specs.keys():
            raise InputError(f"It makes {', '.join(made)}, and the model takes {', '.join(specs)}.")
        for name, array in made.items():
            convert(array, specs[name])
    except InputError as error:
        raise ExportError(f"The preprocessing does not fit the model. {error}") from None


def reproduces(
    record: ImagePreprocessing,
    transform: Transform,
    sizes: Sequence[tuple[int, int]] = _PROBE_SIZES,
    steps: float = 0,
) -> bool:
    """Whether both prepare images of noise alike, to within that many steps of a pixel."""
    generator = np.random.default_rng(0)
    mode = "RGBA" if record.alpha == "white" else _MODES[len(record.mean),]
    allowed = 1e-5 + steps * record.scale / min(record.std)
    for width, height in sizes:
        image = Image.frombytes(mode, (width, height), generator.bytes(width * height * len(mode)))
        ours, theirs = ImagePreprocessor(record)(image)[record.input][0], transform(image)
        if ours.shape != np.shape(theirs) or not np.allclose(ours, theirs, 1e-5, allowed):
            return False
    return True


def summary(record: ImagePreprocessing, origin: str) -> str:
    crop = ", crop to {}x{}".format(*record.crop) if record.crop else ""
    size = record.size[0] if record.fit == "shorter" else "{}x{}".format(*record.size)
    return (
        f"Preprocessing: {origin}: {record.interpolation} resize ({record.fit}, {size}){crop}, "
        f"mean {list(record.mean)}, std {list(record.std)}."
    )


def _steps(transform: Any) -> Iterator[Any]:
    if type(transform).__name__ == "Compose":
        for step in transform.transforms:
            yield from _steps(step)
    else:
        yield transform


def _settings(step: Any) -> dict[str, Any]:
    """By the class's name, which both of torchvision's versions share. The proof comes after."""
    name = type(step).__name__
    if name == "Resize" and step.size is not None:
        size = np.ravel(step.size).tolist()
        fit = "stretch" if len(size) == 2 else "bounded" if step.max_size else "shorter"
        how = getattr(step.interpolation, "value", step.interpolation)
        how = Image.Resampling(how).name.lower() if isinstance(how, int) else how
        how = how.removesuffix("-exact")
        return {"fit": fit, "size": (size[0], step.max_size or size[-1]), "interpolation": how}
    if name == "CenterCrop":
        return {"crop": tuple(step.size)}
    if name == "Normalize":
        return {"mean": step.mean, "std": step.std}
    if name in _SCALING or name == "ToDtype":
        return {"scale": 1 / 255} if getattr(step, "scale", True) else {}
    if name in _NO_SETTINGS:
        return {}
    raise ExportError(
        f"The preprocessing has the step {getattr(step, '__name__', name)}, which a bundle cannot "
        f"hold. Pass the torchvision transform that you evaluate with, made of {_KNOWN}."
    )
