"""The one workflow: source, store, learning, then the outputs and the registry."""

import hashlib
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from pvdask.datasets.catalog import Located, locate
from pvdask.exceptions import InputError
from pvdask.io.location import Location
from pvdask.io.readers.pairs import Pairs
from pvdask.io.store.store import Store
from pvdask.parallel import checkpoint, progress
from pvdask.parallel.cluster.connect import connect
from pvdask.parallel.cluster.dashboard import dashboard
from pvdask.parallel.cluster.reach import check_reach
from pvdask.report.recorder import Recorder
from pvdask.workflow import output
from pvdask.workflow.columns import learn_columns
from pvdask.workflow.dataset import Dataset
from pvdask.workflow.items.learning import learn_items
from pvdask.workflow.items.request import check_flags, is_for_every_item
from pvdask.workflow.metrics import describe_run
from pvdask.workflow.outcome import Outcome
from pvdask.workflow.probe import read_probe
from pvdask.workflow.publishing import copy_run, publish
from pvdask.workflow.registry import Registry
from pvdask.workflow.retraining import Retraining
from pvdask.workflow.settings import RunSettings
from pvdask.workflow.sources import store_of, with_defaults


def run(settings: RunSettings) -> dict[str, Any] | None:
    """Returns the content of metrics.json, or None if a registry already has this run's result."""
    check_flags(settings)
    source = locate(settings.source, settings.catalog, settings.data_dir)
    pairs, probe_digest = read_probe(settings.probe, settings.reading) if settings.probe else (None, "")
    out = Location.of(settings.folder) if settings.folder else None
    if out:
        output.claim_output(out, settings.overwrite)
    registry = Registry(Location.of(settings.registry)) if settings.registry else None
    homes = [place for place in (out, registry and registry.location) if place]
    recorder = Recorder()
    with ExitStack() as stack:
        client = stack.enter_context(connect(settings.cluster))
        for watcher in (dashboard(client), progress.listening(recorder), recorder.watching_memory(client)):
            stack.enter_context(watcher)
        # With a registry, the driver copies the output from there, so workers need not reach it.
        check_reach(client, [], homes[-1:])
        with progress.stage("ingest"):
            store = _ingest(client, settings, source, homes[-1] / "store")
            metrics = describe_run(settings, source, store)
        key = settings.key + probe_digest
        retraining = Retraining(registry, store.fingerprint, key) if registry else None
        if retraining and (finished := retraining.finished_version()):
            progress.note(
                f"Nothing new: version {finished.name} was made from this data with these settings."
            )
            if out and not (out / output.METRICS).info():
                copy_run(finished.location, out)
            return None

        key = hashlib.sha256(
            f"{store.fingerprint} {key} {retraining and retraining.key}".encode()
        ).hexdigest()
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="pvdask-")))
        with checkpoint.keeping(homes[-1] / ".checkpoints", key):
            outcome = _learn(store, settings, pairs, retraining, scratch)
            metrics |= {
                "targets": outcome.targets,
                "convergence": recorder.convergence,
                "timings": recorder.timings,
            }
            publish(outcome, metrics, scratch, out, retraining)
    return metrics


def _ingest(client: Any, settings: RunSettings, source: Located, default: Location) -> Store:
    named = [name for name in (*settings.targets, settings.model.copies) if name]
    reading = with_defaults(replace(settings.reading, expect=tuple(named)), source.reading)
    location = Location.of(settings.store) if settings.store else default
    is_new = not location.exists()
    how = {"layout": settings.layout, "mode": settings.ingest, "overwrite": settings.overwrite}
    store = store_of(client, source.location, location, reading, **how)
    dataset = Dataset.of(store, settings.targets)
    try:
        if not is_for_every_item(settings, store):
            for name in settings.targets:
                dataset.position(name, "--target")
    except InputError:  # A run that is refused leaves nothing behind.
        if is_new and not settings.registry:
            location.remove()
        raise
    return store


def _learn(
    store: Store, settings: RunSettings, pairs: Pairs | None, retraining: Retraining | None, scratch: Path
) -> Outcome:
    current = retraining.current_model() if retraining else None
    if is_for_every_item(settings, store):
        return learn_items(store, settings, pairs, current, scratch)
    warm = bool(retraining and retraining.has_same_settings)
    return learn_columns(store, settings, pairs, current, warm, scratch)
