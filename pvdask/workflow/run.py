"""The one workflow: source, store, learning, then the outputs and the registry."""

import hashlib
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from pvdask.datasets.catalog import Located, locate
from pvdask.datasets.simulate import is_simulated
from pvdask.exceptions import InputError
from pvdask.io import serialization
from pvdask.io.location import Location
from pvdask.io.readers.pairs import Pairs
from pvdask.io.store.store import Store
from pvdask.parallel import checkpoint, deadline, progress
from pvdask.parallel.cluster.reach import check_reach
from pvdask.parallel.cluster.settings import ClusterSettings
from pvdask.report.page import render_report
from pvdask.report.run_summary import Recorder, as_json, describe_run
from pvdask.workflow import output
from pvdask.workflow.fit_columns import learn_columns
from pvdask.workflow.fit_items import check_flags, is_for_every_item, learn_items, names_all
from pvdask.workflow.models import FittedRun
from pvdask.workflow.output import Outcome
from pvdask.workflow.probe import read_probe
from pvdask.workflow.registry import Registry, is_registry
from pvdask.workflow.retraining import Retraining
from pvdask.workflow.settings import RunSettings
from pvdask.workflow.sources import store_of, store_without_workers, with_defaults
from pvdask.workflow.targets import StoredTable, annotation_positions


def run(settings: RunSettings, started: float | None = None) -> dict[str, Any] | None:
    """Returns the content of metrics.json, or None if a registry already has this run's result.

    A time limit counts from `started`, by `deadline.now`, or else from this call.
    """
    started = deadline.now() if started is None else started
    check_flags(settings)
    source = locate(settings.source, settings.catalog, settings.data_dir)
    pairs, probe_digest = read_probe(settings.probe, settings.reading) if settings.probe else (None, "")
    out = Location.of(settings.folder) if settings.folder else None
    if out:
        if source.location in [out / name for name in output.RUN_FILES]:
            raise InputError(f"The run would replace its own source, {source.location}. Give another --out.")
        output.claim_output(out, settings.overwrite)
    registry = Registry(Location.of(settings.registry)) if settings.registry else None
    homes = [place for place in (out, registry and registry.location) if place]
    key, recorder = settings.key + probe_digest, Recorder()
    place, held = Location.of(settings.store) if settings.store else homes[-1] / "store", None
    if registry and not settings.cluster.is_asked_for and is_registry(registry.location):
        held = store_without_workers(source.location, place, **_how_to_ingest(settings, source))
        if held and _is_finished(Retraining(registry, held.fingerprint, key), out):
            return None
    with ExitStack() as stack:
        client = stack.enter_context(_watched_cluster(settings.cluster, recorder))
        # With a registry, the driver copies the output from there, so workers need not reach it.
        check_reach(client, [], homes[-1:])
        with progress.stage("ingest"):
            store = _ingest(client, settings, source, place, held)
            metrics = _describe(settings, source, store)
        retraining = Retraining(registry, store.fingerprint, key) if registry else None
        if retraining and _is_finished(retraining, out):
            return None

        key = hashlib.sha256(
            f"{store.fingerprint} {key} {retraining and retraining.key}".encode()
        ).hexdigest()
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="pvdask-")))
        with checkpoint.keeping(homes[-1] / ".checkpoints", key):
            outcome = _learn(store, settings, pairs, retraining, scratch, started)
            if isinstance(outcome.model, FittedRun):
                outcome = replace(outcome, model=replace(outcome.model, summary=metrics | recorder.summary()))
            metrics |= {"targets": outcome.targets} | recorder.summary()
            publish(outcome, metrics, scratch, out, retraining)
    return metrics


@contextmanager
def _watched_cluster(settings: ClusterSettings, recorder: Recorder) -> Iterator[Any]:
    from pvdask.parallel.cluster.connect import check_memory_to_fit, connect
    from pvdask.parallel.cluster.dashboard import dashboard

    with (
        connect(settings) as client,
        dashboard(client),
        progress.listening(recorder),
        recorder.watching_memory(client),
    ):
        check_memory_to_fit()
        yield client


