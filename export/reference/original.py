"""What is found in the original, whether that is a torch module or a foreign ONNX file."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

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
    def __init__(self, pattern: str, sites: Iterable[str], flag: str = "--strip") -> None:
        known = ", ".join(islice(sites, 40)) or "none"
        super().__init__(f"{flag} {pattern} names no site. The model's sites are: {known}.")


@dataclass(frozen=True)
class Plain:
    """The plain graph, tidied but not yet verified, and the answers that it must give."""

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


@dataclass(frozen=True)
class Marking:
    """What the search for sites found."""

    # None where nothing is drawn.
    marked: Marked | None
    # Beyond those that the plain graph had to strip.
    stripped: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Original:
    # What a report calls it.
    name: str
    plain: Plain
    # Every row that the user gave; and the same as it was given, with a data frame's columns.
    example: Arrays
    given: Mapping[str, Any]
    stripped: tuple[str, ...]
    # Slow, so it waits until the plain graph has passed. It raises UncertaintyUnavailableError
    # where the sites cannot be sampled.
    mark_sites: Callable[[], Marking]
    # What to do if nothing is drawn.
    rate_hint: str
    # For each distribution that the model returns: the outputs that hold its mean and its variance.
    distributions: Mapping[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
