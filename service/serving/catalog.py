"""The models that a worker serves: load them, watch their folders, and swap in replacements."""

import gc
import logging
import threading
from collections.abc import Hashable, Mapping
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from pathlib import Path

from ...errors import BundleError, DeviceLostError, DropserveError, InputError
from ...runtime.bundle.folder import copy_bundle, read_bundle, read_manifest, staged, version_of
from ...runtime.engine.budgets import Budget
from ...runtime.model import open_bundle
from .. import metrics
from ..errors import Reason, Refusal
from ..settings import MIB, Settings
from .served import Served

logger = logging.getLogger("dropserve")

POLL_SECONDS = 0.5


class Catalog:
    """Loading happens in a thread of its own, so that probes are answered meanwhile."""

    def __init__(self) -> None:
        self.models: dict[str, Served] = {}
        self.loaded: Future[None] = Future()
        # A running future cannot be cancelled by a request that tires of waiting for it.
        self.loaded.set_running_or_notify_cancel()
        # Holds the error with which the device was lost. Nothing is served after that.
        self.lost: Future[DeviceLostError] = Future()
        self._stopped = threading.Event()

    @property
    def ready(self) -> bool:
        return bool(self.models) and not self._stopped.is_set()

    @property
    def alive(self) -> bool:
        """Ready, or still loading."""
        return not self.loaded.done() or self.ready

    def notice(self, error: Exception) -> None:
        """Take any error of a run or a load, on any thread."""
        if isinstance(error, DeviceLostError):
            self._stopped.set()
            with suppress(InvalidStateError):
                self.lost.set_result(error)

    def start(self, folders: Mapping[str, Path], settings: Settings) -> None:
        self._folders, self._settings = folders, settings
        self._thread = threading.Thread(target=self._run, name="catalog", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def find(self, name: object, version: str | None = None) -> Served:
        if name is None and len(self.models) == 1:
            return next(iter(self.models.values()))
        if not isinstance(name, str):
            raise InputError(f"Set model to one of: {', '.join(self.models)}.")
        if (served := self.models.get(name)) is None:
            names = ", ".join(self.models)
            raise Refusal(
                Reason.UNKNOWN, f"There is no model {name[:100]!r}. This server has: {names}."
            )
        if version not in (None, served.version):
            raise Refusal(
                Reason.UNKNOWN, f"Model {name!r} is served at version {served.version} alone."
            )
        return served

    def _run(self) -> None:
        tried = {name: _fingerprint(folder) for name, folder in self._folders.items()}
        try:
            self.models = {name: self._load_or_spare(name) for name in self._folders}
        except Exception as error:
            self.loaded.set_exception(error)
            return
        self.loaded.set_result(None)
        for name in self._folders:
            self._keep_spare(name)
        seen = dict(tried)
        while not self._stopped.wait(POLL_SECONDS):
            for name, folder in self._folders.items():
                now = _fingerprint(folder)
                # A folder that is still changing is still being written.
                if now == seen[name] != tried[name]:
                    tried[name] = now
                    self._replace(name)
                seen[name] = now

    def _load(self, name: str, folder: Path) -> Served:
        settings = self._settings
        # Ordinary slices must fit, however low the limit is.
        cap = max(settings.limits.run_mib * MIB, Budget().kept)
        model = open_bundle(read_bundle(folder), settings.device, settings.threads, folder, cap)
        served = Served(name, model, settings, self.notice)
        if not served.trial.outputs:
            logger.warning("%s is not warmed: it ran on none of the made-up inputs.", name)
        return served

    def _load_or_spare(self, name: str) -> Served:
        try:
            return self._load(name, self._folders[name])
        except Exception as error:
            spares = self._settings.spares
            if isinstance(error, DeviceLostError) or spares is None or not (spares / name).exists():
                raise
            logger.error("Serving the last good version of %s. %s", name, error)
            return self._load(name, spares / name)

    def _replace(self, name: str) -> None:
        old = self.models[name].version
        try:
            new = self._load(name, self._folders[name])
        except DeviceLostError as error:
            self.notice(error)
            return
        except Exception as error:
            logger.error("Refused the replacement of %s; %s still serves. %s", name, old, error)
            metrics.RELOADS.labels(name, "refused").inc()
            return
        if new.version != old:
            self.models = {**self.models, name: new}
            logger.info("Swapped %s from version %s to %s.", name, old, new.version)
            metrics.RELOADS.labels(name, "swapped").inc()
            self._keep_spare(name)
        del new
        gc.collect()

    def _keep_spare(self, name: str) -> None:
        if self._settings.spares is None:
            return
        served, spare = self.models[name], self._settings.spares / name
        try:
            if spare.exists() and version_of(read_manifest(spare)) == served.version:
                return
            with staged(spare) as new:
                copy_bundle(self._folders[name], served.manifest, new)
                if version_of(read_manifest(new)) != served.version:
                    raise BundleError("It was replaced meanwhile.")
        except (OSError, DropserveError) as error:
            # Where the copy is there after all, another worker made it at the same moment.
            if not spare.exists():
                logger.warning("Kept no spare copy of %s. %s", name, error)


def _fingerprint(folder: Path) -> Hashable:
    try:
        stats = [(path.name, path.stat()) for path in folder.iterdir()]
    except OSError:
        return None
    return frozenset((name, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats)
