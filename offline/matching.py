"""Find, by name, the columns that feed each of a model's inputs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ..errors import InputError
from ..runtime.manifest import Manifest, Tensor
from .data import Data, folded
from .formats import LABEL, PATH

TEXT, PAIR, IMAGE = "text", "text_pair", "image"
# More numbered columns than this are not looked for.
MAX_NUMBERED = 20_000


@dataclass(frozen=True)
class Match:
    kind: Literal["arrays", "text", "image"]
    # For arrays, the columns of each input in turn. Otherwise one entry.
    columns: tuple[tuple[str, ...], ...]


def wanted_names(manifest: Manifest, asked: Sequence[str]) -> set[str]:
    """Every name that may be matched, by which a header can be told from a title."""
    names = {end for name in asked for end in (name, *name.split(".."))}
    return names.union(*(sum(match.columns, ()) for match in _candidates(manifest)))


def match_columns(
    data: Data, manifest: Manifest, asked: Sequence[str], taken: Sequence[str]
) -> Match:
    """`asked` is the user's choice of columns, if any; `taken` are those that hold labels."""
    if asked:
        return _chosen(manifest, resolve(data, asked))
    candidates = _candidates(manifest)
    for match in candidates:
        if all(find(data, name) is not None for group in match.columns for name in group):
            return Match(match.kind, tuple(resolve(data, group) for group in match.columns))
    free = [name for name in data.names if name not in (*taken, LABEL)]
    if data.arrays and len(free) == len(manifest.inputs) == 1:
        return Match("arrays", ((free[0],),))

    expected = sum(candidates[0].columns, ())
    expected = (TEXT,) if candidates[0].kind == "text" else expected
    missing = [name for name in expected if find(data, name) is None]
    raise InputError(
        f"{data.path} lacks the model's columns: {listed(missing)}. It has: {listed(data.names)}.\n"
        f"The model takes {', '.join(map(str, manifest.inputs))}. Rename the columns, or name "
        "those that feed it, in its order, with --columns A,B,C or --columns FIRST..LAST."
    )


def find(data: Data, name: str) -> str | None:
    if name in data.names:
        return name
    near = [other for other in data.names if folded(other) == folded(name)]
    if len(near) > 1:
        raise InputError(f"{data.path} has several columns that may be {name!r}: {listed(near)}.")
    return near[0] if near else None


def resolve(data: Data, names: Sequence[str]) -> tuple[str, ...]:
    """The table's own spelling of each name, with FIRST..LAST written out."""
    found: list[str] = []
    for name in names:
        ends = [name] if name in data.names else name.split("..", 1)
        columns = [find(data, end) for end in ends]
        if None in columns:
            lacking = ends[columns.index(None)]
            raise InputError(f"{data.path} has no {lacking!r}. It has: {listed(data.names)}.")
        first, last = (data.names.index(str(columns[k])) for k in (0, -1))
        if last < first:
            raise InputError(f"{ends[-1]!r} comes before {ends[0]!r} in {data.path}.")
        found += data.names[first : last + 1]
    return tuple(found)


def listed(names: Sequence[str], most: int = 20) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(repr(name[:60]) for name in names[:most]) + more


def _candidates(manifest: Manifest) -> list[Match]:
    """The layouts that are understood without being told, the most usual first."""
    matches = []
    if manifest.columns:
        matches.append(Match("arrays", (manifest.columns,)))
    if record := manifest.preprocessing:
        groups = [(TEXT, PAIR), (TEXT,)] if record.kind == "text" else [(IMAGE,), (PATH,)]
        matches += [Match(record.kind, (group,)) for group in groups]
    matches.append(Match("arrays", tuple((spec.name,) for spec in manifest.inputs)))
    size = _fixed_size(manifest.inputs[0])
    if len(manifest.inputs) == 1 and size and size <= MAX_NUMBERED and not manifest.columns:
        name = manifest.inputs[0].name
        for joint, first in ((joint, first) for first in (0, 1) for joint in ("", "_", ".")):
            group = tuple(f"{name}{joint}{k}" for k in range(first, first + size))
            matches.append(Match("arrays", (group,)))
    return matches


def _chosen(manifest: Manifest, names: tuple[str, ...]) -> Match:
    record, specs = manifest.preprocessing, manifest.inputs
    if record and len(names) <= (2 if record.kind == "text" else 1):
        return Match(record.kind, (names,))
    if len(names) == len(specs):
        return Match("arrays", tuple((name,) for name in names))
    if len(specs) == 1 and _fixed_size(specs[0]) in (len(names), None):
        return Match("arrays", (names,))
    raise InputError(
        f"--columns names {len(names)} columns, and the model takes {', '.join(map(str, specs))}. "
        "Name a column for each input or, where there is only one input, for each of its values."
    )


def _fixed_size(spec: Tensor) -> int | None:
    sizes = [axis for axis in spec.row_shape if isinstance(axis, int)]
    return math.prod(sizes) if len(sizes) == len(spec.row_shape) else None
