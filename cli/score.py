"""Write predictions, and with --samples their uncertainty, for every row of a data file."""

import argparse

from .jobs import configure_job, job_options, names, warn

SOME_ROWS_BAD = 3


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"Exit status: 0 done, 1 nothing written, {SOME_ROWS_BAD} done with bad rows."
    configure_job(parser, "FILE", "the result: .csv, .tsv, .parquet, .jsonl or .npz")
    parser.add_argument("--fields", metavar="A,B", type=names, help="the statistics to write")
    parser.add_argument(
        "--coverage",
        metavar="RATE",
        type=float,
        help="add prediction sets or intervals, from a calibrated bundle",
    )
    parser.add_argument(
        "--keep-going", action="store_true", help="mark a bad row in the result, and do not stop"
    )
    parser.add_argument("--ray", metavar="ADDRESS", help="run on a Ray cluster: HOST:PORT or auto")


def run(args: argparse.Namespace) -> int:
    from ..offline.read.data import shown
    from ..offline.score import score

    options = job_options(args, "fields", "coverage", "keep_going", "ray")
    summary = score(args.bundle, args.data, args.output, **options)
    warn([*summary.notes, *summary.faults])
    bad = f" Bad rows: {summary.bad_rows:,}, with the cause of each." if summary.bad_rows else ""
    print(f"Wrote {summary.rows:,} rows to {shown(args.output)}.{bad}")
    return SOME_ROWS_BAD if summary.bad_rows else 0
