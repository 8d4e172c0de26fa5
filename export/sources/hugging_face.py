"""`hf:NAME_OR_FOLDER`: a transformers model, as the class that its configuration names."""

import inspect
from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ...errors import ExportError
from ...runtime.bundle.manifest import BATCH, Task, TensorSpec
from .building import build, seeded, untrained
from .checkpoints import read_checkpoint
from .hyperparameters import is_rate, require_agreement
from .image_processors import with_image_processor
from .request import Request, Source, explained, listed
from .tokenizers import with_tokenizer
from .vision import without_preprocessing

_PROBLEMS: dict[str, Task] = {
    "single_label_classification": "classification",
    "multi_label_classification": "multilabel",
    "regression": "regression",
}
# Heads with one answer for a row, whose meaning `problem_type` gives.
_ROW_HEADS = tuple(f"For{kind}Classification" for kind in ("Sequence", "Image", "Audio", "Video"))
# Heads with a softmax at each position, and the axis of its classes.
_LABEL_AXES = {
    "ForTokenClassification": 2,
    "ForAudioFrameClassification": 2,
    "ForSemanticSegmentation": 1,
}
_VOCABULARY_HEADS = ("ForMaskedLM", "ForCausalLM", "LMHeadModel", "ForCTC")
# The detectors whose softmax has a last class for no object.
_SOFTMAX_DETECTORS = ("detr", "table-transformer", "yolos")
_FIX = "Name a model on the hub, or a folder that save_pretrained wrote."


def load(name: str, request: Request) -> Source:
    # What its loading report warns of is refused or noted here.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with explained(f"{request.source} could not be loaded", _FIX):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    checkpoint = read_checkpoint(request)
    saved = checkpoint.settings if checkpoint else {}
    require_agreement(request.arguments, saved)
    notes = [
        f"--arg {key}={value!r} replaces the configuration's {getattr(config, key)!r}."
        for key, value in request.arguments.items()
        if is_rate(key) and getattr(config, key, value) != value
    ]

    model: Any
    fresh: list[str] = []
    if checkpoint or request.random_weights:
        offered = {
            key: value
            for key, value in saved.items()
            if hasattr(config, key) and (is_rate(key) or key in ("num_labels", "problem_type"))
        }

        def constructor(**arguments: Any) -> Any:
            kind, configured, options = _configure(config, arguments)
            return kind._from_config(configured, dtype=torch.float32, **options)

        model, origin = build(constructor, request, checkpoint, offered)
    else:
        model, fresh, origin = _pretrained(name, config, request)

    rates = [key for key, value in model.config.to_dict().items() if is_rate(key) and value == 0]
    source = Source(
        model,
        rate_hint=f"Its configuration has {listed(rates)} at zero. If training used another rate, "
        f"pass it, as in --arg {rates[0]}=0.1."
        if rates
        else None,
        notes=(*origin, *notes),
    )
    source = _with_inputs(_with_task(source, model, request), model, name, request)
    if used := _used(model, source.example, fresh):
        raise untrained(request, used)
    return source


