"""The keywords of `export_model`, gathered by the stage that reads them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import ExportError
from ..runtime.bundle.manifest import Preprocessing, TensorSpec
from .interface.columns import ColumnNames
from .interface.transforms import Transform
from .interface.variances import VarianceChoice


@dataclass(frozen=True)
class InterfaceOptions:
    """How the model is fed, and how its answers come back to the user's units."""

    example: Any
    specs: list[TensorSpec]
    limits: Mapping[str, int]
    columns: ColumnNames | None
    input_scaler: Any
    target_scaler: Any
    variances: tuple[VarianceChoice, ...]
    preprocessing: Preprocessing | Transform | None


@dataclass(frozen=True)
class SamplingOptions:
    """Whether to build a sampler, and from which sites."""

    wanted: bool = True
    strip: tuple[str, ...] = ()
    # Sites that draw in eval mode on purpose: held in the plain graph, and sampled.
    always_on: tuple[str, ...] = ()
    # What to do if nothing is drawn, where the model's source knows better than we do.
    rate_hint: str | None = None


def split_sites[T](
    strip: Sequence[str], always_on: Sequence[str], matching: Callable[[str], Iterable[T]]
) -> tuple[set[T], set[T]]:
    """The sites to strip, and those to keep on. Where both name one, the narrower pattern wins."""

    def narrowness(pattern: str) -> tuple[bool, int]:
        return not set(pattern) & set("*?["), len(pattern)

    stripped, kept = (
        {site: pattern for pattern in sorted(given, key=narrowness) for site in matching(pattern)}
        for given in (strip, always_on)
    )
    for site in stripped.keys() & kept.keys():
        if narrowness(stripped[site]) == narrowness(kept[site]):
            raise ExportError(
                f"Both --strip {stripped[site]} and --always-on {kept[site]} name the same site. "
                "Give it to one of them."
            )
        del (kept if narrowness(stripped[site]) > narrowness(kept[site]) else stripped)[site]
    return set(stripped), set(kept)
