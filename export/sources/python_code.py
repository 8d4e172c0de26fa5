"""`file.py:callable` and `package.module:callable`: a class, a function or a ready model."""

import importlib
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from ...errors import ExportError
from .building import build, seeded
from .checkpoints import read_checkpoint
from .hyperparameters import is_rate, require_agreement
from .request import Request, Source, explained, listed

_BUILD_FIX = "Pass the constructor's arguments with --arg KEY=VALUE."


def find(reference: str) -> tuple[ModuleType, str, Callable[..., Any]]:
    """The module that `LOCATION:NAME` imports, that name, and what it names."""
    location, colon, name = reference.rpartition(":")
    if not colon:
        raise ExportError(f"{reference} names nothing in Python. Write it as file.py:NAME.")
    with seeded(0), explained(f"{location} could not be imported"):
        module = _import(location)
    return module, name, _find(module, name, location)


def load(request: Request) -> Source:
    module, name, target = find(request.source)
    # After the import, so that a trusted pickle finds the classes that it names.
    checkpoint = read_checkpoint(request)
    saved = checkpoint.settings if checkpoint else {}
    require_agreement(request.arguments, saved)
    if isinstance(target, nn.Module) and request.arguments:
        raise ExportError(f"{request.source} is a model already built, so it takes no --arg.")

    built: list[nn.Module] = []

    def constructor(**arguments: Any) -> Any:
        def call(target: Any) -> Any:
            return target if isinstance(target, nn.Module) else target(**arguments)

        model = call(target)
        if isinstance(model, nn.Module):
            # A model made at import is built anew only by running its file again.
            if built and not set(model.parameters()).isdisjoint(built[0].parameters()):
                model = call(attrgetter(name)(_run_again(module)))
            built.append(model)
        return model

    model, notes = build(constructor, request, checkpoint, _offered(target, saved), _BUILD_FIX)
    return Source(
        model,
        rate_hint="A state dict holds no rates. If the model was trained with dropout or "
        "stochastic depth, pass its rates to the constructor with --arg KEY=VALUE.",
        notes=tuple(notes or [f"Weights: as {request.source} makes or loads them."]),
    )


def _import(location: str) -> ModuleType:
    if not location.endswith(".py"):
        _search_first(Path.cwd())
        return importlib.import_module(location)
    path = Path(location).resolve()
    if not path.is_file():
        raise ExportError(f"{location} does not exist.")
    # A file may import its siblings by their bare names, relatively, or from the project's root.
    root, parts = path.parent, [] if path.stem == "__init__" else [path.stem]
    dots = re.findall(rb"^\s*from (\.+)", path.read_bytes(), re.MULTILINE)
    levels = max(map(len, dots), default=0)
    while root.name.isidentifier() and (len(parts) <= levels or (root / "__init__.py").exists()):
        root, parts = root.parent, [root.name, *parts]
    for folder in (Path.cwd(), path.parent, root):
        _search_first(folder)
    name = ".".join(parts)
    if "." not in path.stem:
        top = parts[0]
        found = sys.modules[top].__spec__ if top in sys.modules else importlib.util.find_spec(top)
        if found and root / top in _homes(found):
            return importlib.import_module(name)
        if len(parts) > 1:
            # Its package's name is taken, so the package is imported under another.
            package = ModuleType(f"_dropserve_source_{top}")
            package.__path__ = [str(root / top)]
            sys.modules[package.__name__] = package
            return importlib.import_module(".".join([package.__name__, *parts[1:]]))
    # The file's name is another module's too, or no module's.
    return _run(f"_dropserve_source_{path.stem.replace('.', '_')}", path, register=True)


def _homes(spec: ModuleSpec) -> list[Path]:
    """A package's folders, or a module's file without its suffix."""
    folders = [Path(folder).resolve() for folder in spec.submodule_search_locations or ()]
    return folders or [Path(spec.origin or spec.name).resolve().with_suffix("")]


def _search_first(folder: Path) -> None:
    sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]
    importlib.invalidate_caches()


def _run(name: str, path: Path, *, register: bool) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ExportError(f"{path} is not a Python file.")
    module = importlib.util.module_from_spec(spec)
    if register:
        sys.modules[name] = module
    spec.loader.exec_module(module)
    return module


def _run_again(module: ModuleType) -> ModuleType:
    return _run(module.__name__, Path(inspect.getfile(module)), register=False)


def _find(module: ModuleType, name: str, location: str) -> Callable[..., Any]:
    try:
        target = attrgetter(name)(module)
    except AttributeError:
        target = None
    if callable(target):
        return target
    own = [
        key
        for key, value in vars(module).items()
        if callable(value) and getattr(value, "__module__", None) == module.__name__
    ]
    offer = f" It defines: {listed(own)}." if own else ""
    raise ExportError(
        f"{location} has no class, function, model or transform named {name!r}.{offer}"
    )


def _offered(target: Callable[..., Any], saved: Mapping[str, Any]) -> dict[str, Any]:
    """The saved settings that `target` names, and for its `**kwargs` those meant for a model."""
    if isinstance(target, nn.Module) or not saved:
        return {}
    parameters = inspect.signature(target).parameters.values()
    names = {
        one.name for one in parameters if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)
    }
    if any(one.kind is one.VAR_KEYWORD for one in parameters):
        names |= {*saved.get("hyper_parameters", ()), *saved.get("model_kwargs", ())}
        names |= {key for key in saved if is_rate(key) or key == "num_classes"}
    return {key: value for key, value in saved.items() if key in names}
