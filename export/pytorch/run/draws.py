"""The record of one random draw, and how draws are shown to the user."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from ....runtime.bundle.manifest import Noise
from .locations import Place, site_names


@dataclass(frozen=True)
class Draw:
    place: Place
    operator: str
    # None where the sampler cannot take the draw as an input.
    noise: Noise | None = None
    # A layer of torch's own, such as dropout, which has an eval-mode form to be held at.
    layer: bool = False
    # For a layer: the value that makes it its eval-mode form, if one does.
    neutral: float | None = None
    # What torch's own primitive must draw for the outcomes `noise.a` and `noise.b`.
    raw: tuple[float, float] | None = None

    @property
    def is_toss(self) -> bool:
        return self.noise is not None and self.noise.law == "bernoulli"

    def __str__(self) -> str:
        rate = f", p={self.noise.rate:.3g}" if self.noise and self.is_toss else ""
        return self.operator + rate


def mean_of(noise: Noise) -> float:
    if noise.law == "bernoulli":
        return noise.rate * noise.a + (1 - noise.rate) * noise.b
    return noise.a if noise.law == "normal" else (noise.a + noise.b) / 2


def listing(draws: Sequence[Draw], names: Mapping[Place, str] | None = None, most: int = 12) -> str:
    names = names or site_names(draw.place for draw in draws)
    lines = [
        f"  {names[draw.place]}   {draw}   {draw.place.users_source}   {draw.place.code}".rstrip()
        for draw in draws[:most]
    ]
    if len(draws) > most:
        lines.append(f"  and {len(draws) - most} more")
    return "\n".join(lines)


def some_of(names: Collection[str], most: int = 12) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(list(names)[:most]) + rest
