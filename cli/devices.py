"""The options with which a command chooses its device."""

import argparse

from ..runtime.engine.device import DEVICE_NAMES, DeviceChoice


def configure_device(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("device")
    group.add_argument("--device", default="auto", help=f"{DEVICE_NAMES}; default: %(default)s")
    group.add_argument(
        "--gpu-memory", metavar="GIB", type=float, help="the most that a process takes of a GPU"
    )
    group.add_argument(
        "--capture-graphs",
        action="store_true",
        help="replay small batches on a GPU with one launch each; not yet tried on a card",
    )


def device_choice(args: argparse.Namespace) -> DeviceChoice:
    return DeviceChoice(args.device, args.gpu_memory, args.capture_graphs)
