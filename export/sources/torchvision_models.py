"""`torchvision:NAME`, or `torchvision:NAME.WEIGHTS` for other weights than its default."""

import inspect
from dataclasses import replace
from difflib import get_close_matches
from functools import partial
from typing import Any

from torchvision import models
from torchvision.transforms import InterpolationMode
from torchvision.transforms._presets import ImageClassification, SemanticSegmentation

from ...errors import ExportError
from ...runtime.bundle.manifest import ImagePreprocessing
from .building import build
from .checkpoints import read_checkpoint
from .request import Request, Source, listed
from .vision import first_parameter, with_image_input, with_image_preprocessing

_ARGUMENTS = ("num_classes", "aux_loss", "dropout", "attention_dropout", "stochastic_depth_prob")
# The options of torchvision's training script, by the name that its transform gives them.
_DATA_OPTIONS = {"val_resize_size": "resize_size", "val_crop_size": "crop_size"}


def load(name: str, request: Request) -> Source:
    arguments = dict(request.arguments)
    name, _, tag = name.partition(".")
    published = _published(name.lower(), str(arguments.pop("weights", tag) or "DEFAULT"))
    checkpoint = read_checkpoint(request)
    saved = checkpoint.settings if checkpoint else {}
    pretrained = checkpoint is None and not request.random_weights

    builder = models.get_model_builder(name)
    fixed = {"weights": published if pretrained else None}
    if "weights_backbone" in inspect.signature(builder).parameters:
        fixed["weights_backbone"] = None
    model, notes = build(
        partial(builder, **fixed),
        replace(request, arguments=arguments),
        checkpoint,
        {key: saved[key] for key in _ARGUMENTS if saved.get(key) is not None},
        fix="Check each --arg. Where pretrained weights cannot be had, pass --weights FILE.",
    )
    if checkpoint and hasattr(model, "transform_input") and "transform_input" not in arguments:
        raise ExportError(
            f"{name} rescales its input if it was fine-tuned from torchvision's weights, and a "
            "state dict does not say. Pass --arg transform_input=True if it was, or else False."
        )
    source = Source(
        model,
        labels=tuple(published.meta.get("categories", ())) or None if pretrained else None,
        rate_hint="If the model was trained with dropout or stochastic depth, pass its rates, as "
        "in --arg dropout=0.2 or --arg stochastic_depth_prob=0.1.",
        notes=tuple(notes or [f"Weights: pretrained, {published}."]),
    )

    transform = published.transforms()
    if isinstance(transform, ImageClassification):
        trained = {ours: saved[key] for key, ours in _DATA_OPTIONS.items() if key in saved}
        if trained and "interpolation" in saved:
            trained["interpolation"] = InterpolationMode(saved["interpolation"])
        if "image_size" in arguments:
            trained |= dict.fromkeys(_DATA_OPTIONS.values(), arguments["image_size"])
        transform = published.transforms(**trained)
        source = replace(source, task="classification")
        crop = (transform.crop_size[0], transform.crop_size[0])
    elif isinstance(transform, SemanticSegmentation):
        source = replace(source, task="classification", class_axis=1)
        crop = None
    else:
        return replace(source, labels=None)
    record = ImagePreprocessing(
        input=first_parameter(model),
        fit="shorter",
        size=(transform.resize_size[0], transform.resize_size[0]),
        interpolation=transform.interpolation.value,
        crop=crop,
        mean=transform.mean,
        std=transform.std,
    )
    source = with_image_input(source, record.input, 3, crop)
    return with_image_preprocessing(source, record, transform, f"the transform of {published}")


def _published(name: str, tag: str) -> Any:
    if name not in models.list_models():
        close = get_close_matches(name, models.list_models())
        offer = f" Similar names: {listed(close)}." if close else ""
        raise ExportError(f"torchvision has no model named {name}.{offer}")
    published = models.get_model_weights(name).__members__
    tag = tag.rpartition(".")[2].upper()
    if tag not in published:
        raise ExportError(
            f"torchvision's {name} has no weights {tag}. It has: {listed(published)}."
        )
    return published[tag]
