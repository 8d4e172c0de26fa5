"""List the images of a folder as `Data`, each once."""

import os
from collections import deque
from pathlib import Path

import pyarrow as pa

from ...errors import InputError
from ...runtime.bundle.manifest import Manifest
from .data import LABEL, PATH, Data, shown

# Kinds that cannot be decoded are listed too, so that such a picture is a bad row and not a gap.
IMAGES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".heic")


def open_images(folder: Path, manifest: Manifest) -> Data:
    if not (manifest.preprocessing and manifest.preprocessing.kind == "image"):
        raise InputError(
            f"{folder} is a folder. Only images are read from one, and the bundle does not say how "
            "images are prepared. Give one file with the model's inputs, or export the model with "
            "--transform (preprocessing= in Python)."
        )
    files, repeats = _walk(folder)
    found = sorted(name for name in files if name.lower().endswith(IMAGES))
    if not found:
        raise InputError(f"{folder} holds no JPEG, PNG or WebP files.")
    paths = list(map(shown, found))
    columns = {PATH: pa.array(paths)}
    if any("/" in name for name in paths):
        columns[LABEL] = pa.array([name.split("/")[0] if "/" in name else None for name in paths])
    table = pa.table(columns)
    left_out = {
        "Files that are not images": set(files).difference(found),
        "Links left out, since they lead back up or to a folder that is read already": repeats,
    }
    notes = tuple(
        f"{what}: {len(names):,}, such as {shown(min(names))}."
        for what, names in left_out.items()
        if names
    )
    return Data(
        folder, list(columns), len(found), lambda _: iter([(table, None)]), notes=notes, files=found
    )


def _walk(root: Path) -> tuple[list[str], list[str]]:
    """The files' paths from `root`, and those of the links that would repeat some."""
    files, repeats, seen = [], [], set()
    waiting = deque([""])
    while waiting:
        prefix = waiting.popleft()
        place = root / prefix
        real = place.resolve()
        above = (root.resolve(), place.parent.resolve()) if prefix else ()
        if real in seen or any(one.is_relative_to(real) for one in above):
            repeats.append(prefix.removesuffix("/"))
            continue
        seen.add(real)
        try:
            entries = sorted(os.scandir(place), key=lambda entry: entry.name)
        except OSError as error:
            raise InputError(f"{place} cannot be listed: {error.strerror}.") from None
        for entry in entries:
            if entry.name.startswith((".", "__MACOSX")):
                continue
            if not os.path.isdir(entry):
                files.append(prefix + entry.name)
            else:
                # Links come last, so that a folder is listed under its own name.
                (waiting.append if entry.is_symlink() else waiting.appendleft)(
                    f"{prefix}{entry.name}/"
                )
    return files, repeats
