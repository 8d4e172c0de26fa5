"""Describe a transformers image processor as preprocessing that needs no transformers."""

import inspect
from typing import Any

import numpy as np
import transformers
from PIL import Image

from ...runtime.bundle.manifest import ImagePreprocessing
from .request import Source
from .vision import with_image_input, with_image_preprocessing, without_preprocessing

_PIXELS, _MASK = "pixel_values", "pixel_mask"
# From this size up, ConvNeXt's processor stretches an image instead of cropping it.
_CONVNEXT_STRETCH = 384


def with_image_processor(source: Source, model: Any, name: str) -> Source:
    channels = getattr(model.config, "num_channels", 3)
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(
            name, backend="pil", trust_remote_code=False
        )
    except OSError, ValueError:
        source = without_preprocessing(source, f"{name} has no image processor")
        size = getattr(model.config, "image_size", None)
        size = (size, size) if isinstance(size, int) else size and tuple(size)
        return with_image_input(source, _PIXELS, channels, size)

    def reference(image: Image.Image) -> np.ndarray:
        return processor(images=image, return_tensors="np")[_PIXELS][0]

    mode = "L" if channels == 1 else "RGB"
    wide, tall = (reference(Image.new(mode, size)).shape for size in ((96, 64), (64, 96)))
    masked = _MASK in processor.model_input_names
    mask = _MASK if masked and _MASK in inspect.signature(model.forward).parameters else None
    source = with_image_input(source, _PIXELS, channels, wide[-2:] if wide == tall else None, mask)
    origin = type(processor).__name__
    record = _describe(processor.to_dict(), channels, mask)
    if record is None:
        return without_preprocessing(source, f"{origin} cannot be reproduced exactly")
    return with_image_preprocessing(source, record, reference, origin)


def _describe(settings: dict[str, Any], channels: int, mask: str | None) -> Any:
    """The usual meaning of a processor's settings. The caller tests it against the processor."""
    size = settings.get("size") or {}
    crop = None
    if settings.get("do_center_crop"):
        crop = settings["crop_size"]["height"], settings["crop_size"]["width"]
    shortest, longest = size.get("shortest_edge"), size.get("longest_edge")
    fit: Any
    if not settings.get("do_resize"):
        return None
    if shortest and longest:
        fit, target = "bounded", (shortest, longest)
    elif shortest and settings.get("crop_pct") and crop is None:
        crop = target = shortest, shortest
        fit = "stretch" if shortest >= _CONVNEXT_STRETCH else "shorter"
        if fit == "shorter":
            target = (int(shortest / settings["crop_pct"]),) * 2
    elif shortest:
        fit, target = "shorter", (shortest, shortest)
    elif size.get("height") and size.get("width"):
        fit, target = "stretch", (size["height"], size["width"])
    else:
        return None

    def per_channel(key: str, neutral: float) -> tuple[float, ...]:
        values = settings[key] if settings.get("do_normalize") else neutral
        return tuple(np.resize(values, channels).tolist())

    resampling = Image.Resampling(settings.get("resample", Image.Resampling.BILINEAR))
    interpolation: Any = resampling.name.lower()
    return ImagePreprocessing(
        input=_PIXELS,
        mask=mask,
        fit=fit,
        size=target,
        interpolation=interpolation,
        crop=crop,
        crop_rounding="down",
        alpha="white" if settings.get("do_convert_rgb") else "drop",
        scale=settings["rescale_factor"] if settings.get("do_rescale") else 1.0,
        mean=per_channel("image_mean", 0.0),
        std=per_channel("image_std", 1.0),
    )