def _is_finished(retraining: Retraining, out: Location | None) -> bool:
    """Whether the registry already has this run's result. If so, `out` gets a copy."""
    finished = retraining.finished_version()
    if finished:
        progress.note(f"Nothing new: version {finished.name} was made from this data with these settings.")
        if out and not (out / output.METRICS).info():
            copy_run(finished.location, out)
    return finished is not None


def _how_to_ingest(settings: RunSettings, source: Located) -> dict[str, Any]:
    reading, named = settings.reading, [*settings.targets, settings.model.copies]
    if names_all(settings):
        reading = replace(reading, time_column=settings.judging.time)
    else:
        named += settings.judging.columns.values()
    reading = with_defaults(replace(reading, expect=tuple(filter(None, named))), source.reading)
    return {
        "reading": reading,
        "layout": settings.layout,
        "mode": settings.ingest,
        "overwrite": settings.overwrite,
    }


def _ingest(
    client: Any, settings: RunSettings, source: Located, location: Location, held: Store | None
) -> Store:
    is_new = not location.exists()
    store = held or store_of(client, source.location, location, **_how_to_ingest(settings, source))
    stored = StoredTable.of(store, settings.targets)
    try:
        if not is_for_every_item(settings, store):
            for name in settings.targets:
                stored.position(name, "--target")
            annotation_positions(stored, settings)
    except InputError:  # A run that is refused leaves nothing behind.
        if is_new and not settings.registry:
            location.remove()
        raise
    return store


def _describe(settings: RunSettings, source: Located, store: Store) -> dict[str, Any]:
    about = {"source": settings.source, "simulated": is_simulated(source.location), "credit": source.credit}
    about |= {"fingerprint": store.fingerprint, "layout": store.layout}
    return describe_run(settings.title, settings.model.seed, store.table(), store.column_counts, **about)


def _learn(
    store: Store,
    settings: RunSettings,
    pairs: Pairs | None,
    retraining: Retraining | None,
    scratch: Path,
    started: float,
) -> Outcome:
    current = retraining.current_model() if retraining else None
    if is_for_every_item(settings, store):
        return learn_items(store, settings, pairs, current, scratch)
    warm = bool(retraining and retraining.has_same_settings)
    return learn_columns(store, settings, pairs, current, warm, scratch, started)


def publish(
    outcome: Outcome,
    metrics: dict[str, Any],
    scratch: Path,
    out: Location | None,
    retraining: Retraining | None,
) -> None:
    if retraining:
        version = retraining.reserve(outcome.verdicts)
        metrics["retraining"] = retraining.account(version)
        _write_run(outcome, metrics, scratch, version.location)
        metrics["retraining"] = retraining.publish(version)
        if out:
            copy_run(version.location, out)
            _write_accounts(metrics, out)
    elif out:
        _write_run(outcome, metrics, scratch, out)


def _write_run(outcome: Outcome, metrics: dict[str, Any], scratch: Path, folder: Location) -> None:
    with progress.stage("save"):
        serialization.save(outcome.model, folder / output.MODEL)
        _copy_files(Location.of(scratch), folder, output.RESULT_FILES)
    _write_accounts(metrics, folder)


def _write_accounts(metrics: dict[str, Any], folder: Location) -> None:
    (folder / output.REPORT).write(render_report(metrics).encode(errors="replace"))
    (folder / output.METRICS).write(as_json(metrics))


def copy_run(source: Location, folder: Location) -> None:
    serialization.copy(source / output.MODEL, folder / output.MODEL)
    _copy_files(source, folder, (*output.RESULT_FILES, output.REPORT, output.METRICS))


def _copy_files(source: Location, folder: Location, names: tuple[str, ...]) -> None:
    """A file that this run did not make goes too, or it would pass for this run's."""
    for name in names:
        if (source / name).info():
            (source / name).copy_to(folder / name)
        else:
            (folder / name).remove()
