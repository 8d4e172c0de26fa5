"""Serve bundles over HTTP: predictions, uncertainty and the Open Inference Protocol."""

import argparse
import os
from dataclasses import fields
from pathlib import Path

from ..service.settings import (
    API_KEY_VARIABLE,
    Limits,
    Settings,
    StartError,
    api_key_from_environment,
    by_name,
    name_of,
)
from .devices import configure_device, device_choice


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "bundles", metavar="[NAME=]DIR", nargs="+", help="a bundle, by default named as its folder"
    )
    parser.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    parser.add_argument("--port", type=int, default=3000, help="default: %(default)s")
    configure_device(parser)
    parser.add_argument(
        "--workers", metavar="N", type=int, help="processes; default: one, or one for each GPU"
    )
    parser.add_argument(
        "--threads", metavar="N", type=int, help="for each worker; default: its share of the cores"
    )
    parser.add_argument("--no-uncertainty", action="store_true", help="serve predictions alone")

    access = parser.add_argument_group("access")
    access.add_argument(
        "--api-key-file",
        metavar="FILE",
        type=Path,
        help=f"require the key in this file; default: ${API_KEY_VARIABLE}, if it is set",
    )
    access.add_argument(
        "--allow-unauthenticated", action="store_true", help="bind beyond loopback without a key"
    )

    limits = parser.add_argument_group("limits")
    for limit in fields(Limits):
        limits.add_argument(
            f"--max-{limit.name.replace('_', '-')}",
            metavar="N",
            type=type(limit.default),
            default=limit.default,
            help=f"{limit.metadata['meaning']}; default: %(default)s",
        )


def run(args: argparse.Namespace) -> None:
    from ..service.launcher.supervisor import serve

    settings = Settings(
        device=device_choice(args),
        threads=args.threads,
        uncertainty=not args.no_uncertainty,
        limits=Limits(**{f.name: getattr(args, f"max_{f.name}") for f in fields(Limits)}),
        api_key=_read_key(args.api_key_file) if args.api_key_file else api_key_from_environment(),
    )
    serve(
        by_name(map(_named, args.bundles)),
        settings,
        host=args.host,
        port=args.port,
        workers=args.workers,
        allow_unauthenticated=args.allow_unauthenticated,
    )


def _named(argument: str) -> tuple[str, Path]:
    name, equals, folder = argument.partition("=")
    # Training runs often have folders such as lr=0.1.
    if not equals or "/" in name or os.path.isdir(argument):
        name, folder = name_of(argument), argument
    return name, Path(folder).expanduser()


def _read_key(file: Path) -> str:
    try:
        return file.read_text("utf-8-sig", errors="replace").strip()
    except OSError as error:
        raise StartError(f"The API key cannot be read from {file}: {error.strerror}.") from None
