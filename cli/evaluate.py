"""Report how far a bundle's answers and uncertainty can be trusted on labelled data."""

import argparse
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from .jobs import LABEL_OPTIONS, configure_job, configure_labels, job_options, warn

HEADLINES = ("accuracy", "mean_iou", "rmse", "nll", "brier", "ece")
BY_SCORE = ("error_auroc", "error_correlation", "unfamiliar_auroc")


def configure(parser: argparse.ArgumentParser) -> None:
    configure_job(parser, "REPORT_DIR", "the folder for report.json and report.html")
    parser.add_argument(
        "--unfamiliar",
        metavar="DATA",
        type=Path,
        help="inputs unlike the training data, which the uncertainty should single out",
    )
    configure_labels(parser)


def run(args: argparse.Namespace) -> None:
    from ..offline.evaluate import evaluate
    from ..offline.read.data import shown
    from ..offline.report.page import number

    options = job_options(args, "unfamiliar", *LABEL_OPTIONS)
    report = evaluate(args.bundle, args.data, args.output, **options)
    warn(report["notes"])
    sides = [side for side in ("plain", "sampled") if report[side]]
    columns = [dict(_headlines(report[side])) for side in sides]
    width = max(map(len, columns[-1])) + 2
    print(" " * width + "".join(f"{side:>12}" for side in sides))
    for name in columns[-1]:
        print(name.ljust(width) + "".join(f"{number(one.get(name)):>12}" for one in columns))
    print(
        f"Measured on {report['rows']:,} rows. The report is {shown(args.output / 'report.html')}."
    )


def _headlines(found: Mapping[str, Any]) -> Iterator[tuple[str, float | None]]:
    """Each by its key in report.json."""
    yield from ((name, found[name]) for name in HEADLINES if name in found)
    for target, measures in found.get("targets", {}).items():
        yield f"targets.{target}.rmse", measures["rmse"]
    for group in BY_SCORE:
        yield from ((f"{group}.{score}", value) for score, value in found.get(group, {}).items())
    if "0.9" in found.get("conformal_coverage", {}):
        yield "conformal_coverage.0.9", found["conformal_coverage"]["0.9"]
    for k, share in enumerate(found.get("coverage_by_width", {}).get("coverage", ())):
        yield f"coverage_by_width.coverage.{k}", share
