"""The one workflow: source, store, learning, then the outputs and the registry."""

import hashlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from pvdask.datasets.catalog import Located, locate
from pvdask.datasets.simulate import is_simulated
from pvdask.exceptions import RejectedError, fewer_warnings, warn
from pvdask.io.location import Location
from pvdask.io.store.store import Store
from pvdask.parallel import checkpoint, deadline, progress
from pvdask.parallel.cluster.reach import check_reach
from pvdask.parallel.cluster.settings import ClusterSettings
from pvdask.report.run_summary import Recorder, describe_run
from pvdask.workflow.destinations import Destinations
from pvdask.workflow.events import events_digest, events_to_fit
from pvdask.workflow.fit_columns import learn_columns
from pvdask.workflow.fit_items import check_flags, is_for_every_item, learn_items, names_all, read_described
from pvdask.workflow.forgetting import check_forgotten, forgotten_in
from pvdask.workflow.item_files import ItemFiles
from pvdask.workflow.models import FittedRun
from pvdask.workflow.monitoring import DATA_REJECTED, Ending, monitored
from pvdask.workflow.probe import read_probe
from pvdask.workflow.registry import CHECKPOINTS, Registry
from pvdask.workflow.result_files import passing_folder
from pvdask.workflow.retraining import Retraining
from pvdask.workflow.settings import RunSettings
from pvdask.workflow.sources import check_named, is_small, ready_store, store_of, with_defaults
from pvdask.workflow.staging import admit
from pvdask.workflow.targets import StoredTable, annotation_positions, check_past


def run(settings: RunSettings, started: float | None = None) -> dict[str, Any] | None:
    """Returns the content of metrics.json, or None if a registry has the result or rejects the data.

    A time limit counts from `started`, by `deadline.now`, or else from this call.
    """
    metrics = None
    with monitored(settings) as ending:
        try:
            metrics = _run(settings, deadline.now() if started is None else started, ending)
        except RejectedError as error:
            ending.outcome, ending.rejection = DATA_REJECTED, str(error)
        if settings.registry and settings.keep:
            Registry(Location.of(settings.registry)).prune(settings.keep)
    if ending.rejection:
        warn(ending.rejection)
        if settings.strict:
            raise RejectedError(ending.rejection)
    return metrics


def _run(settings: RunSettings, started: float, ending: Ending) -> dict[str, Any] | None:
    check_flags(settings)
    check_past(settings)
    source = locate(settings.source, settings.catalog, settings.data_dir)
    pairs, probe_digest = read_probe(settings.probe, settings.reading) if settings.probe else (None, "")
    places = Destinations.claim(settings, source, ending)
    key, recorder, how = (
        settings.key + probe_digest + events_digest(settings.events) + ItemFiles.of(settings).digest,
        Recorder(),
        _how_to_ingest(settings, source),
    )
    retraining = Retraining(Registry(places.home), key) if settings.registry else None
    how["forgotten"] = forgotten_in(retraining.registry) if retraining else ()
    if retraining and not settings.targets and not names_all(settings):
        settings = replace(settings, targets=retraining.targets)
    with progress.listening(recorder), recorder.watching_memory(), ExitStack() as stack:
        client = store = None
        fetching = stack.enter_context(ExitStack())
        location = fetching.enter_context(source.fetched())
        how["review"] = partial(_review, settings, location, retraining)
        if _needs_cluster(settings, location):
            if not settings.cluster.is_asked_for:
                store = ready_store(location, places.store, **how)
            if store is None:
                client = stack.enter_context(_watched_cluster(settings.cluster, recorder))
        # With a registry, the driver copies the output from there, so workers need not reach it.
        check_reach(client, [], [places.home])
        with progress.stage("ingest"):
            store = store or store_of(client, location, places.store, **how)
            _check_targets(store, settings)
            metrics = _describe(settings, source, location, store)
        fetching.close()
        check_named(source, store)
        if retraining:
            check_forgotten(retraining.registry, store)
        if retraining and places.have_result(retraining, store):
            return None
        # A small source can make a large store, if it is compressed or is a batch.
        inputs = store.location, *map(Location.of, filter(None, [settings.events]))
        if client is None and any(_needs_cluster(settings, data) for data in inputs):
            stack.enter_context(_watched_cluster(settings.cluster, recorder))

        key = hashlib.sha256(
            f"{store.fingerprint} {key} {retraining and retraining.key}".encode()
        ).hexdigest()
        scratch = stack.enter_context(passing_folder(settings.cluster, places.home))
        with checkpoint.keeping(places.home / CHECKPOINTS, key):
            if is_for_every_item(settings, store):
                outcome = learn_items(store, settings, pairs, retraining, scratch)
            else:
                with events_to_fit(settings, store, places.home) as events:
                    outcome = learn_columns(store, settings, pairs, retraining, scratch, started, events)
            if isinstance(outcome.model, FittedRun):
                outcome = replace(outcome, model=replace(outcome.model, summary=metrics | recorder.summary()))
            metrics |= {"targets": outcome.targets} | recorder.summary()
            if retraining:
                version = retraining.reserve(outcome, store, settings.accept_data)
                places.write_version(retraining, version, outcome, metrics, scratch)
            else:
                places.write(outcome, metrics, scratch)
    return metrics


def _needs_cluster(settings: RunSettings, data: Location) -> bool:
    return settings.insists_on_cluster or not is_small(data)


@contextmanager
def _watched_cluster(settings: ClusterSettings, recorder: Recorder) -> Iterator[Any]:
    from pvdask.parallel.cluster.connect import check_memory_to_fit, connect
    from pvdask.parallel.cluster.dashboard import dashboard

    with connect(settings) as client, dashboard(client), recorder.watching_workers(client):
        check_memory_to_fit()
        yield client


def _how_to_ingest(settings: RunSettings, source: Located) -> dict[str, Any]:
    reading, named = settings.reading, [*settings.targets, settings.model.copies]
    if names_all(settings):
        reading = replace(reading, time_column=settings.judging.time)
    else:
        named += [*settings.judging.columns.values(), settings.judging.history]
        reading = replace(reading, categorical=(*reading.categorical, *settings.judging.text))
    reading = with_defaults(replace(reading, expect=tuple(filter(None, named))), source.reading)
    return {
        "reading": reading,
        "layout": settings.layout,
        "mode": settings.ingest,
        "overwrite": settings.overwrite,
        "is_copy": not (settings.store or settings.registry),
    }


def _review(settings: RunSettings, source: Location, retraining: Retraining | None, staged: Store) -> None:
    """A run that is refused leaves the store as it was."""
    _check_targets(staged, settings)
    if ItemFiles.of(settings).flags:
        with fewer_warnings(silent=True):
            read_described(staged, settings)
    if retraining:
        admit(staged, source, retraining, settings.targets, settings.accept_data)


def _check_targets(store: Store, settings: RunSettings) -> None:
    check_past(settings, store.columns.ratings or is_for_every_item(settings, store))
    if not is_for_every_item(settings, store):
        stored = StoredTable.of(store, settings.targets)
        for name in settings.targets:
            stored.position(name, "--target")
        annotation_positions(stored, settings)


def _describe(settings: RunSettings, source: Located, location: Location, store: Store) -> dict[str, Any]:
    about = {"source": str(settings.source), "simulated": is_simulated(location), "credit": source.credit}
    about |= {"fingerprint": store.fingerprint, "layout": store.layout}
    return describe_run(settings.title, settings.model.seed, store.table(), store.column_counts, **about)
