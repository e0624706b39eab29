"""A saved model applied to new data: the work of `pvdask predict`."""

import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from sklearn.base import is_classifier

from pvdask.auto.ensemble import Ensemble
from pvdask.auto.estimators import AutoClassifier, AutoRegressor, ensemble_of
from pvdask.auto.objective import announce_threshold, cutoffs_at
from pvdask.auto.partial_views import model_of
from pvdask.base import columns_of
from pvdask.data.names import positions
from pvdask.data.table import Kind, Table
from pvdask.datasets.catalog import Located
from pvdask.exceptions import InputError, name_some
from pvdask.io.databases.addresses import DatabaseTable
from pvdask.io.databases.writing import check_table, write_table
from pvdask.io.inputs import without_missing
from pvdask.io.location import Location
from pvdask.io.predictions import (
    RATING_SCHEMA,
    RECOMMENDATION_SCHEMA,
    SIMILAR_SCHEMA,
    is_predictions_file,
    starts_with,
)
from pvdask.io.readers.footers import knowing_labels
from pvdask.io.store.manifest import is_store
from pvdask.io.store.options import ROLES, ReadOptions
from pvdask.io.store.store import Store
from pvdask.parallel import progress
from pvdask.parallel.cluster.settings import LOCAL, ClusterSettings
from pvdask.recommender.estimator import unwrapped
from pvdask.recommender.model import FittedItems
from pvdask.recommender.predictor import UNKNOWN
from pvdask.validation import check_coverage
from pvdask.workflow.applying_items import AskedItems, similar_for_all
from pvdask.workflow.events import events_to_apply
from pvdask.workflow.item_files import ItemFiles
from pvdask.workflow.models import FittedRun, check_predicts, load_saved, store_beside
from pvdask.workflow.predicting import Asked, all_lines, check_parts_folder, replace_parts
from pvdask.workflow.probe import read_probe
from pvdask.workflow.result_files import passing_folder, write_file
from pvdask.workflow.settings import EVERY_ITEM
from pvdask.workflow.sources import check_named, is_small, store_of, with_defaults
from pvdask.workflow.targets import StoredTable

# What the training data's flags say of its content. How a file was saved may differ each time.
_INHERITED = ("missing", "id_column", "dates", "duplicates", "by_position", "absent")


def apply_model(
    model_path: str,
    source: Located | None,
    out: Location | DatabaseTable,
    reading: ReadOptions,
    cluster: ClusterSettings,
    overwrite: bool,
    probe: str | None = None,
    top: int | None = None,
    threshold: float | None = None,
    parts: bool = False,
    rank_by: str = "score",
    coverage: float | None = None,
    without: Sequence[str] = (),
    events: str | None = None,
    files: ItemFiles | None = None,
) -> None:
    """Only lists for the users of `files` need no source."""
    files = files or ItemFiles()
    inputs = [
        *(source.inputs if source else ()),
        *map(Location.of, filter(None, [probe, events])),
        *files.locations,
    ]
    if isinstance(out, DatabaseTable):
        shared = Location.of(model_path).parent
    else:
        shared = out.parent
        if parts:
            _check_not_input(out, inputs)
            check_parts_folder(out, overwrite)
        else:
            check_destination(out, inputs, overwrite, is_predictions_file)
    model = for_site(saved := load_saved(model_path), without)
    _check_request(model, probe, top, files)
    model = model if threshold is None else with_threshold(model, threshold)
    model = model if coverage is None else _with_coverage(model, coverage)
    reading = reading_for(model, with_defaults(reading, source.reading if source else {}))
    pairs = read_probe(probe, reading)[0] if probe else None
    schema = model.schema if isinstance(model, FittedRun) else RECOMMENDATION_SCHEMA if top else RATING_SCHEMA
    if isinstance(out, DatabaseTable):
        check_table(out, schema)
    asked = None
    if isinstance(model, FittedItems):
        model = files.extended(model, reading).ranking_by(rank_by)
        asked = AskedItems.of(model, saved, model_path, source, files, reading, top)
        source = source if asked.reads_source else None
    with (
        ingested(source, reading, cluster, shared) if source else _no_source(model_path, cluster, shared) as (
            store,
            here,
        ),
        events_to_apply(model, events, reading, cluster, shared) as measured,
        progress.stage("predict"),
    ):
        if source and store:  # In a table, row numbers would be joined to ids.
            check_named(source, store, strict=isinstance(out, DatabaseTable))
        if isinstance(model, FittedItems):
            assert asked is not None
            lines = asked.lines(model, store, pairs)
        else:
            assert store is not None
            lines = all_lines(model.models, model.schema, asked_rows(model, store, measured))
        if isinstance(out, DatabaseTable):
            count = write_file(lines, schema, Location.of(file := here / "predictions.parquet"))
            write_table(out, schema, file)
        elif parts:
            count = replace_parts(lines, out)
        else:
            with passing_folder(cluster, shared) as scratch:
                count = write_file(lines, schema, out, scratch)
    progress.note(f"Wrote {count:,} {'recommendations' if top else 'predictions'} to {out}")


