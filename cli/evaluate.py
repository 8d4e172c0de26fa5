"""Report how far a bundle's answers and uncertainty can be trusted on labelled data."""

import argparse
from pathlib import Path

from .jobs import LABEL_OPTIONS, configure_job, configure_labels, job_options, warn

HEADLINES = ("accuracy", "mean_iou", "rmse", "nll", "brier", "ece")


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
    from ..offline.page import number

    options = job_options(args, "unfamiliar", *LABEL_OPTIONS)
    report = evaluate(args.bundle, args.data, args.output, **options)
    warn(report["notes"])
    sides = [side for side in ("plain", "sampled") if report[side]]
    print(" " * 10 + "".join(f"{side:>12}" for side in sides))
    for name in filter(report["plain"].__contains__, HEADLINES):
        print(f"{name:10}" + "".join(f"{number(report[side][name]):>12}" for side in sides))
    print(f"Measured on {report['rows']:,} rows. The report is {args.output / 'report.html'}.")
