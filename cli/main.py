"""Parse the command line, run one command, and turn our errors into a message."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from ..errors import DropserveError

# Each is a module here with `configure(parser)` and `run(args)`. It imports anything heavy
# inside `run`, so that `--help` stays quick.
COMMANDS = ("export", "check", "serve", "score", "evaluate", "calibrate", "demo")


class _Once(argparse.Action):
    """Stores an option's value. argparse's own action lets a second one replace the first."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        given = vars(namespace).setdefault("_given", {})
        if given.setdefault(self.dest, values) != values:
            raise argparse.ArgumentError(self, "is given twice, with different values. Keep one.")
        setattr(namespace, self.dest, values)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="dropserve",
        description="Export a PyTorch model to checked ONNX, and serve it with its uncertainty.",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = import_module(f".{name}", __package__)
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        for action in (None, "store"):
            command.register("action", action, _Once)
        module.configure(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = make_parser().parse_args(argv)
    try:
        return args.run(args) or 0
    except DropserveError as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
