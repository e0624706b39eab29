"""The model that a run writes, and opening whatever an estimator or a run has saved."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import numpy as np
import pandas as pd
import pyarrow as pa

# A class can be loaded once its module has been imported, and so can a migration.
import pvdask.auto.recalibration
import pvdask.karma.estimators
import pvdask.linear.estimator
import pvdask.migrations  # noqa: F401
from pvdask.auto.ensemble import Ensemble
from pvdask.auto.estimators import as_estimator
from pvdask.base import in_place_if_few, save_model, warn_of_drift
from pvdask.data.schema import conform, name_columns, positions_of, with_columns
from pvdask.data.table import Columns, Table
from pvdask.exceptions import InputError
from pvdask.history.earlier_rows import History
from pvdask.history.events import EventJoin
from pvdask.imputation.estimator import Imputer
from pvdask.io import serialization
from pvdask.io.frames import read_like
from pvdask.io.inputs import as_table
from pvdask.io.location import Location
from pvdask.io.predictions import prediction_schema
from pvdask.io.readers.sources import OUTPUT_MARKER
from pvdask.io.serialization import migration, saved_as
from pvdask.recommender.estimator import unwrapped
from pvdask.recommender.items_model import ItemsModel
from pvdask.recommender.model import FittedItems
from pvdask.workflow.output import MODEL
from pvdask.workflow.registry import Registry, is_registry

# What notebooks and scikit-learn ask of an estimator, beside its public names.
_ESTIMATOR_HOOKS = ("_repr_html_", "__sklearn_tags__", "__sklearn_clone__")


def check_predicts(saved: Any) -> None:
    if isinstance(saved, Imputer):
        raise InputError(
            "This model is an Imputer, which predicts no target.",
            "Use its transform method.",
            "Give it to pvdask impute, as --model.",
        )


@saved_as("run-model")
@dataclass(frozen=True, eq=False)
class FittedRun:
    models: tuple[Ensemble, ...]
    # Of the data that it was fitted on, targets included, and how that was read.
    columns: Columns
    reading: dict[str, Any]
    read_as_ratings: bool
    # The parts of metrics.json that are not a target's.
    summary: dict[str, Any] = field(default_factory=dict)
    # The columns that it adds are among `columns`, so rows may also come with them.
    events: EventJoin | None = None

    @property
    def history(self) -> History | None:
        return self.models[0].history

    @property
    def targets(self) -> list[str]:
        return [model.name for model in self.models]

    @property
    def features(self) -> Columns:
        unused = set.intersection(*(set(model.withheld) for model in self.models))
        kept = [p for p, name in enumerate(self.columns.names or ()) if name not in unused]
        missing, order = tuple(self.reading.get("missing", ())), self.reading.get("dates")
        return replace(self.columns.select(kept), missing=missing, date_order=order)

    @property
    def schema(self) -> pa.Schema:
        """Of its predictions file."""
        return prediction_schema(
            [model.classes for model in self.models],
            any(model.interval for model in self.models),
            [model.date_unit for model in self.models if model.classes is None],
            any(model.fences for model in self.models),
            any(model.profile for model in self.models),
        )

    def aligned(self, table: Table, source: Any = None) -> Table:
        """The features, with their history. The table's `source` may have the groups as its ids.

        Unnamed columns are all those of the training data, or the features alone.
        """
        features = self.features
        table = name_columns(table, self.columns.names or (), features.names or ())
        found = conform(with_columns(table, self.absent | self.optional), features, "the model")
        return self.history.extended(found, table, source) if self.history else found

    @property
    def absent(self) -> set[str]:
        """The names of the features that it does without."""
        return {
            name
            for model in self.models
            for place, name in enumerate(self.features_of(model).names or () if model.absent else ())
            if place in model.absent
        }

    @property
    def optional(self) -> set[str]:
        """The names of the features that new rows may lack."""
        return {self.features_of(model).name(place) for model in self.models for place in model.optional}

    def features_of(self, model: Ensemble) -> Columns:
        features = self.features
        return features.select(
            [j for j, name in enumerate(features.names or ()) if name not in model.withheld]
        )

    def without(self, names: Any) -> "FittedRun":
        features = self.features
        wanted = {features.name(place) for place in positions_of(names, features.given)}
        models = (
            model.without([j for j, name in enumerate(self.features_of(model).names or ()) if name in wanted])
            for model in self.models
        )
        return replace(self, models=tuple(models)) if wanted else self

    def without_ids(self) -> "FittedRun":
        """With only the labels that some model knows, which leaves out those of ids, groups and free text."""
        known: dict[str, Sequence[str]] = {}
        for model in self.models:
            columns = model.without_ids(self.features_of(model))
            for place, labels in columns.categories.items():
                known[columns.name(place)] = tuple(
                    dict.fromkeys([*known.get(columns.name(place), ()), *labels])
                )
        categories = {place: known.get(self.columns.name(place), ()) for place in self.columns.categories}
        return replace(self, columns=replace(self.columns, categories=categories))

    def read(self, X: Any) -> Table:
        """Whatever a user holds, read as the training data was."""
        features, labels = self.features, getattr(X, "columns", None)
        is_whole = isinstance(labels, pd.Index) and labels.equals(pd.RangeIndex(self.columns.count))
        like = self.history.readable(features) if self.history else features
        return as_table(X, read_like(self.columns, features) if is_whole else like)


@saved_as("run-view")
@dataclass(frozen=True, eq=False, repr=False)
class RunModel:
    """The model of a run. With one target, it also has the methods and attributes of its Auto estimator.

    Attributes
    ----------
    targets : list of str
        The names of the targets.
    """

    _run: FittedRun

    @property
    def targets(self) -> list[str]:
        return self._run.targets

    def predict(self, X: Any) -> np.ndarray:
        """Predict every target.

        Parameters
        ----------
        X : array, data frame, sparse matrix or path of a store, of shape (n_rows, n_columns)
            Columns are matched by name, or else by the training data's order.

        Returns
        -------
        ndarray of shape (n_rows, n_targets)
        """
        table = self._run.aligned(self._run.read(X), X)
        models = self._run.models
        with in_place_if_few(table):
            warn_of_drift(drifts := [model.drift(model.features(table)) for model in models])
            columns = [
                model.decide(model.reading(drift).outputs(model.features(table)))
                for model, drift in zip(models, drifts, strict=True)
            ]
        mixed = len({column.dtype.kind for column in columns}) > 1
        return np.column_stack([column.astype(object) for column in columns] if mixed else columns)

    def without(self, columns: Any) -> "RunModel":
        """Get the model for a place that does not collect these columns, as `AutoRegressor.without` does."""
        return RunModel(self._run.without(columns))

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write a folder for `pvdask.load_model`. One that holds other files needs `overwrite`."""
        save_model(self._run, path, overwrite)

    def fit(self, *arguments: Any, **keywords: Any) -> NoReturn:
        """scikit-learn knows an estimator by this method. A run's model stays as its run made it."""
        raise InputError(
            "A run's model cannot be changed or refitted. Wrap it in scikit-learn's FrozenEstimator to use "
            "it as it is, or fit a new AutoRegressor or AutoClassifier."
        )

    set_params = fit

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"RunModel(targets={self.targets})"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and name not in _ESTIMATOR_HOOKS:
            raise AttributeError(name)
        if len(self.targets) > 1:
            raise AttributeError(f"{name} needs a run with one target, and this one has {len(self.targets)}.")
        return getattr(
            as_estimator(replace(self._run.models[0], withheld=()), self._run.features, self._run.summary),
            name,
        )


