"""`timm:NAME`, which may also be timm's own `hf-hub:REPO` or `local-dir:FOLDER`."""

import math
from collections.abc import Mapping
from dataclasses import replace
from difflib import get_close_matches
from functools import partial
from typing import Any

import timm
import timm.data

from ...errors import ExportError
from ...runtime.bundle.manifest import ImagePreprocessing
from ..interface.specs import parse_spec
from .building import build, untrained
from .checkpoints import read_checkpoint
from .request import Request, Source, explained, listed
from .vision import first_parameter, with_image_input, with_image_preprocessing

# The options of timm's training script, by the name that its models give them.
_OPTIONS = {
    "drop": "drop_rate",
    "drop_connect": "drop_path_rate",
    "drop_path": "drop_path_rate",
    "drop_block": "drop_block_rate",
    "gp": "global_pool",
}
_ARGUMENTS = {*_OPTIONS.values(), "num_classes", "in_chans", "bn_eps"}
_DATA_OPTIONS = ("img_size", "input_size", "mean", "std", "crop_pct", "crop_mode", "interpolation")


def load(name: str, request: Request) -> Source:
    checkpoint = read_checkpoint(request)
    saved = checkpoint.settings if checkpoint else {}
    name = _checked_name(name, saved)
    if checkpoint:
        saved = {_OPTIONS.get(key, key): v for key, v in saved.items() if v is not None}
        checkpoint = replace(checkpoint, settings=saved)
    offered = {
        key: value
        for key, value in saved.items()
        if key in _ARGUMENTS or key.endswith("drop_rate") or key in saved.get("model_kwargs", ())
    }
    # Other scripts use the same words for other things, and only timm's own saves `arch`.
    data = {key: saved[key] for key in _DATA_OPTIONS if key in saved and "arch" in saved}
    if data:
        with explained(f"The image size saved in {request.weights} is not valid"):
            implied = timm.models.resolve_model_input_args(name, data)
        offered = {
            key: implied[key] for key in ("in_chans", "img_size") if key in implied
        } | offered
    pretrained = checkpoint is None and not request.random_weights
    model: Any
    model, notes = build(
        partial(timm.create_model, name, pretrained=pretrained),
        request,
        checkpoint,
        offered,
        fix="Check each --arg. Where pretrained weights cannot be had, pass --weights FILE.",
    )
    card = model.pretrained_cfg
    classes = getattr(model, "num_classes", 0)
    # Some heads start at zero, so a new one can be the same under every seed.
    if pretrained and classes and classes != card["num_classes"]:
        raise untrained(request, [f"its head for {classes} classes"])
    source = Source(
        model,
        task="classification" if classes else None,
        labels=_labels(model) if pretrained and classes else None,
        rate_hint="timm builds most models with their rates at zero, whatever they were trained "
        "with. Pass the training rates, as in --arg drop_path_rate=0.1 --arg drop_rate=0.2.",
        notes=tuple(notes or [f"Weights: pretrained, {card.get('hf_hub_id') or name}."]),
    )
    return _with_images(source, model, request, data)


def _checked_name(name: str, saved: Mapping[str, Any]) -> str:
    """The name to build, with the tag that training used where the user gave none."""
    if ":" in name:
        return name
    architecture, _, tag = name.partition(".")
    if not timm.is_model(architecture):
        close = get_close_matches(architecture, timm.list_models())
        offer = f" Similar names: {listed(close)}." if close else ""
        raise ExportError(f"timm has no model named {architecture}.{offer}")
    trained = saved.get("arch")
    if "args" not in saved or not isinstance(trained, str) or not timm.is_model(trained):
        return name
    if trained.partition(".")[0] != architecture:
        raise ExportError(f"The checkpoint was trained as {trained}. Export timm:{trained}.")
    return name if tag else trained


def _labels(model: Any) -> tuple[str, ...] | None:
    card = model.pretrained_cfg
    if names := card.get("label_names"):
        names = [names[key] for key in sorted(names, key=int)] if isinstance(names, dict) else names
        return tuple(map(str, names))
    # The number of classes names an ImageNet subset only among timm's own weights.
    official = card.get("hf_hub_id", "").startswith("timm/") or card.get("url")
    subset = timm.data.infer_imagenet_subset(model) if official else None
    return tuple(timm.data.ImageNetInfo(subset).label_descriptions()) if subset else None


def _with_images(source: Source, model: Any, request: Request, options: dict[str, Any]) -> Source:
    if size := request.arguments.get("img_size"):
        options = options | {"img_size": size}
    if len(request.inputs) == 1:
        shape = parse_spec(request.inputs[0]).shape[1:]
        if len(shape) == 3 and all(isinstance(size, int) for size in shape):
            options = options | {"input_size": shape, "img_size": None}
    with explained("The model does not take that image", "Set --arg img_size or --arg in_chans."):
        config = timm.data.resolve_input_data_config(model, options)
    channels, height, width = config["input_size"]
    name = first_parameter(model)
    source = with_image_input(source, name, channels, (height, width))

    scaled = math.floor(height / config["crop_pct"]), math.floor(width / config["crop_pct"])
    fits: dict[str, Any] = {"squash": "stretch", "border": "contain"}
    record = ImagePreprocessing(
        input=name,
        fit=fits.get(config["crop_mode"], "shorter" if height == width else "cover"),
        size=scaled,
        interpolation=config["interpolation"],
        crop=(height, width),
        mean=config["mean"],
        std=config["std"],
    )
    transform = timm.data.create_transform(**config)
    return with_image_preprocessing(source, record, transform, "timm's evaluation transform")
