"""Where in the user's model a draw happens, and the name by which `--strip` knows it."""

import linecache
import sys
import sysconfig
import traceback
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from types import FrameType

import numpy
import onnx
import onnx_ir
import onnxscript
import torch
from torch import nn

from .private_copy import PATH

_NETWORK = str(Path(__file__).with_name("network.py"))
# The folders of the export itself, and of the libraries that run and translate a model.
_LIBRARIES = tuple(
    f"{Path(str(file)).parent.as_posix()}/"
    for file in (
        Path(__file__).parents[1],
        *(m.__file__ for m in (torch, numpy, onnx, onnx_ir, onnxscript)),
    )
)
_STANDARD = (sysconfig.get_path("stdlib"), "<frozen ")


@cache
def is_standard(file: str) -> bool:
    return file.startswith(_STANDARD) and "-packages" not in file


@cache
def is_users(file: str) -> bool:
    """Whether a file is the model's own code, or that of a model library such as timm."""
    return not (is_standard(file) or Path(file).as_posix().startswith(_LIBRARIES))


def users_line(*errors: BaseException) -> str:
    """The last line of the user's that the errors passed through, as the end of a message."""
    frames = [frame for error in errors for frame in traceback.extract_tb(error.__traceback__)]
    last = next((frame for frame in reversed(frames) if is_users(frame.filename)), None)
    return f"\n  {Path(last.filename).name}:{last.lineno}   {last.line}" if last else ""


def callers(frame: FrameType | None) -> Iterator[FrameType]:
    """The frames from this one out to the call of the model."""
    while frame is not None and frame.f_code.co_filename != _NETWORK:
        yield frame
        frame = frame.f_back


@dataclass(frozen=True)
class Place:
    """The `nth` draw that one module makes on one line. It is the same in every run."""

    module: str
    file: str
    line: int
    nth: int = 1
    in_torch: bool = True

    @property
    def source(self) -> str:
        return f"{Path(self.file).name}:{self.line}"

    @property
    def users_source(self) -> str:
        """Empty where no line of the user's leads to the draw, as in a bare `nn.Sequential`."""
        return self.source if is_users(self.file) else ""

    @property
    def file_line(self) -> tuple[str, int]:
        return self.file, self.line

    @property
    def code(self) -> str:
        return linecache.getline(self.file, self.line).strip() if is_users(self.file) else ""

    @property
    def owner(self) -> str:
        return self.module or "model"

    @property
    def full_name(self) -> str:
        return f"{self.owner}:{self.line}" + (f"#{self.nth}" if self.nth > 1 else "")


class Places:
    """Hands out the places of one forward pass."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[str, str, int, bool]] = Counter()
        # Those handed out, in order; among them, a run may note the paths of the modules it calls.
        self.steps: list[Place | str] = []
        # Those of draws that this pass skips. Later draws on their lines keep their own numbers.
        self.absent: set[Place] = set()

    def restart(self) -> None:
        self._counts.clear()
        self.steps.clear()

    def next(self, frame: FrameType | None = None, *, in_torch: bool = True) -> Place:
        module = line = fallback = None
        for caller in callers(frame or sys._getframe(1)):
            code = caller.f_code
            if line is None and is_users(code.co_filename):
                line = code.co_filename, caller.f_lineno
            if module is None and code.co_argcount:
                owner = caller.f_locals.get(code.co_varnames[0])
                if isinstance(owner, nn.Module):
                    module = vars(owner).get(PATH)
                    fallback = fallback or (code.co_filename, caller.f_lineno)
            if module is not None and line is not None:
                break
        file, number = line or fallback or ("unknown", 0)
        key = module or "", file, number, in_torch
        while True:
            self._counts[key] += 1
            place = Place(module or "", file, number, self._counts[key], in_torch)
            if place not in self.absent:
                self.steps.append(place)
                return place


def site_names(places: Iterable[Place]) -> dict[Place, str]:
    """A module's path where it draws once; otherwise that with the line, and the turn on it."""
    places = list(places)
    draws = Counter(place.module for place in places)
    return {p: p.owner if draws[p.module] == 1 else p.full_name for p in places}


def matching(pattern: str, places: Iterable[Place]) -> set[Place]:
    """The sites that a `--strip` names: one site, all of a module's own, or those of a glob."""
    return {
        place
        for place in places
        if any(
            name == pattern or fnmatchcase(name, pattern) for name in (place.owner, place.full_name)
        )
    }
