"""What the pipeline needs from a model, whether that is a torch module or a foreign ONNX file."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir

from ...errors import ExportError
from ...runtime.bundle.manifest import Check, Site, TensorSpec
from ...runtime.rows import Arrays
from .comparison import Comparison
from .trials import Trial

# The noise of the site of that name, for a draw of that shape.
type Given = Callable[[str, Sequence[int]], np.ndarray]


class UnknownSiteError(ExportError):
    def __init__(self, pattern: str, sites: Iterable[str]) -> None:
        known = ", ".join(islice(sites, 40)) or "none"
        super().__init__(f"--strip {pattern} names no site. The model's sites are: {known}.")


@dataclass(frozen=True)
class Plain:
    """The plain graph, not yet verified, and the answers that it must give."""

    model: ir.Model
    inputs: tuple[TensorSpec, ...]
    limits: dict[str, int]
    trials: list[Trial]
    comparison: Comparison
    checks: list[Check] = field(default_factory=list)
    # By a trial's place in the list: what a mismatch on it means, where we know.
    refusals: Mapping[int, Callable[[str], ExportError]] = field(default_factory=dict)


@dataclass(frozen=True)
class Marked:
    """The graph with a marker for each site, and the reference for it under given noise."""

    model: ir.Model
    # By the markers' `site` attribute. Their shapes and widths are not known yet.
    sites: list[Site]
    neutrals: Mapping[str, float | None]
    replay: Callable[[Arrays, Given], Arrays]
    checks: list[Check] = field(default_factory=list)


class Origin(Protocol):
    # What the reference is called in a report; the sites held so far; remarks for the user.
    reference: str
    stripped: list[str]
    notes: list[str]
    # What to do if nothing is drawn.
    rate_hint: str
    # Every row that the user gave.
    example: Arrays
    # The same as it was given, in which a data frame still has its columns' names.
    given: Mapping[str, Any]

    def plain(self) -> Plain: ...

    def marked(self, plain: Plain) -> Marked | None:
        """None where nothing is drawn. UncertaintyUnavailableError where it cannot be sampled."""
