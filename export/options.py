"""The keywords of `export_model`, gathered by the stage that reads them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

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
