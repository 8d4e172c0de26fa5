"""A bundle in the making. Each stage returns a new draft, and only the last one is written."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..errors import ExportError
from ..runtime.bundle.folder import write_manifest
from ..runtime.bundle.manifest import Check, Manifest


@dataclass(frozen=True)
class Draft:
    manifest: Manifest
    files: Mapping[str, bytes]
    # Of the plain graph from the original, over every output and trial.
    largest_difference: float
    notes: tuple[str, ...] = ()

    def with_fields(self, **fields: Any) -> Draft:
        return replace(self, manifest=self.manifest.model_copy(update=fields))

    def with_checks(self, *checks: Check) -> Draft:
        return self.with_fields(checks=(*self.manifest.checks, *checks))

    def with_notes(self, *notes: str) -> Draft:
        return replace(self, notes=(*self.notes, *notes))

    def with_files(self, files: Mapping[str, bytes]) -> Draft:
        for name in files:
            if Path(name).name != name or name in ("", "..", *self.files):
                raise ExportError(f"{name!r} cannot be the name of a file added to the bundle.")
        return replace(self, files={**self.files, **files})


def write(draft: Draft, folder: Path) -> Manifest:
    """Fill an empty folder, and return the manifest with its files' hashes."""
    with ThreadPoolExecutor() as pool:
        paths = [folder / name for name in draft.files]
        list(pool.map(Path.write_bytes, paths, draft.files.values()))
    return write_manifest(folder, draft.manifest)
