"""A saved model applied to new data: the work of `pvdask predict`."""

import tempfile
import uuid
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import is_classifier

from pvdask.auto.learners import Member
from pvdask.datasets.catalog import Located
from pvdask.exceptions import InputError, name_some
from pvdask.io.location import Location
from pvdask.io.store.options import ReadOptions
from pvdask.io.store.store import Store
from pvdask.parallel import progress
from pvdask.parallel.cluster.connect import connect
from pvdask.parallel.cluster.settings import LOCAL, ClusterSettings
from pvdask.workflow.dataset import Dataset
from pvdask.workflow.items.applying import predict_items
from pvdask.workflow.items.model import ItemsModel
from pvdask.workflow.loading import load_model
from pvdask.workflow.prediction_files import (
    is_predictions_file,
    prediction_schema,
    prediction_slices,
    write_slices,
)
from pvdask.workflow.probe import read_probe
from pvdask.workflow.run_model import RunModel, TargetModel
from pvdask.workflow.settings import EVERY_ITEM
from pvdask.workflow.sources import store_of, with_defaults

# What the training data's flags say of its content. How a file was saved may differ each time.
_INHERITED = ("missing", "id_column", "dates", "duplicates", "by_position")


def apply_model(
    model_path: str,
    source: Located,
    out: Location,
    reading: ReadOptions,
    cluster: ClusterSettings,
    overwrite: bool,
    probe: str | None = None,
    top: int | None = None,
) -> None:
    _check_destination(out, source, overwrite)
    model = load_model(model_path)
    model = model if isinstance(model, RunModel | ItemsModel) else _as_run_model(model)
    _check_request(model, probe, top)
    pairs = read_probe(probe, reading)[0] if probe else None
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="pvdask-")))
        place = Location.of(scratch / "store")
        if cluster.where != LOCAL:
            place = out.parent / f".store-{uuid.uuid4().hex}"
            stack.callback(place.remove)
        client = stack.enter_context(connect(cluster))
        with progress.stage("ingest"):
            store = store_of(
                client, source.location, place, _reading_for(model, with_defaults(reading, source.reading))
            )
        with progress.stage("predict"):
            file = scratch / f"predictions{Path(out.name).suffix}"
            if isinstance(model, ItemsModel):
                count = predict_items(model, store, pairs, top, file)
            else:
                count = _predict(model, store, file)
            Location.of(file).copy_to(out)
    progress.note(f"Wrote {count:,} {'recommendations' if top else 'predictions'} to {out}")


def _check_destination(out: Location, source: Located, overwrite: bool) -> None:
    if Path(out.name).suffix.lower() not in (".csv", ".parquet"):
        raise InputError(f"--out is {out.name!r}. Give a file name that ends in .csv or .parquet.")
    if out.info() is None and out.exists():
        raise InputError(f"{out} is a folder. Give --out a file name.")
    if out.info() and not overwrite and (out == source.location or not is_predictions_file(out)):
        raise InputError(
            f"{out} exists and is not an earlier output of pvdask. Give another --out, or add --overwrite."
        )


def _check_request(model: RunModel | ItemsModel, probe: str | None, top: int | None) -> None:
    if probe and top:
        raise InputError("--probe and --top each fill --out. Give one, and the other in a second command.")
    if (probe or top) and not isinstance(model, ItemsModel):
        raise InputError(
            f"{'--probe' if probe else '--top'} needs a model fitted with --target all, and this one "
            f"predicts only {name_some(model.targets)}. Drop the flag, or fit again."
        )


def _reading_for(model: RunModel | ItemsModel, reading: ReadOptions) -> ReadOptions:
    defaults = {name: model._reading[name] for name in _INHERITED if name in model._reading}
    if isinstance(model, ItemsModel):
        # The hint keeps a new user's few lines from passing for a table.
        return with_defaults(reading, defaults | {"format": model._reading["format"], "expect": [EVERY_ITEM]})
    if model._read_as_ratings:
        return with_defaults(reading, defaults | {"format": model._reading["format"]})
    columns, features = model._columns, model._features
    text = {columns.name(position) for position in columns.categories}
    kinds = {
        "categorical": [n for n in features if n in text],
        "numeric": [n for n in features if n not in text],
    }
    # The fit's id column is used if it is there.
    only = [*features, *filter(None, [None if reading.id_column else defaults.get("id_column")])]
    return replace(
        with_defaults(reading, defaults | kinds | {"format": "table", "expect": model.targets}),
        only=tuple(only),
    )


def _predict(model: RunModel, store: Store, file: Path) -> int:
    dataset = Dataset.of(store, model._features)
    unknown = ~pd.Index(store.columns.names).isin(model._columns.names)
    if store.columns.ratings and store.column_counts[unknown].any():
        count = store.column_counts[unknown].sum()
        progress.note(f"Ignored {count:,} ratings of {unknown.sum():,} items unknown to the model.")
    table, schema = model._aligned(dataset.table), prediction_schema(model._models)
    slices = (prediction_slices(target, table, dataset.ids, schema) for target in model._models)
    return write_slices(chain.from_iterable(slices), schema, file)


def _as_run_model(estimator: Any) -> RunModel:
    """What `estimator.save` wrote. Its columns, if unnamed, are those of a file with no header."""
    columns = estimator._schema_.columns
    names = columns.names or tuple(str(position + 1) for position in range(columns.count))
    classes = estimator.classes_ if is_classifier(estimator) else None
    member = Member("estimator", estimator, np.zeros(1 if classes is None else len(classes)))
    target = TargetModel("y", classes, (member,), (1.0,), None, (-np.inf, np.inf), 0, ())
    return RunModel((target,), replace(columns, names=names), {"format": "auto"}, columns.ratings)
