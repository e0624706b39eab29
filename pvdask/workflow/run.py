"""The one workflow: source, store, learning, then the outputs and the registry."""

import hashlib
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from pvdask.datasets.catalog import Located, locate
from pvdask.datasets.simulate import is_simulated
from pvdask.exceptions import InputError, RejectedError, warn
from pvdask.io import serialization
from pvdask.io.location import Location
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
from pvdask.workflow.monitoring import (
    DATA_REJECTED,
    FINISHED,
    MODEL_REJECTED,
    PROMOTED,
    SUPERSEDED,
    UNCHANGED,
    Ending,
    monitored,
)
from pvdask.workflow.output import Outcome
from pvdask.workflow.probe import read_probe
from pvdask.workflow.publishing import Publication
from pvdask.workflow.registry import CHECKPOINTS, Registry, Version
from pvdask.workflow.retraining import Retraining, why_rejected
from pvdask.workflow.settings import RunSettings
from pvdask.workflow.sources import store_of, store_without_workers, with_defaults
from pvdask.workflow.staging import admit, drop_older_backups
from pvdask.workflow.targets import StoredTable, annotation_positions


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
    _check_publish(settings)
    source = locate(settings.source, settings.catalog, settings.data_dir)
    pairs, probe_digest = read_probe(settings.probe, settings.reading) if settings.probe else (None, "")
    out = Location.of(settings.folder) if settings.folder else None
    publication = Publication(settings.publish) if settings.publish else None
    if out:
        if source.location in [out / name for name in output.RUN_FILES]:
            raise InputError(f"The run would replace its own source, {source.location}. Give another --out.")
        output.claim_output(out, settings.overwrite)
    key, recorder = settings.key + probe_digest, Recorder()
    retraining = Retraining(Registry(Location.of(settings.registry)), key) if settings.registry else None
    home = retraining.registry.location if retraining else out
    assert home is not None
    place, held = Location.of(settings.store) if settings.store else home / "store", None
    how = _how_to_ingest(settings, source)
    if retraining:
        how["review"] = partial(_review, settings, source, retraining)
        if not settings.targets and not names_all(settings):
            settings = replace(settings, targets=retraining.targets)

    def is_finished(store: Store) -> bool:
        """Whether the registry already has this run's result."""
        if not retraining:
            return False
        retraining.registry.use_store(store.location)
        drop_older_backups(retraining.registry, store)
        if finished := retraining.finished_version(store):
            progress.note(
                f"Nothing new: version {finished.name} was made from this data with these settings."
            )
            if out and not (out / output.METRICS).info():
                output.copy_run(finished.location, out)
            _conclude(retraining.registry, finished, UNCHANGED, publication, ending)
        return finished is not None

    if retraining and not settings.cluster.is_asked_for:
        held = store_without_workers(source.location, place, **how)
        if held and is_finished(held):
            return None
    with ExitStack() as stack:
        client = stack.enter_context(_watched_cluster(settings.cluster, recorder))
        # With a registry, the driver copies the output from there, so workers need not reach it.
        check_reach(client, [], [home])
        with progress.stage("ingest"):
            is_new = not place.exists()
            store = held or store_of(client, source.location, place, **how)
            try:
                _check_targets(store, settings)
            except InputError:  # A run that is refused leaves nothing behind.
                if is_new and not retraining:
                    place.remove()
                raise
            metrics = _describe(settings, source, store)
        if is_finished(store):
            return None

        key = hashlib.sha256(
            f"{store.fingerprint} {key} {retraining and retraining.key}".encode()
        ).hexdigest()
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="pvdask-")))
        with checkpoint.keeping(home / CHECKPOINTS, key):
            if is_for_every_item(settings, store):
                outcome = learn_items(
                    store, settings, pairs, retraining and retraining.current_model, scratch
                )
            else:
                outcome = learn_columns(store, settings, pairs, retraining, scratch, started)
            if isinstance(outcome.model, FittedRun):
                outcome = replace(outcome, model=replace(outcome.model, summary=metrics | recorder.summary()))
            metrics |= {"targets": outcome.targets} | recorder.summary()
            if retraining:
                version = retraining.reserve(outcome, store, settings.accept_data)
                metrics["retraining"] = retraining.account(version)
                _write_run(outcome, metrics, scratch, version.location)
                metrics["retraining"] = retraining.publish(version)
                if out:
                    output.copy_run(version.location, out)
                    _write_accounts(metrics, out)
                result = PROMOTED if metrics["retraining"]["promoted"] else SUPERSEDED
                _conclude(retraining.registry, version, result, publication, ending)
            else:
                _write_run(outcome, metrics, scratch, home)
                ending.outcome = FINISHED
    return metrics


def _check_publish(settings: RunSettings) -> None:
    if settings.publish and not settings.registry:
        raise InputError("--publish needs --registry, which promotes. Give one, or use --out.")
    if settings.publish and settings.out and Location.of(settings.publish) == Location.of(settings.out):
        raise InputError(
            "--out gets rejected models too, so it cannot be the place to --publish. Drop --out."
        )


def _conclude(
    registry: Registry, version: Version, outcome: str, publication: Publication | None, ending: Ending
) -> None:
    """A rejection stands on every later night, until the data or the settings change or it is overruled."""
    if not version.record.get("passed_gate", True) and not registry.was_ever_current(version):
        outcome = MODEL_REJECTED
        ending.rejection = (
            f"Version {version.name} failed the gate and was not promoted: {why_rejected(version)}. "
            f"To overrule, run: pvdask models {registry.location} --rollback --to {version.name}"
        )
    elif publication and registry.current() == version:
        publication.show(version)
    ending.outcome, ending.version = outcome, version.name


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


def _review(settings: RunSettings, source: Located, retraining: Retraining, staged: Store) -> None:
    _check_targets(staged, settings)
    admit(staged, source.location, retraining, settings.targets, settings.accept_data)


def _check_targets(store: Store, settings: RunSettings) -> None:
    if not is_for_every_item(settings, store):
        stored = StoredTable.of(store, settings.targets)
        for name in settings.targets:
            stored.position(name, "--target")
        annotation_positions(stored, settings)


def _describe(settings: RunSettings, source: Located, store: Store) -> dict[str, Any]:
    about = {"source": settings.source, "simulated": is_simulated(source.location), "credit": source.credit}
    about |= {"fingerprint": store.fingerprint, "layout": store.layout}
    return describe_run(settings.title, settings.model.seed, store.table(), store.column_counts, **about)


def _write_run(outcome: Outcome, metrics: dict[str, Any], scratch: Path, folder: Location) -> None:
    with progress.stage("save"):
        serialization.save(outcome.model, folder / output.MODEL)
        output.copy_files(Location.of(scratch), folder, output.RESULT_FILES)
    _write_accounts(metrics, folder)


def _write_accounts(metrics: dict[str, Any], folder: Location) -> None:
    (folder / output.REPORT).write(render_report(metrics).encode(errors="replace"))
    (folder / output.METRICS).write(as_json(metrics))
