"""The report as one page, which needs no other file and runs no script."""

import base64
from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Any

import jinja2

from . import charts
from .maps import Map

KEPT_SHARES = (0.5, 0.8, 0.9, 0.95)


def render(report: Mapping[str, Any], maps: Sequence[Map]) -> str:
    sides = {side: report[side] for side in ("plain", "sampled") if report[side]}
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["number"] = number
    environment.filters["percent"] = lambda value: f"{value:.1%}"
    template = environment.from_string((files(__package__) / "report.html").read_text("utf-8"))
    return template.render(
        report=report,
        sides=sides,
        figures={name: _inline(charts.svg(f), "svg+xml") for name, f in _figures(report, sides)},
        thresholds=_thresholds(sides),
        shares=KEPT_SHARES,
        maps=[(one, _inline(charts.png(charts.maps(maps, one)), "png")) for one in maps],
    )


def number(value: float | None) -> str:
    return "n/a" if value is None else f"{value:#.4g}".rstrip(".")


def _figures(report: Mapping[str, Any], sides: Mapping[str, Any]) -> list[tuple[str, Any]]:
    def of(measure: str) -> dict[str, Any]:
        return {side: found[measure] for side, found in sides.items() if measure in found}

    figures = []
    if curves := of("reliability"):
        figures.append(("reliability", charts.reliability(curves)))
    if curves := of("coverage"):
        conformal = {f"{side}, conformal": c for side, c in of("conformal_coverage").items()}
        figures.append(("coverage", charts.coverage(curves | conformal)))
    risks = of("risk_coverage").items()
    if curves := {f"{side}: {name}": c for side, named in risks for name, c in named.items()}:
        risk = "RMSE" if report["task"] == "regression" else "error rate"
        figures.append(("risk", charts.risk_coverage(curves, f"{risk} of those kept")))
    if report.get("error_against_samples", {}).get("samples"):
        figures.append(("samples", charts.convergence(report["error_against_samples"])))
    return figures


def _thresholds(sides: Mapping[str, Any]) -> list[tuple[str, str, list[dict[str, float]]]]:
    """For each doubt, the first point of its curve that keeps each of `KEPT_SHARES`."""
    rows = []
    for side, found in sides.items():
        for name, curve in found.get("risk_coverage", {}).items():
            points = [
                dict(zip(curve, point, strict=True)) for point in zip(*curve.values(), strict=True)
            ]
            firsts = [next(p for p in points if p["coverage"] >= share) for share in KEPT_SHARES]
            rows.append((side, name, firsts))
    return rows


def _inline(image: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(image).decode()}"
