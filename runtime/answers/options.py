"""The options of a request for uncertainty, checked before any work is done."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from ...errors import InputError
from ..bundle.manifest import Manifest
from .estimate import FIELDS

MAX_SAMPLES = 65_536
MAX_SEED = 2**64 - 1


@dataclass(frozen=True)
class Options:
    """Requests with equal options go through one ensemble, and so can be batched together."""

    samples: int = 32
    seed: int = 0
    tolerance: float | None = None
    return_samples: bool = False
    fields: Sequence[str] | None = None
    coverage: float | None = None

    def __post_init__(self) -> None:
        for name, low, high in (("samples", 2, MAX_SAMPLES), ("seed", 0, MAX_SEED)):
            value = getattr(self, name)
            if not _is(value, Integral) or not low <= value <= high:
                raise InputError(f"{name} must be a whole number from {low} to {high}.")
            object.__setattr__(self, name, int(value))
        if self.tolerance is not None and not (
            _is(self.tolerance, Real) and 0 < self.tolerance < math.inf
        ):
            raise InputError("tolerance must be a number above zero.")
        if self.coverage is not None and not (_is(self.coverage, Real) and 0 < self.coverage < 1):
            raise InputError("coverage must be a number between 0 and 1, such as 0.9.")
        if not isinstance(self.return_samples, bool):
            raise InputError("return_samples must be true or false.")
        if self.fields is not None:
            names = [self.fields] if isinstance(self.fields, str) else self.fields
            if not (isinstance(names, list | tuple) and names and all(n in FIELDS for n in names)):
                raise InputError(f"fields must list one or more of: {', '.join(FIELDS)}.")
            object.__setattr__(self, "fields", tuple(names))

    @property
    def ensemble(self) -> dict[str, int]:
        """What names the sub-networks."""
        return {"samples": self.samples, "seed": self.seed}


def options_for(manifest: Manifest, **given: Any) -> Options:
    """An option that is None is one left out. A calibration's ensemble is its bundle's default."""
    fitted = manifest.calibration
    defaults: dict[str, Any] = {"samples": fitted.samples, "seed": fitted.seed} if fitted else {}
    return Options(**defaults | {name: one for name, one in given.items() if one is not None})


def _is(value: object, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)
