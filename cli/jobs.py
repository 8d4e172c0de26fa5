"""What the commands that work on data files share."""

import argparse
import signal
import sys
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .devices import configure_device, device_choice

LABEL_OPTIONS = ("label", "head", "ignore", "classes")


def configure_job(parser: argparse.ArgumentParser, result: str, meaning: str) -> None:
    parser.add_argument("bundle", metavar="DIR", type=Path, help="the bundle's folder")
    parser.add_argument(
        "data",
        metavar="DATA",
        type=Path,
        help="a .csv, .tsv, .parquet, .jsonl, .npy or .npz file, or a folder of images",
    )
    parser.add_argument("-o", "--output", metavar=result, type=Path, required=True, help=meaning)
    parser.add_argument("--samples", metavar="N", type=int, help="how many sub-networks to sample")
    parser.add_argument("--seed", metavar="N", type=int, help="picks the sub-networks; default: 0")

    reading = parser.add_argument_group("reading and running")
    reading.add_argument(
        "--columns",
        metavar="A,B,C",
        type=names,
        default=(),
        help="the columns that feed the model, in its order; FIRST..LAST is a range",
    )
    reading.add_argument(
        "--encoding",
        metavar="NAME",
        default="utf-8",
        help="of a text file, such as windows-1252 or utf-16; default: utf-8",
    )
    reading.add_argument(
        "--decimal",
        metavar="MARK",
        help="the decimal mark, . or , (the other may then separate thousands); default: as the "
        "file shows",
    )
    reading.add_argument("--truncate", action="store_true", help="cut a text that is too long")
    reading.add_argument("--batch-size", metavar="N", type=int, help="rows in one run")
    reading.add_argument("--threads", metavar="N", type=int, help="default: every core")
    reading.add_argument("-q", "--quiet", action="store_true", help="show no progress bar")
    configure_device(parser)


def configure_labels(parser: argparse.ArgumentParser) -> None:
    labels = parser.add_argument_group("labels")
    labels.add_argument(
        "--label",
        metavar="NAME",
        type=names,
        default=(),
        help="the column or array of labels, or several as for --columns; default: label",
    )
    labels.add_argument(
        "--classes",
        metavar="A,B,C",
        type=names,
        default=(),
        help="the classes as the data spells them, in the model's order; default: the bundle's",
    )
    labels.add_argument("--head", metavar="NAME", help="their output, where several have a task")
    labels.add_argument("--ignore", metavar="VALUE", help="the label of a position that has none")


def names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def job_options(args: argparse.Namespace, *more: str) -> dict[str, Any]:
    """The shared options and `more`, by keyword. From here on, SIGTERM cleans up as Ctrl-C does."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Pillow remarks on each photo with damaged metadata, and reads its pixels all the same.
    warnings.filterwarnings("ignore", module="PIL")
    shared = (
        "samples",
        "seed",
        "columns",
        "encoding",
        "decimal",
        "truncate",
        "batch_size",
        "threads",
    )
    return {name: getattr(args, name) for name in (*shared, *more)} | {
        "progress": not args.quiet,
        "device": device_choice(args),
    }


def warn(lines: Iterable[str]) -> None:
    for line in lines:
        print(line, file=sys.stderr)
