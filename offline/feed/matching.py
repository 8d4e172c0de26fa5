"""Find, by name, the columns that feed each of a model's inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ...errors import InputError
from ...runtime.bundle.manifest import Manifest
from ...runtime.inputs.tables import split_columns
from ..read.data import LABEL, PATH, Data, folded

TEXT, PAIR, IMAGE = "text", "text_pair", "image"
# More numbered columns than this are not looked for.
MAX_NUMBERED = 20_000


@dataclass(frozen=True)
class Match:
    kind: Literal["arrays", "records", "text", "image"]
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
    if asked and manifest.table:
        return _chosen_records(_raw_names(manifest), resolve(data, asked))
    if asked:
        own = sum(manifest.table_columns.values(), ())
        return _chosen(manifest, in_order_of(own, resolve(data, asked)))
    candidates = _candidates(manifest)
    for match in candidates:
        if all(find(data, name) is not None for group in match.columns for name in group):
            return Match(match.kind, tuple(resolve(data, group) for group in match.columns))
    free = [name for name in data.names if name not in (*taken, LABEL)]
    if data.arrays and len(free) == len(manifest.inputs) == 1:
        return Match("arrays", ((free[0],),))

    kind = candidates[0].kind
    expected = (TEXT,) if kind == "text" else sum(candidates[0].columns, ())
    missing = [name for name in expected if find(data, name) is None]
    takes = listed(expected) if kind == "records" else ", ".join(map(str, manifest.inputs))
    advice = (
        f"The model takes {takes}. Rename the columns, or name "
        "those that feed it, in its order, with --columns A,B,C or --columns FIRST..LAST."
        if kind in ("arrays", "records")
        else f"Rename the column of {kind}s, or name it with --columns NAME."
    )
    raise InputError(
        f"{data.path} lacks the model's columns: {listed(missing)}. It has: {listed(data.names)}.\n"
        + advice
    )


def in_order_of(own: Sequence[str], chosen: tuple[str, ...]) -> tuple[str, ...]:
    """Columns that are just the bundle's `own` names go by those, however they were listed."""
    order = [folded(name) for name in own]
    if len(set(order)) < len(order) or sorted(order) != sorted(map(folded, chosen)):
        return chosen
    return tuple(sorted(chosen, key=lambda name: order.index(folded(name))))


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
    matches = [Match("records", (_raw_names(manifest),))] if manifest.table else []
    if columns := manifest.table_columns:
        groups = [columns.get(spec.name, (spec.name,)) for spec in manifest.inputs]
        matches.append(Match("arrays", tuple(groups)))
    if record := manifest.preprocessing:
        groups = [(TEXT, PAIR), (TEXT,)] if record.kind == "text" else [(IMAGE,), (PATH,)]
        matches += [Match(record.kind, (group,)) for group in groups]
    matches.append(Match("arrays", tuple((spec.name,) for spec in manifest.inputs)))
    size = manifest.inputs[0].row_values
    if (
        len(manifest.inputs) == 1
        and size
        and size <= MAX_NUMBERED
        and not (columns or manifest.table)
    ):
        name = manifest.inputs[0].name
        for joint, first in ((joint, first) for first in (0, 1) for joint in ("", "_", ".")):
            group = tuple(f"{name}{joint}{k}" for k in range(first, first + size))
            matches.append(Match("arrays", (group,)))
    return matches


def _raw_names(manifest: Manifest) -> tuple[str, ...]:
    return tuple(column.name for column in manifest.table.used) if manifest.table else ()


def _chosen_records(own: tuple[str, ...], names: tuple[str, ...]) -> Match:
    if len(names) != len(own):
        raise InputError(
            f"--columns names {len(names)} columns, and the model takes these {len(own)}: "
            f"{listed(own)}. Name one for each, in that order."
        )
    return Match("records", (in_order_of(own, names),))


def _chosen(manifest: Manifest, names: tuple[str, ...]) -> Match:
    record, specs = manifest.preprocessing, manifest.inputs
    if record and len(names) <= (2 if record.kind == "text" else 1):
        return Match(record.kind, (names,))
    if len(names) == len(specs):
        return Match("arrays", tuple((name,) for name in names))
    if dealt := split_columns(names, specs):
        return Match("arrays", tuple(dealt.values()))
    if len(specs) == 1 and specs[0].row_values is None:
        return Match("arrays", (names,))
    raise InputError(
        f"--columns names {len(names)} columns, and the model takes {', '.join(map(str, specs))}. "
        "Name a column for each input, or for each value of a row, input after input."
    )