@contextmanager
def ingested(
    source: Located, reading: ReadOptions, cluster: ClusterSettings, shared: Location
) -> Iterator[tuple[Store, Path]]:
    """A passing store of the source, and a local folder. Remote workers need the store to be in `shared`."""
    with source.fetched() as location, workspace(location, cluster, shared) as (client, place, scratch):
        with progress.stage("ingest"):
            store = store_of(client, location, place, reading)
        yield store, scratch


@contextmanager
def _no_source(model_path: str, cluster: ClusterSettings, shared: Location) -> Iterator[tuple[None, Path]]:
    """The size of the model's own store says whether a cluster is worth starting."""
    store = store_beside(model_path)
    with workspace(store if is_store(store) else None, cluster, shared) as (_, _, scratch):
        yield None, scratch


def write_similar(
    model_path: str,
    out: Location,
    top: int,
    names: Sequence[str],
    files: ItemFiles,
    reading: ReadOptions,
    cluster: ClusterSettings,
    overwrite: bool,
) -> None:
    """The work of `pvdask similar`."""
    check_destination(out, files.locations, overwrite, partial(starts_with, names=SIMILAR_SCHEMA.names[:3]))
    if not isinstance(model := load_for_site(model_path, ()), FittedItems):
        raise InputError(
            f"Similar items need a model fitted with --target all, and this one predicts only "
            f"{name_some(model.targets)}."
        )
    model = files.extended(model, reading)
    request = files.request(model, top, reading)
    with (
        workspace(None, cluster, out.parent),
        passing_folder(cluster, out.parent) as scratch,
        progress.stage("find similar items"),
    ):
        count = write_file(similar_for_all(model, names, request), SIMILAR_SCHEMA, out, scratch)
    progress.note(f"Wrote {count:,} similar items to {out}")


@contextmanager
def workspace(
    source: Location | None, cluster: ClusterSettings, shared: Location
) -> Iterator[tuple[Any, Location, Path]]:
    """A client if the source needs one, a passing place that its workers reach, and a local folder."""
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="pvdask-")))
        place = Location.of(scratch / "store")
        if cluster.where != LOCAL:
            place = shared / f".store-{uuid.uuid4().hex}"
            stack.callback(place.remove)
        client = None
        if cluster.is_asked_for or (source and not is_small(source)):
            from pvdask.parallel.cluster.connect import connect

            client = stack.enter_context(connect(cluster))
        yield client, place, scratch


def with_threshold(model: FittedRun | FittedItems, threshold: float) -> FittedRun:
    if isinstance(model, FittedItems):
        raise InputError("--threshold decides between two classes, and this model predicts ratings. Drop it.")
    models = (
        replace(target, cutoffs=cutoffs_at(threshold, target.classes, target.positive, target.name))
        for target in model.models
    )
    model = replace(model, models=tuple(models))
    for target in model.models:
        announce_threshold(target.classes, target.positive, threshold)
    return model


def _with_coverage(model: FittedRun | FittedItems, coverage: float) -> FittedRun:
    check_coverage(coverage)
    if isinstance(model, FittedItems) or not any(target.interval for target in model.models):
        raise InputError(
            "--coverage is for a run's or an AutoRegressor's intervals of a named number. Drop it."
        )
    return replace(model, models=tuple(replace(target, coverage=coverage) for target in model.models))


def _check_not_input(out: Location, inputs: list[Location]) -> None:
    """Not even with --overwrite."""
    for source in inputs:
        is_part = source.parent == out and source.name.startswith("predictions-")
        if is_part or (f"{out}/".startswith(f"{source}/") and out.exists()):
            raise InputError(
                f"Writing {out} could replace this command's input, {source}. Give an --out elsewhere."
            )


def check_destination(
    out: Location, inputs: list[Location], overwrite: bool, is_ours: Callable[[Location], bool]
) -> None:
    _check_not_input(out, inputs)
    if Path(out.name).suffix.lower() not in (".csv", ".parquet"):
        raise InputError(f"--out is {out.name!r}. Give a file name that ends in .csv or .parquet.")
    if out.info() is None and out.exists():
        raise InputError(f"{out} is a folder. Give --out a file name.")
    if out.info() and not overwrite and not is_ours(out):
        raise InputError(
            f"{out} exists and is not an earlier output of pvdask. Give another --out, or add --overwrite."
        )


def _check_request(
    model: FittedRun | FittedItems, probe: str | None, top: int | None, files: ItemFiles
) -> None:
    if not top and (flags := [flag for flag in files.flags if flag != "--items" or not probe]):
        raise InputError(f"{flags[0]} is for lists, so it needs --top N. Give that, or drop {flags[0]}.")
    if probe and top:
        raise InputError("--probe and --top each fill --out. Give one, and the other in a second command.")
    if (probe or top) and not isinstance(model, FittedItems):
        raise InputError(
            f"{'--probe' if probe else '--top'} needs a model fitted with --target all, and this one "
            f"predicts only {name_some(model.targets)}. Drop the flag, or fit again."
        )


