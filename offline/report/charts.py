"""The report's figures, drawn from its numbers."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, PercentFormatter

from .maps import Map

type Curves = Mapping[str, Mapping[str, Any]]


def svg(figure: Figure) -> bytes:
    # Fixed ids and no date, so that equal numbers give an equal file.
    with matplotlib.rc_context({"svg.hashsalt": "dropserve", "svg.fonttype": "none"}):
        blank = dict.fromkeys(("Date", "Creator", "Format", "Type"))
        figure.savefig(file := io.BytesIO(), format="svg", metadata=blank)
    return file.getvalue()


def png(figure: Figure) -> bytes:
    figure.savefig(file := io.BytesIO(), format="png", dpi=110, metadata={"Software": None})
    return file.getvalue()


def reliability(curves: Curves) -> Figure:
    figure, axes = _chart("confidence", "accuracy")
    axes.plot([0, 1], [0, 1], color="0.6", linestyle=":")
    for name, curve in curves.items():
        (line,) = axes.plot(curve["confidence"], curve["accuracy"], label=name, linewidth=1)
        areas = 6 + 200 * np.array(curve["count"]) / sum(curve["count"])
        axes.scatter(
            curve["confidence"], curve["accuracy"], areas, color=line.get_color(), alpha=0.7
        )
    axes.legend()
    return figure


def risk_coverage(curves: Curves, risk: str) -> Figure:
    figure, axes = _chart("share kept, the most certain first", risk)
    for name, curve in curves.items():
        # Dashes on top, so that both show where the two agree.
        style: dict[str, Any] = (
            {"linestyle": "--", "zorder": 3} if "plain" in name.partition(":")[0] else {}
        )
        axes.plot(curve["coverage"], curve["risk"], label=_as_text(name), **style)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    if "rate" in risk:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set_ylim(bottom=0)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure


def coverage(curves: Mapping[str, Mapping[str, float]]) -> Figure:
    figure, axes = _chart("coverage asked for", "coverage found")
    axes.plot([0.5, 1], [0.5, 1], color="0.6", linestyle=":")
    for name, found in curves.items():
        axes.plot([*map(float, found)], [*found.values()], "o-", label=name)
    axes.legend()
    return figure


def convergence(curve: Mapping[str, Any]) -> Figure:
    figure, axes = _chart("samples", "error of the mean")
    axes.semilogx(curve["samples"], curve["error"], "o-")
    axes.set_xticks(curve["samples"], [*map(str, curve["samples"])])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_ylim(bottom=0)
    return figure


def maps(shown: Sequence[Map], one: Map) -> Figure:
    """One row's maps, on colour scales that all of `shown` share."""
    panels: list[tuple[str, np.ndarray, dict[str, Any]]] = []
    if one.image is not None:
        panels.append(("input", one.image, {"cmap": "gray"}))
    for name, classes in one.classes.items():
        panels.append((name, classes % 10, {"cmap": "tab10", "vmin": 0, "vmax": 10}))
    for name, doubt in one.doubts.items():
        most = max(other.doubts[name].max() for other in shown)
        panels.append((name.replace("_", " "), doubt, {"cmap": "magma", "vmin": 0, "vmax": most}))
    figure = Figure((2 * len(panels), 2), layout="constrained")
    for axes, (title, pixels, style) in zip(figure.subplots(1, len(panels)), panels, strict=True):
        image = axes.imshow(pixels, interpolation="nearest", **style)
        axes.set_title(title, fontsize=10)
        axes.set_axis_off()
        if style["cmap"] == "magma":
            figure.colorbar(image, shrink=0.8).ax.tick_params(labelsize=8)
    return figure


def _as_text(name: str) -> str:
    """Matplotlib reads what stands between dollars as a formula, and hides a leading underscore."""
    return name.replace("$", r"\$").replace("_", " ")


def _chart(x: str, y: str) -> tuple[Figure, Axes]:
    figure = Figure((6, 3.8), layout="constrained")
    axes = figure.add_subplot(xlabel=x, ylabel=y)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="0.92")
    return figure, axes
