"""Check that nothing random is left in a bundle or any ONNX file."""

import argparse
import json
import sys

from ..errors import BundleError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exit status: 0 clean, 1 not clean, 2 unreadable."
    parser.add_argument("path", metavar="PATH", help="a bundle's folder or a .onnx file")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument(
        "--allow",
        action="append",
        default=[],
        metavar="NAME",
        help="trust an unknown operator, as domain::Name or Name; may be repeated",
    )


def run(args: argparse.Namespace) -> int:
    from ..runtime.check.graph_check import check

    try:
        report = check(args.path, args.allow)
    except BundleError as error:
        print(error, file=sys.stderr)
        if args.json:
            print(json.dumps({"clean": False, "subject": args.path, "error": str(error)}, indent=2))
        return 2
    print(json.dumps(report.to_dict(), indent=2) if args.json else report)
    return 0 if report.clean else 1