def reading_for(model: FittedRun | FittedItems, reading: ReadOptions) -> ReadOptions:
    defaults = {name: model.reading[name] for name in _INHERITED if name in model.reading}
    if isinstance(model, FittedItems):
        # The hint keeps a new user's few lines from passing for a table.
        defaults |= {"format": model.reading["format"], "expect": [EVERY_ITEM]}
        roles = [role for role in ROLES if model.reading.get(f"{role}_column") and role not in reading.roles]
        defaults |= {f"{role}_column": model.reading[f"{role}_column"] for role in roles} | {
            "inherited": sorted({*roles, *["rating"] * bool(model.predictor)} - reading.roles.keys())
        }
        return with_defaults(reading, defaults | {"feedback": model.reading.get("feedback", "auto")})
    if model.read_as_ratings:
        return with_defaults(reading, defaults | {"format": model.reading["format"]})
    columns, features = model.features, model.features.names or ()
    # Words are no error in a column that training left empty, and booleans may be words or numbers.
    worded = Kind.CATEGORIES, Kind.BOOLEANS, Kind.EMPTY
    text = {name for position, name in enumerate(features) if columns.kind(position) in worded}
    kinds = {
        "categorical": [n for n in features if n in text],
        "numeric": [n for n in features if n not in text],
    }
    # The fit's id column is used if it is there.
    only = [
        *(name for name in features if name not in model.absent),
        *filter(None, [None if reading.id_column else defaults.get("id_column")]),
    ]
    subjects = [model.history and model.history.group, model.events and model.events.subject]
    only += [
        name
        for name in dict.fromkeys([*subjects, model.events and model.events.as_of])
        if name and name not in only
    ]
    reading = with_defaults(reading, defaults | kinds | {"format": "table", "expect": model.targets})
    reading = replace(reading, only=tuple(only), conventions=model.columns.conventions_by_name)
    return knowing_labels(reading, model.columns)


def asked_rows(model: FittedRun, store: Store, events: Store | None = None) -> Asked:
    stored = StoredTable.of(store, model.features.names or ())
    _note_unknown_items(store, model.columns.names or ())
    return Asked(features_in(model, stored, events), store.id_loaders(), store.n_rows)


def features_in(model: FittedRun, stored: StoredTable, events: Store | None) -> Table:
    """The model's features, with what the `events` and the earlier rows add."""
    table, join = without_missing(stored.table, model.features), model.events
    if join and events:
        table = table.select([place for place, name in enumerate(stored.names) if name not in join.added])
        table = join.joined(table, stored.store, events.table(), events, is_fit=False)
    elif join and (lacking := set(join.columns.values()) - {*stored.names, *model.absent}):
        raise InputError(
            f"The model was fitted with events of {name_some(sorted(lacking))}. Give these rows' as --events."
        )
    return model.aligned(table, stored.store)


def load_for_site(path: str, without: Sequence[str]) -> FittedRun | FittedItems:
    """The saved model, for a place that does not collect the columns `without`."""
    return for_site(load_saved(path), without)


def for_site(saved: Any, without: Sequence[str]) -> FittedRun | FittedItems:
    model = as_run_model(saved)
    if without and isinstance(model, FittedItems):
        raise InputError("--without is for a table's columns, and this model predicts every item. Drop it.")
    return model.without(without) if isinstance(model, FittedRun) else model


def as_run_model(estimator: Any) -> FittedRun | FittedItems:
    """Of anything that was saved. An estimator's columns, if unnamed, are those of a file with no header."""
    if isinstance(estimator := unwrapped(estimator), FittedRun | FittedItems):
        return estimator
    check_predicts(estimator)
    columns = columns_of(estimator)
    names = columns.names or tuple(str(position + 1) for position in range(columns.count))
    classes = estimator.classes_ if is_classifier(estimator) else None
    profile = getattr(estimator, "_profile_", None)
    is_auto = isinstance(estimator, AutoRegressor | AutoClassifier)
    positive = getattr(estimator, "_positive_", -1)
    target = (
        ensemble_of(estimator)
        if is_auto
        else Ensemble("y", classes, model_of(estimator), profile=profile, positive=positive)
    )
    reading = {"format": "auto", "missing": list(columns.missing), "dates": columns.date_order}
    return FittedRun((target,), replace(columns, names=names), reading, columns.ratings)


def _note_unknown_items(store: Store, known: Sequence[str]) -> None:
    unknown = positions(store.columns.names or (), known) == UNKNOWN
    if store.columns.ratings and (count := store.column_counts[unknown].sum()):
        progress.note(f"Ignored {count:,} ratings of {unknown.sum():,} items unknown to the model.")
