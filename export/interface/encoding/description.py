"""Write a transformer's features down by column: arithmetic for numbers, lookups for the rest."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from ....errors import ExportError
from ....runtime.bundle.manifest import (
    EncodedCell,
    NumberFeature,
    TableColumn,
    TableEncoding,
)
from ....runtime.inputs.encoding.cells import is_missing
from .features import REJECTED, UNKNOWN, Feature, Flagged, Hot, Recoded, follow
from .translation import Translation


def describe(translation: Translation, names: Sequence[str]) -> tuple[TableEncoding, list[Any]]:
    """The encoding, and for each column what a missing value was in training: NaN or None."""
    made = defaultdict[int, dict[int, Feature]](dict)
    guards = defaultdict[int, list[Feature]](list)
    for place, feature in enumerate(translation.features):
        made[feature.column][place] = feature
    for guard in translation.guards:
        guards[guard.column].append(guard)
    blank = [0.0] * len(translation.features)
    described = [_column(name, made[k], guards[k], blank) for k, name in enumerate(names)]
    columns, gaps = zip(*described, strict=True)
    return TableEncoding(columns=columns, blank=tuple(blank)), list(gaps)


def _column(
    name: str, made: dict[int, Feature], guards: list[Feature], blank: list[float]
) -> tuple[TableColumn, Any]:
    if not (made or guards):
        return TableColumn(name=name, kind="unused"), math.nan
    known, fills, gap = _values_seen([*guards, *made.values()])
    text = any(isinstance(value, str) for value in (*known, *fills))
    if text and not all(feature.is_discrete for feature in made.values()):
        raise ExportError(f"The column {name!r} holds text, and no encoder turns it into numbers.")
    looked_up = {
        place: feature
        for place, feature in made.items()
        if text or any(isinstance(step, Recoded) for step in feature.steps)
    }
    numbers = [_number(name, k, feature) for k, feature in made.items() if k not in looked_up]
    slots, lookups, refused = [*known, gap, UNKNOWN], [], set()
    for feature in guards or looked_up.values():
        refused |= {k for k, value in enumerate(follow(feature.steps, slots)) if value is REJECTED}
    if guards or looked_up:
        cells = _cells(looked_up, slots, blank)
        lookups = list(zip(*_padded(cells), strict=True))
    accepted = [value for k, value in enumerate(known) if k not in refused] if lookups else []
    flags = bool(accepted) and all(isinstance(value, bool) for value in accepted)
    column = TableColumn(
        name=name,
        kind="text" if text else "boolean" if flags else "number",
        example=accepted[0] if accepted else "text" if text else _typical(numbers),
        numbers=tuple(numbers),
        categories=tuple(known) if lookups else (),
        lookups=tuple(lookups),
        refused=tuple(sorted(refused)),
    )
    return column, gap


def _values_seen(features: list[Feature]) -> tuple[list[Any], list[Any], Any]:
    """The raw values that some step tells apart, those that imputers put in, and the gap."""
    categories: list[Any] = []
    markers, fills = [], []
    # The features of a one-hot encoding share their steps, which are read once.
    for step in {id(step): step for one in features for step in one.raw_steps}.values():
        if isinstance(step, Recoded):
            categories += step.codes
        elif isinstance(step, Flagged):
            markers.append(step.marker)
            fills += [] if is_missing(step.fill) else [step.fill]
    seen = dict.fromkeys([*categories, *markers])
    known = [value for value in seen if not is_missing(value)]
    return known, fills, None if None in seen else math.nan


def _number(name: str, place: int, feature: Feature) -> NumberFeature:
    steps: Any = [s.on_numbers() if isinstance(s, Flagged) else s for s in feature.steps]
    if not all(math.isfinite(value) for step in steps for value in step.values):
        raise ExportError(
            f"The preprocessing learnt NaN or infinity for the column {name!r}, as it does from "
            "one that is empty. Drop that column, and fit again."
        )
    return NumberFeature(place=place, steps=steps)


def _cells(
    made: dict[int, Feature], slots: list[Any], blank: list[float]
) -> list[list[EncodedCell]]:
    """For each slot, where the encoded row differs from `blank`, which is filled in here."""
    cells: list[list[EncodedCell]] = [[] for _ in slots]
    by_code: dict[Any, dict[Any, list[int]]] = {}
    for place, feature in made.items():
        steps = feature.steps
        at = next((k for k, step in enumerate(steps) if isinstance(step, Hot)), None)
        if at is None:
            for row, value in zip(cells, follow(steps, slots), strict=True):
                row.append((place, _stored(value)))
            continue
        # Following every feature for every category would take quadratic time.
        if (encoder := steps[at - 1]) not in by_code:
            by_code[encoder] = defaultdict(list)
            for slot, code in enumerate(follow(steps[:at], slots)):
                by_code[encoder][code].append(slot)
        blank[place], on = follow(steps[at + 1 :], [0.0, 1.0])
        hot = steps[at]
        assert isinstance(hot, Hot)
        for slot in by_code[encoder][hot.code]:
            cells[slot].append((place, _stored(on)))
    return cells


def _padded(cells: list[list[EncodedCell]]) -> list[tuple[EncodedCell | None, ...]]:
    """Rows of one length, which is at least one so that a column with no feature is checked."""
    depth = range(max(1, *map(len, cells)))
    return [tuple(cell for cell, _ in zip_longest(row, depth)) for row in cells]


def _stored(value: Any) -> float | None:
    return None if value is REJECTED or is_missing(value) else float(value)


def _typical(numbers: Sequence[NumberFeature]) -> float:
    start, unit = usual_span(numbers)
    return round(start, 2 - math.floor(math.log10(unit or 1)))


def usual_span(numbers: Sequence[NumberFeature]) -> tuple[float, float]:
    """A value like those of training and a step up from it, as far as the steps show them."""
    start = 1.0
    for step in (step for feature in numbers for step in feature.steps):
        match step.name, step.values:
            case "scale", (centre, unit):
                return centre + unit / 2, unit
            case "stretch", (factor, shift) if factor > 0:
                return (1 - shift) / factor, 1 / factor
            case "quantile_uniform" | "quantile_normal", known:
                return known[len(known) // 2], (known[-1] - known[0]) / 4
            case "fill" | "replace", (*_, fill) if fill > 0:
                start = fill
            case "box_cox" | "yeo_johnson", _:
                break
    return start, start
