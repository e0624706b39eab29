"""A saved model scored on labelled data: `pvdask.evaluate`, and the work of `pvdask evaluate`."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn.utils.validation import check_is_fitted

from pvdask.auto.ensemble import Ensemble
from pvdask.auto.recalibration import Recalibrated
from pvdask.base import Model, columns_of, warn_of_drift
from pvdask.data.block import Block
from pvdask.data.names import match_names
from pvdask.data.schema import conform, name_columns, with_columns
from pvdask.data.table import Table
from pvdask.data.texts import labels_at
from pvdask.datasets.catalog import Located
from pvdask.datasets.simulate import is_simulated
from pvdask.exceptions import InputError, fewer_warnings, name_some, warn
from pvdask.history.subjects import keys_of
from pvdask.io.dates import as_days, as_hours
from pvdask.io.inputs import as_table, without_missing
from pvdask.io.location import Location
from pvdask.io.store.options import ReadOptions
from pvdask.io.store.store import Store
from pvdask.model_selection.metrics import METRICS
from pvdask.parallel import progress, tasks
from pvdask.parallel.cluster.settings import ClusterSettings
from pvdask.preprocessing.missing_codes import hide_codes
from pvdask.preprocessing.profile import Drift
from pvdask.recommender.estimator import unwrapped
from pvdask.recommender.events import Events
from pvdask.recommender.model import FittedItems
from pvdask.report.page import is_evaluation, render_evaluation
from pvdask.workflow.applying import (
    as_run_model,
    features_in,
    ingested,
    load_for_site,
    reading_for,
    with_threshold,
)
from pvdask.workflow.events import events_to_apply
from pvdask.workflow.models import FittedRun, fitted_part, load_saved
from pvdask.workflow.recalibrating import check_new_model, recalibrated, save_recalibrated
from pvdask.workflow.scoring import Labelled, Labels
from pvdask.workflow.scoring_items import score_holdout, score_items
from pvdask.workflow.settings import EVERY_ITEM
from pvdask.workflow.sources import with_defaults
from pvdask.workflow.subgroups import Subgroups
from pvdask.workflow.targets import StoredTable


def evaluate(model: Any, X: Any, y: Any, *, sample_weight: Any = None) -> dict[str, float]:
    """Score a model on labelled rows, by every metric that applies.

    Parameters
    ----------
    model : estimator, model or path
        A fitted estimator of pvdask, what `load_model` returns, or what it takes.
    X : array, data frame, sparse matrix or path of a store, of shape (n_rows, n_features)
    y : array-like of shape (n_rows,), or str
        The targets, or the name of a column of X. Rows that lack one are left out. For a run with several
        targets, the name says which. For a model of every item, y is ratings like X, with the same users,
        that X does not hold.
    sample_weight : array-like of shape (n_rows,), or str, default=None

    Returns
    -------
    dict
        From each metric's name to its value, which is NaN where these rows do not define it.
    """
    saved = unwrapped(load_saved(model)) if isinstance(model, str | os.PathLike) else fitted_part(model)
    if not isinstance(saved, Model | FittedRun | FittedItems):
        raise InputError(f"model is a {type(saved).__name__}. Give a model of pvdask, or the path of one.")
    if isinstance(saved, Model):
        check_is_fitted(saved)
    run = as_run_model(saved)
    if isinstance(run, FittedItems):
        if sample_weight is not None:
            raise InputError("A model of every item is scored without weights. Leave out sample_weight.")
        known, asked = (name_columns(data, run.targets, run.items) for data in (as_table(X), as_table(y)))
        if asked.n_rows != known.n_rows:
            raise InputError(f"X has {known.n_rows:,} users but y has {asked.n_rows:,}. Give the same ones.")
        scores = score_items(run, Events(known, ()), asked.regroup([part.n_rows for part in known.parts]))
    else:
        target = _named_target(run, y if isinstance(y, str) else getattr(y, "name", None))
        named = [argument for argument in (y, sample_weight) if isinstance(argument, str)]
        if not isinstance(saved, Model) or run.history:
            features = target.features(run.aligned(run.read(X), X))
        else:
            fitted = columns_of(saved)
            is_positional = named and fitted.names is None
            table = as_table(X, None if is_positional else fitted)
            if is_positional:
                table = table.select(
                    [j for j, column in enumerate(table.columns.names or ()) if column not in named]
                )
            features = target.features(
                conform(with_columns(table, run.absent | run.optional), fitted, type(saved).__name__)
            )
        by_block = (
            _pieces(X, given, run, features, name)
            for given, name in ((y, "y"), (sample_weight, "sample_weight"))
        )
        rows = Labelled.of(target, features, Labels(*by_block), "sample_weight")
        # No metric needs the intervals.
        target = replace(target.reading(_drift(target, features)), interval=None)
        scores = {
            name: score
            for name, score in rows.predicted(target).described(target)["scores"].items()
            if name in METRICS
        }
    return {name: result["score"] for name, result in scores.items()}


@dataclass(frozen=True)
class EvaluationSettings:
    model: str
    source: Located
    reading: ReadOptions
    cluster: ClusterSettings
    # These name columns of the source.
    target: str | None = None
    weight: str | None = None
    group: str | None = None
    by: tuple[str, ...] = ()
    without: tuple[str, ...] = ()
    events: str | None = None
    threshold: float | None = None
    report: str | None = None
    recalibrate: str | None = None
    overwrite: bool = False


def evaluate_source(settings: EvaluationSettings) -> dict[str, dict[str, Any]]:
    """By target, what `Labelled.described` says. It also writes any report and new model."""
    _check_destinations(settings)
    model, source = load_for_site(settings.model, settings.without), settings.source
    model = model if settings.threshold is None else with_threshold(model, settings.threshold)
    reading, targets = reading_for(model, with_defaults(settings.reading, source.reading)), {}
    if isinstance(model, FittedRun):
        targets = {ensemble.name: ensemble for ensemble in model.models}
        targets = {settings.target: _named_target(model, settings.target)} if settings.target else targets
        if reading.only is not None:
            texts = [name for name, ensemble in targets.items() if ensemble.classes is not None]
            others = filter(None, [settings.weight, settings.group or _group_of(model), *settings.by])
            only = tuple(dict.fromkeys([*reading.only, *targets, *others]))
            reading = replace(reading, only=only, categorical=(*reading.categorical, *texts))
    else:
        flags = "target", "weight", "group", "by", "recalibrate"
        if given := [f"--{flag}" for flag in flags if getattr(settings, flag)]:
            raise InputError(
                f"A model of every item is scored on all items alike. Drop {' and '.join(given)}."
            )
    beside = Location.of(settings.model).parent
    with (
        ingested(source, reading, settings.cluster, beside) as (store, _),
        events_to_apply(model, settings.events, reading, settings.cluster, beside) as measured,
        progress.stage("evaluate"),
    ):
        if isinstance(model, FittedItems):
            found = {EVERY_ITEM: score_holdout(model, store, settings.reading.time_column is not None)}
        else:
            found, adjusted = _score_store(model, store, measured, targets, settings)
            if settings.recalibrate:
                save_recalibrated(settings.model, model, adjusted, Location.of(settings.recalibrate))
    if settings.report:
        simulated = any(map(is_simulated, source.inputs))
        page = render_evaluation(found, settings.model, str(source.location), simulated)
        Location.of(settings.report).write(page.encode(errors="replace"))
        progress.note(f"Wrote the report to {settings.report}")
    return found


def _check_destinations(settings: EvaluationSettings) -> None:
    """Nothing is written into what the command reads, even with --overwrite."""
    inputs = [*settings.source.inputs, *map(Location.of, filter(None, [settings.model, settings.events]))]
    if settings.recalibrate:
        check_new_model(Location.of(settings.recalibrate), inputs, settings.overwrite)
    if not settings.report:
        return
    file = Location.of(settings.report)
    if (
        file in inputs
        or not file.name.lower().endswith((".html", ".htm"))
        or (file.exists() and not file.info())
    ):
        raise InputError(f"--report is {settings.report!r}. Give it the name of a file that ends in .html.")
    if settings.recalibrate and f"{file}/".startswith(f"{Location.of(settings.recalibrate)}/"):
        raise InputError("A model's folder holds nothing else. Give --report a place outside --recalibrate.")
    if file.info() and not settings.overwrite and not is_evaluation(file.read(0, 1024)):
        raise InputError(
            f"{file} exists and is not an earlier report of pvdask evaluate. Give another --report, or add "
            "--overwrite."
        )


def _score_store(
    run: FittedRun,
    store: Store,
    events: Store | None,
    targets: dict[str, Ensemble],
    settings: EvaluationSettings,
) -> tuple[dict[str, dict[str, Any]], list[Recalibrated]]:
    stored = StoredTable.of(store, [*(run.features.names or ()), *targets, *settings.by])
    places = match_names(targets, stored.names)
    if not places:
        raise InputError(
            f"The source has no column {name_some(targets)} to score against. "
            "Give labelled data, or name the column with --target."
        )
    if absent := [name for name in targets if name not in places]:
        warn(f"The source has no column {name_some(absent)}, so that target is not scored.")
    by = list(dict.fromkeys(stored.position(name, "--by") for name in settings.by))
    weights = _column(stored.table, stored.position(settings.weight, "--weight")) if settings.weight else None
    group, keys, cautions = _groups(run, stored, settings.group)
    split_by = _without_codes(run, without_missing(stored.table.select(by), run.features)) if by else None
    values = split_by.submit("read-column", Block.to_dense) if split_by else None
    table, found, adjusted = features_in(run, stored, events), {}, []
    for name, place in places.items():
        model, labels = targets[name], Labels(_column(stored.table, place), weights, keys, values)
        rows = Labelled.of(model, model.features(table), labels, f"The column {settings.weight!r} (--weight)")
        subgroups = [
            Subgroups.of(stored.table.columns, *one) for one in zip(by, rows.census["by"], strict=True)
        ]
        drift = _drift(model, rows.features)
        rows = rows.predicted(model := model.reading(drift))
        about = {"group": group, "weighted": bool(weights), "cautions": cautions} | _of_fit(model, run, drift)
        found[name] = rows.described(model, subgroups) | about
        if settings.recalibrate:
            new, account = recalibrated(model, rows)
            found[name]["recalibration"] = account | {"saved": settings.recalibrate}
            adjusted.append(new)
    return found, adjusted


def _group_of(run: FittedRun) -> str | None:
    return run.models[0].metrics.get("group") or (run.history.group if run.history else None)


def _groups(run: FittedRun, stored: StoredTable, given: str | None) -> tuple[str | None, Any, list[str]]:
    """The groups' column and each block's keys, as far as there are any, and the warnings that were given."""
    name, store, cautions = given or _group_of(run), stored.store, []
    is_id = name and match_names([name], [store.options.id_column or ""])
    if name and not is_id and (given or match_names([name], stored.names)):
        values = _column(stored.table, stored.position(name, "--group"))
        return name, tasks.submit_each("read-subjects", keys_of, zip(values)), []
    metrics = run.models[0].metrics
    if name and not is_id:
        cautions = [f"The model was fitted with --group {name!r}, and the source has no such column."]
    elif "group" not in metrics and metrics.get("validation", {}).get("groups") and not store.has_ids:
        cautions = ["The model was fitted on rows in groups, and is too old to know their column."]
    cautions = [
        f"{cause} Intervals are too narrow if a subject has several rows: give --group." for cause in cautions
    ]
    for caution in cautions:
        warn(caution)
    if not store.options.id_column:
        return None, None, cautions
    return (
        store.options.id_column,
        tasks.submit_each("read-subjects", _id_keys, zip(store.id_loaders())),
        cautions,
    )


def _id_keys(load: Callable[[], pa.Array]) -> np.ndarray:
    return keys_of(load().to_numpy(zero_copy_only=False))


def _without_codes(run: FittedRun, table: Table) -> Table:
    """What the model reads as missing is a gap in a subgroup too."""
    profile = run.models[0].profile
    if not (profile and profile.missing_codes):
        return table
    codes = {profile.columns.name(place): values for place, values in profile.missing_codes.items()}
    found = {place: codes[name] for name, place in match_names(codes, table.columns.names or ()).items()}
    return table.then(partial(hide_codes, codes=found)) if found else table


def _drift(model: Ensemble, features: Table) -> Drift | None:
    """It is of all the rows, labelled or not, so that the scores are those of what `predict` gives."""
    if (drift := model.drift(features)) and drift.extra_gaps:
        warn_of_drift([drift])
    return drift


def _of_fit(model: Ensemble, run: FittedRun, drift: Drift | None) -> dict[str, Any]:
    """What the report sets these rows against."""
    metrics, is_adjusted = model.metrics, isinstance(model, Recalibrated)
    kept = {} if is_adjusted else metrics.get("models", {}).get(metrics.get("chosen"), {})
    scores = kept.get("scores", {})
    if metrics.get("threshold") != model.threshold:
        scores = {name: score for name, score in scores.items() if not name.endswith("error")}
    importances = {column["name"]: column["importance"] for column in metrics.get("columns", ())}
    names = [*drift.gaps, *drift.shifted, *drift.outlying, *drift.unknown] if drift else []
    columns = [
        {
            "name": name,
            "importance": importances.get(name),
            "gaps": drift.gaps.get(name),
            "shifted": name in drift.shifted,
            "outlying": drift.outlying.get(name),
            "unknown": drift.unknown.get(name),
        }
        for name in sorted(dict.fromkeys(names), key=lambda name: -importances.get(name, 0))
        if drift
    ]
    return {
        "in_fit": scores,
        "dates": bool(model.date_unit),
        "level": model.coverage,
        "transform": metrics.get("transform"),
        "class_weighted": metrics.get("validation", {}).get("class_weighted", False) and not is_adjusted,
        "drift": None if drift is None else {"columns": columns, "imputes": bool(drift.extra_gaps)},
        "without": sorted(run.absent),
    }


def _named_target(run: FittedRun, name: Any) -> Ensemble:
    if len(run.models) == 1:
        return run.models[0]
    if not (found := match_names([str(name)], run.targets)):
        raise InputError(
            f"The model predicts {name_some(run.targets)}.",
            "Give y as the name of one, or as a series of that name.",
            "Give --target one of them, or leave it out.",
        )
    return run.models[found[str(name)]]


def _pieces(X: Any, given: Any, run: FittedRun, features: Table, called: str) -> Any:
    """For each block of the features, the values of an argument that may name a column of X."""
    if given is None:
        return None
    if isinstance(given, str):
        if isinstance(X, pd.DataFrame) and (found := match_names([given], list(map(str, X.columns)))):
            X = X.iloc[:, [found[given]]]
        with fewer_warnings(silent=True):
            table = without_missing(as_table(X), run.features)
        if not (found := match_names([given], names := table.columns.names or ())):
            raise InputError(f"X has no column {given!r}. Its columns: {name_some(names) or 'unnamed'}.")
        return _column(table.select([found[given]]).regroup([part.n_rows for part in features.parts]), 0)
    days = as_days(given)
    values = np.asarray(as_hours(given)) if days is None else days
    values = values[:, 0] if values.shape[1:] == (1,) else values
    if values.shape != (features.n_rows,):
        raise InputError(
            f"{called} has the shape {values.shape}. Give one value for each of {features.n_rows:,} rows."
        )
    return features.split(values)


def _column(table: Table, position: int) -> list[tasks.Handle]:
    """For each block: numbers, or else the categories' labels, with NaN for gaps."""
    return table.submit(
        "read-column", _values, position, tasks.broadcast(table.columns.categories.get(position))
    )


def _values(block: Block, position: int, labels: Sequence[str] | None) -> np.ndarray:
    return block.column(position) if labels is None else labels_at(labels, block.column(position))