def _configure(config: Any, arguments: Mapping[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    """The model's class, its configuration, and the arguments that the class takes itself."""
    config = deepcopy(config)
    names = arguments.get("architectures", config.architectures)
    kind: Any
    if not names:
        kind = transformers.MODEL_MAPPING[type(config)]
    else:
        wanted = names if isinstance(names, str) else names[0]
        kind = getattr(transformers, wanted, None)
        if kind is None:
            raise ExportError(
                f"transformers has no class {wanted}. Name one with --arg architectures=CLASS, "
                "or export a class of your own as file.py:callable."
            )
    # A cache of past keys is no tensor, and one call has no use for it.
    if hasattr(config, "use_cache"):
        config.use_cache = False
    options = {}
    for key, value in arguments.items():
        if key == "attn_implementation" or key in inspect.signature(kind.__init__).parameters:
            options[key] = value
        elif not hasattr(config, key):
            rates = listed(filter(is_rate, config.to_dict()))
            raise ExportError(
                f"{type(config).__name__} has no setting {key}, so --arg {key} would do nothing. "
                f"Its rates are: {rates or 'none'}."
            )
        elif key != "architectures":
            setattr(config, key, value)
    return kind, config, options


def _pretrained(name: str, config: Any, request: Request) -> tuple[Any, list[str], list[str]]:
    """The model, the weights that its files lack, and notes."""
    with seeded(0), explained(f"{request.source} could not be loaded", _FIX):
        kind, config, options = _configure(config, request.arguments)
        model, loading = kind.from_pretrained(
            name,
            config=config,
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **options,
        )
    fresh = sorted({*loading["missing_keys"], *(key for key, *_ in loading["mismatched_keys"])})
    notes = [f"Weights: {name}, as {kind.__name__}."]
    unused = sorted(key for key in loading["unexpected_keys"] if "num_batches_tracked" not in key)
    if unused:
        notes.append(f"{kind.__name__} has no place for these of its weights: {listed(unused, 6)}.")
    return model, fresh, notes


def _used(model: Any, example: Mapping[str, Any] | None, names: Iterable[str]) -> list[str]:
    """Those of `names` that a prediction reads. A published model may lack what only trains."""
    names = list(names)
    if example is None or not names:
        return names
    read: set[int] = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            read.update(map(id, tree_leaves((args, kwargs))))
            return func(*args, **(kwargs or {}))

    weights = model.state_dict(keep_vars=True)
    with explained("The model does not run on its example"), torch.no_grad(), Watch():
        model.eval()(**example)
    return [name for name in names if name not in weights or id(weights[name]) in read]


def _with_task(source: Source, model: Any, request: Request) -> Source:
    config, head = model.config, type(model).__name__.removesuffix("WithTeacher")
    names = config.id2label or {}
    labels = tuple(str(names.get(index, index)) for index in range(config.num_labels))
    if head.endswith(_ROW_HEADS):
        task = _PROBLEMS.get(config.problem_type, "classification" if len(labels) > 1 else None)
        if task is None and request.task is None:
            note = (
                "Task: none, since one output with no problem_type may be a score or a logit. "
                "Pass --task regression or --task classification."
            )
            return replace(source, notes=(*source.notes, note))
        return replace(source, task=task, labels=labels if len(labels) > 1 else None)
    for suffix, axis in _LABEL_AXES.items():
        if head.endswith(suffix):
            return replace(source, task="classification", class_axis=axis, labels=labels)
    if head.endswith(_VOCABULARY_HEADS):
        return replace(source, task="classification", class_axis=2)
    if head.endswith("ForObjectDetection") and config.model_type in _SOFTMAX_DETECTORS:
        return replace(source, task="classification", class_axis=2, labels=(*labels, "no object"))
    return source


def _with_inputs(source: Source, model: Any, name: str, request: Request) -> Source:
    described = request.inputs or request.example
    if model.config.is_encoder_decoder and model.can_generate() and not described:
        raise ExportError(
            f"{request.source} generates step by step, and a bundle holds one forward pass. To "
            f"export that pass, give an --input for {model.main_input_name} and --input "
            "'decoder_input_ids:int64[batch,steps]'."
        )
    if model.main_input_name == "input_ids":
        return with_tokenizer(source, request.tokenizer or name, chosen=bool(request.tokenizer))
    if request.tokenizer:
        raise ExportError(f"{request.source} does not take text alone, so it has no --tokenizer.")
    if model.main_input_name == "pixel_values":
        return with_image_processor(source, model, name)
    source = without_preprocessing(source, "only images and text are prepared")
    if model.main_input_name != "input_values":
        return source
    waveform = TensorSpec(name="input_values", dtype="float32", shape=(BATCH, "time"))
    example = torch.randn(2, 8000, generator=torch.Generator().manual_seed(0))
    return replace(source, example={waveform.name: example}, inputs=(waveform,))
