"""The report as one page, which needs no other file and runs no script."""

import base64
from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np

from . import charts
from .maps import Map

KEPT_SHARES = (0.5, 0.8, 0.9, 0.95)
SHOWN_CLASSES = 30


def render(report: Mapping[str, Any], maps: Sequence[Map]) -> str:
    sides = {side: report[side] for side in ("plain", "sampled") if report[side]}
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"number": number, "score": score_name}
    environment.filters["percent"] = lambda value: f"{value:.1%}"
    template = environment.from_string((files(__package__) / "report.html").read_text("utf-8"))
    return template.render(
        report=report,
        sides=sides,
        figures={name: _inline(charts.svg(f), "svg+xml") for name, f in _figures(report, sides)},
        thresholds=_thresholds(sides),
        shares=KEPT_SHARES,
        shown_classes=SHOWN_CLASSES,
        maps=[(one, _inline(charts.png(charts.maps(maps, one)), "png")) for one in maps],
    )


def number(value: float | None) -> str:
    if value is None:
        return "n/a"
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:#.4g}".rstrip(".")


def score_name(name: str) -> str:
    return "1 \N{MINUS SIGN} confidence" if name == "confidence" else name.replace("_", " ")


def _figures(report: Mapping[str, Any], sides: Mapping[str, Any]) -> list[tuple[str, Any]]:
    def of(measure: str) -> dict[str, Any]:
        return {side: found[measure] for side, found in sides.items() if measure in found}

    figures = []
    if curves := of("reliability"):
        figures.append(("reliability", charts.reliability(curves)))
    if curves := of("coverage"):
        conformal = {f"{side}, conformal": c for side, c in of("conformal_coverage").items()}
        figures.append(("coverage", charts.coverage(curves | conformal)))
    risks = _risks(sides)
    curves = dict(risks)
    if "targets" in sides["plain"]:
        # Each in its own units, so each as a share of its error over all rows.
        curves = {t: c | {"risk": np.divide(c["risk"], c["risk"][-1] or 1)} for t, c in risks}
    if curves:
        risk = "RMSE" if report["task"] == "regression" else "error rate"
        risk = f"relative {risk}" if "targets" in sides["plain"] else risk
        figures.append(("risk", charts.risk_coverage(curves, f"{risk} of those kept")))
    if report.get("error_against_samples", {}).get("samples"):
        figures.append(("samples", charts.convergence(report["error_against_samples"])))
    return figures


def _risks(sides: Mapping[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    """The risk-coverage curves with their titles: for each side or target, one for each doubt."""
    owners = sides.get("sampled", sides["plain"]).get("targets", sides)
    return [
        (f"{owner}: {score_name(name)}", curve)
        for owner, measures in owners.items()
        for name, curve in measures.get("risk_coverage", {}).items()
    ]


def _thresholds(sides: Mapping[str, Any]) -> list[tuple[str, list[dict[str, float]]]]:
    """For each curve, the first point that keeps each of `KEPT_SHARES`."""
    rows = []
    for title, curve in _risks(sides):
        firsts = np.searchsorted(curve["coverage"], KEPT_SHARES)
        rows.append((title, [{key: values[k] for key, values in curve.items()} for k in firsts]))
    return rows


def _inline(image: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(image).decode()}"
