"""Read and write bundles. A reader trusts only bytes that match the manifest's hashes."""

import errno
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from ...errors import BundleError
from .manifest import FORMAT_VERSION, Manifest
from .permissions import inherit

MANIFEST = "manifest.json"
PLAIN = "model.onnx"
SAMPLER = "sampler.onnx"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@dataclass(frozen=True)
class Bundle:
    """A bundle in memory, so that nothing done to its folder later can change an answer."""

    manifest: Manifest
    files: dict[str, bytes]
    version: str


def read_manifest(folder: str | os.PathLike[str]) -> Manifest:
    path = Path(folder, MANIFEST)
    try:
        fields = json.loads(path.read_bytes())
    except FileNotFoundError, NotADirectoryError:
        cause = f"it has no {MANIFEST}" if Path(folder).exists() else "there is no such folder"
        raise BundleError(
            f"{folder} is not a bundle: {cause}. `dropserve export` makes one."
        ) from None
    except (OSError, ValueError) as error:
        raise BundleError(f"{path} cannot be read: {error}.") from None
    version = fields.get("format_version") if isinstance(fields, dict) else None
    if not isinstance(version, int):
        raise BundleError(f"{path} is not a dropserve manifest: it has no format version.")
    if not 1 <= version <= FORMAT_VERSION:
        raise BundleError(
            f"{folder} has bundle format {version}, and this dropserve reads up to "
            f"{FORMAT_VERSION}. Upgrade dropserve."
        )
    try:
        return Manifest.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        raise BundleError(f"{path} is damaged at {field}: {first['msg']}.") from None


def version_of(manifest: Manifest) -> str:
    """A short name for exactly this bundle: its manifest holds the hash of all the rest."""
    return hashlib.sha256(manifest.model_dump_json().encode()).hexdigest()[:12]


def read_bundle(folder: str | os.PathLike[str]) -> Bundle:
    manifest = read_manifest(folder)

    def read(name: str) -> bytes:
        damaged = f"{folder} is damaged: {name}"
        if Path(name).name != name:
            raise BundleError(f"{damaged} lies outside the bundle.")
        try:
            content = Path(folder, name).read_bytes()
        except OSError as error:
            raise BundleError(f"{damaged} cannot be read ({error.strerror}).") from None
        if hashlib.sha256(content).hexdigest() != manifest.files.get(name):
            raise BundleError(
                f"{damaged} does not match its hash in the manifest. Copy or export it again."
            )
        return content

    names = dict.fromkeys([*graph_names(manifest), *manifest.files])
    with ThreadPoolExecutor() as pool:
        files = dict(zip(names, pool.map(read, names), strict=True))
    return Bundle(manifest, files, version_of(manifest))


def graph_names(manifest: Manifest) -> tuple[str, ...]:
    return (PLAIN, SAMPLER) if manifest.sampler else (PLAIN,)


def copy_bundle(folder: str | os.PathLike[str], manifest: Manifest, destination: Path) -> None:
    for name in (*manifest.files, MANIFEST):
        shutil.copyfile(Path(folder, name), destination / name)


def write_manifest(folder: Path, manifest: Manifest) -> Manifest:
    """Hash every file in `folder` into the manifest, and write that beside them."""
    paths = sorted(path for path in folder.iterdir() if path.name != MANIFEST)
    with ThreadPoolExecutor() as pool:
        hashes = dict(zip((path.name for path in paths), pool.map(_hash, paths), strict=True))
    manifest = manifest.model_copy(update={"format_version": FORMAT_VERSION, "files": hashes})
    (folder / MANIFEST).write_text(manifest.model_dump_json(indent=2) + "\n", encoding="utf-8")
    return manifest


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def staged(destination: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield an empty folder, which takes the place of `destination` if the block succeeds."""
    target = Path(destination).resolve()
    _require_replaceable(target)
    # Missing parents are made only on success, so that a failure leaves nothing behind.
    nearest = next(parent for parent in target.parents if parent.exists())
    try:
        work = Path(tempfile.mkdtemp(prefix=".dropserve-", dir=nearest))
    except OSError as error:
        raise BundleError(f"Cannot write in {nearest}: {error.strerror}.") from None
    new, old = work / "new", work / "old"
    written = False
    try:
        new.mkdir()
        yield new
        written = True
        _swap(new, target, old)
    except OSError as error:
        # The block also runs the user's code, whose errors are its own. NumPy's have no number.
        if written or error.errno in _NO_ROOM or not shutil.disk_usage(work).free:
            cause = error.strerror or error
            raise BundleError(f"{destination} cannot be written: {cause}.") from None
        raise
    finally:
        if old.exists() and not target.exists():
            old.rename(target)
        shutil.rmtree(work)


def _swap(new: Path, target: Path, old: Path) -> None:
    _require_replaceable(target)
    target.parent.mkdir(parents=True, exist_ok=True)
    if target.exists():
        for path in new.iterdir():
            namesake = target / path.name
            inherit(namesake if namesake.exists() else target / PLAIN, path)
        inherit(target, new)
        target.rename(old)
    new.rename(target)


def _require_replaceable(target: Path) -> None:
    if not target.exists():
        return
    if not target.is_dir():
        raise BundleError(f"{target} is a file. A bundle is a folder: choose another path.")
    try:
        ours = {MANIFEST, *read_manifest(target).files}
    except BundleError:
        ours = set()
    if others := sorted(path.name for path in target.iterdir() if path.name not in ours):
        raise BundleError(
            f"{target} holds files that are not part of a bundle ({', '.join(others[:5])}), so it "
            "was left as it is. Choose a new or empty folder."
        )
