"""What the user asked to export, and what a source makes of it."""

import ast
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from ...errors import DropserveError, ExportError
from ...runtime.bundle.manifest import Preprocessing, Task, TensorSpec


@dataclass(frozen=True)
class Request:
    """The options of `dropserve export` that say which model, and what it takes and gives."""

    source: str
    arguments: Mapping[str, Any] = field(default_factory=dict)
    weights: Path | None = None
    weights_key: str | None = None
    random_weights: bool = False
    trust_pickle: bool = False
    inputs: tuple[str, ...] = ()
    limits: Mapping[str, int] = field(default_factory=dict)
    example: Path | None = None
    task: Task | None = None
    class_axis: int | None = None
    labels: Path | None = None
    tokenizer: str | None = None
    transform: str | None = None
    # Whether a scikit-learn transformer makes the inputs, and so can make up an example.
    encoded: bool = False


@dataclass(frozen=True)
class Source:
    """A model with all that is known about it, and notes on what was chosen for the user."""

    model: nn.Module | Path
    example: Any = None
    inputs: tuple[TensorSpec, ...] = ()
    limits: Mapping[str, int] = field(default_factory=dict)
    task: Task | None = None
    class_axis: int | None = None
    labels: tuple[str, ...] | None = None
    preprocessing: Preprocessing | None = None
    # The user's own, which takes the place of `preprocessing`.
    transform: Any = None
    files: Mapping[str, bytes] = field(default_factory=dict)
    rate_hint: str | None = None
    notes: tuple[str, ...] = ()

    def options(self) -> dict[str, Any]:
        """The keyword arguments of `export_model` that this source fills."""
        others = "model", "example", "notes", "transform"
        options = {key: value for key, value in vars(self).items() if key not in others}
        return options | {
            "preprocessing": self.preprocessing if self.transform is None else self.transform
        }


def parse_arguments(texts: Iterable[str]) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    for text in texts:
        key, equals, value = (part.strip() for part in text.partition("="))
        if not equals or not key.isidentifier():
            raise ExportError(f"--arg {text} is not KEY=VALUE, as in --arg drop_path_rate=0.1.")
        if key in arguments:
            raise ExportError(f"--arg {key} is given twice. Keep one.")
        # As a string, "false" would be true.
        literal = value.title() if value.lower() in ("true", "false") else value
        try:
            arguments[key] = ast.literal_eval(literal)
        except ValueError, SyntaxError, TypeError:
            arguments[key] = value
    return arguments


def parse_limits(texts: Iterable[str]) -> dict[str, int]:
    limits: dict[str, int] = {}
    for text in texts:
        axis, _, most = (part.strip() for part in text.partition("="))
        if not (axis.isidentifier() and most.isdecimal() and int(most)):
            raise ExportError(f"--limit {text} is not AXIS=N, as in --limit tokens=512.")
        if axis in limits:
            raise ExportError(f"--limit {axis} is given twice. Keep one.")
        limits[axis] = int(most)
    return limits


def listed(names: Iterable[str], most: int = 12) -> str:
    names = list(names)
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


@contextmanager
def explained(what: str, fix: str = "") -> Iterator[None]:
    """Turn whatever other people's code raises, or exits with, into an error of ours."""
    try:
        yield
    except DropserveError:
        raise
    except (Exception, SystemExit) as error:
        cause = f"{type(error).__name__}: {str(error).strip()}"
        raise ExportError(f"{what}.\n  {cause}\n{fix}".strip()) from error
