"""How one run of the model departs from calling it as it stands."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from .locations import Place
from .means import StepMeans

type Outcome = Literal["a", "b"]
Level = Literal["mean", "a", "b"]
# A file, and a number in it.
type Line = tuple[str, int]
# A line that reads `self.training`.
type Read = Line
EVERY_READ = frozenset({("*", 0)})
# A module's path, and which of its calls.
type ModuleCall = tuple[str, int]


@dataclass(frozen=True)
class Skip:
    """A Python `if` as a gate: dropping is `calls` giving zeros, or handing back their input."""

    calls: tuple[ModuleCall, ...]
    gives: Literal["zeros", "input"]


@dataclass(frozen=True)
class Policy:
    # Draws that are not made. A layer takes its eval-mode form; a bare draw takes this level.
    held: Mapping[Place, Level] = field(default_factory=dict)
    # For a draw whose mask is not linear in it: what stands for the mask while the draw is held.
    means: Mapping[Place, StepMeans] = field(default_factory=dict)
    # For a toss that steers a Python `if`: the outcome that it is told, and the gate that it is.
    answers: Mapping[Place, Outcome] = field(default_factory=dict)
    skips: Mapping[Place, Skip] = field(default_factory=dict)
    # The lines whose drawn numbers stay tensors, though they ask Python, NumPy or `item` for them.
    lifted: frozenset[Line] = frozenset()
    # In training mode: the reads that get eval mode's answer. Normalisation is frozen too.
    pinned: frozenset[Read] | None = None
