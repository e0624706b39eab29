"""The version that is served, and following a registry to the next."""

import hashlib
import logging
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass

from pvdask.exceptions import InputError, PvdaskError, collected_warnings
from pvdask.io import serialization
from pvdask.io.location import Location
from pvdask.parallel import tasks
from pvdask.recommender.estimator import held_users
from pvdask.recommender.known_users import StoredUsers
from pvdask.recommender.model import FittedItems
from pvdask.serving.lists import ListModel
from pvdask.serving.metrics import Metrics
from pvdask.serving.sharing import SharedCalls
from pvdask.serving.tables import Answer, Batch, TableModel
from pvdask.workflow.applying import for_site
from pvdask.workflow.models import store_beside
from pvdask.workflow.output import MODEL, version_in
from pvdask.workflow.registry import Registry, is_registry

_POLL_SECONDS, _RETRY_SECONDS = 1, 30

log = logging.getLogger("pvdask.serve")


@dataclass(frozen=True)
class Served:
    version: str
    model: TableModel | ListModel
    shared: SharedCalls[Batch, Answer] | None


class Versions:
    """A request takes `current` once, and so keeps its model while the next one takes over."""

    def __init__(self, path: str, without: Sequence[str], metrics: Metrics) -> None:
        self._without, self._metrics, folder = without, metrics, Location.of(path)
        self._registry = Registry(folder) if is_registry(folder) else None
        self.current: Served | None = None
        if self._registry is None:
            self._serve(self._load(folder, version_in(folder), store_beside(path)))
        elif version := self._registry.current():
            self._serve(self._load(version.location, version.name, self._registry.store))
        else:
            raise InputError(f"The registry {folder} has no current model. Run a fit with --registry first.")

    def follow(self, stopped: threading.Event) -> None:
        """Run it on a thread of its own."""
        failed, retry_at = None, 0.0
        while self._registry and not stopped.wait(_POLL_SECONDS):
            name = "the registry"
            try:
                if (version := self._registry.current()) is None:
                    if self.current:
                        # Only an erasure leaves a registry so, and the model in memory has learnt those rows.
                        self._serve(None)
                    continue
                name, is_served = version.name, self.current and self.current.version == version.name
                if not is_served and (name != failed or time.monotonic() > retry_at):
                    self._serve(self._load(version.location, name, self._registry.store))
            except Exception as error:
                self._metrics.failed_loads.inc()
                if name != failed or time.monotonic() > retry_at:
                    cause = error.for_command if isinstance(error, PvdaskError) else repr(error)
                    serving = self.current.version if self.current else "nothing"
                    log.error("Could not load %s, so %s is still served: %s", name, serving, cause)
                    failed, retry_at = name, time.monotonic() + _RETRY_SECONDS

    def _serve(self, served: Served | None) -> None:
        self.current = served
        self._metrics.serve(served.version if served else None)
        if served:
            log.info("Serving version %s", served.version)
        else:
            log.error("The registry no longer has a current model, so nothing is served.")

    def _load(self, folder: Location, name: str | None, store: Location) -> Served:
        """Outside a registry, the version is a digest of the model."""
        folder = folder / MODEL if (folder / MODEL / serialization.MANIFEST).info() else folder
        with tasks.in_place(), collected_warnings():
            saved = serialization.load(folder)
            name = name or hashlib.sha256((folder / serialization.MANIFEST).read()).hexdigest()[:12]
            if not isinstance(fitted := for_site(saved, self._without), FittedItems):
                (table := TableModel(fitted)).warm_up()
                return Served(name, table, SharedCalls(table.predict_each))
            held = held_users(saved, fitted)
            lists = ListModel(fitted, (lambda: held) if held else StoredUsers(fitted, store))
            lists.warm_up()
            return Served(name, lists, None)