@migration(2, "run-view")
def _run_as_argument(arguments: dict[str, Any], state: dict[str, Any]) -> None:
    """With one target, a pickle had its estimator's parameters as arguments."""
    if "_run" in state:
        arguments.clear()
        arguments["_run"] = state.pop("_run")


def fitted_part(model: Any) -> Any:
    """Of what `load_model` returns, what `load_saved` would have."""
    return model._run if isinstance(model, RunModel) else unwrapped(model)  # noqa: SLF001


def load_model(path: str | os.PathLike[str]) -> Any:
    """Open a saved model. Loading runs no code from it.

    Parameters
    ----------
    path : str or path
        A model's folder, a run's folder or a registry, on a disk or at an s3:// address.

    Returns
    -------
    model
        The estimator that was saved, or the model of the run. Of a registry, its current model.
    """
    saved = load_saved(path)
    return (
        RunModel(saved)
        if isinstance(saved, FittedRun)
        else ItemsModel(saved, store_beside(path).url)
        if isinstance(saved, FittedItems)
        else saved
    )


def store_beside(path: str | os.PathLike[str]) -> Location:
    """Where the store of this registry or run would be."""
    folder = Location.of(path)
    if is_registry(folder):
        return Registry(folder).store
    is_of_run = folder.name == MODEL and (folder.parent / OUTPUT_MARKER).info()
    return (folder.parent if is_of_run else folder) / "store"


def load_saved(path: str | os.PathLike[str]) -> Any:
    folder = Location.of(path)
    if is_registry(folder):
        version = Registry(folder).current()
        if version is None:
            raise InputError(f"The registry {folder} has no current model. Run a fit with --registry first.")
        folder = version.location
    inside = folder / MODEL
    return serialization.load(inside if (inside / serialization.MANIFEST).info() else folder)
