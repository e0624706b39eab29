"""The model that `--target all` writes."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from pvdask.base import save_model
from pvdask.data.names import positions
from pvdask.data.schema import align, name_columns
from pvdask.data.table import Columns, Table
from pvdask.exceptions import InputError, name_some
from pvdask.io.inputs import as_table
from pvdask.io.predictions import RECOMMENDATION_SCHEMA
from pvdask.io.serialization import saved_as
from pvdask.recommender.lines import IdLoaders, LineFormat
from pvdask.recommender.predictor import UNKNOWN, Predictor
from pvdask.recommender.ranking import best_items, prediction_matrix

_SLICE_LINES = 2**19


@saved_as("items-model")
@dataclass(frozen=True, eq=False)
class FittedItems:
    predictor: Predictor
    items: tuple[str, ...]
    titles: tuple[str | None, ...]
    # What to add to a prediction for its interval.
    interval: tuple[float, float]
    # How the training data was read.
    reading: dict[str, Any]

    @property
    def targets(self) -> list[str]:
        return [self.items[place] for place in np.flatnonzero(self.predictor.item_counts)]

    def aligned(self, table: Table) -> Table:
        """With the model's items as its columns. Any others are dropped."""
        table = align(table, Columns(len(self.items), self.items, ratings=True), "the model", exact=True)
        if texts := list(map(table.columns.name, table.columns.categories)):
            raise InputError(
                f"The ratings of {name_some(texts)} hold text. Give numbers, and gaps for the rest."
            )
        return table

    def predict_pairs(
        self, table: Table, rows: np.ndarray, items: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Predictions, and which of them are fallbacks."""
        scores = self.predictor.pair_scores(table, rows, items)
        return self.predictor.scale.restore(scores.blended(self.predictor.weights)), scores.fallback

    @cached_property
    def line_format(self) -> LineFormat:
        items, titles = (pa.array(own, pa.string()) for own in (self.items, self.titles))
        return LineFormat(items, titles, self.predictor.scale, self.interval)

    def lines(
        self, users: np.ndarray, items: np.ndarray, predictions: np.ndarray, fallback: np.ndarray
    ) -> Iterator[pa.Table]:
        """Of pairs that the driver holds, by their ids."""
        for start in range(0, len(users), _SLICE_LINES):
            own = slice(start, start + _SLICE_LINES)
            ids = pa.array(users[own]), pa.array(items[own])
            yield self.line_format.ratings(*ids, predictions[own], fallback[own])

    def recommendations(self, table: Table, seen: Table, ids: IdLoaders, top: int) -> Iterator[pa.Table]:
        return best_items(self.predictor, table, seen, ids, self.line_format, top)


@saved_as("items-view")
@dataclass(frozen=True, eq=False, repr=False)
class ItemsModel:
    """Predicts any item for any user, from that user's ratings alone.

    X has the shape (n_users, n_items), with columns named by the items' ids and gaps for what is unrated.
    One user may be a dict from item to rating.

    Attributes
    ----------
    targets : list of str
        The items of which it has learnt.
    """

    _fitted: FittedItems

    @property
    def targets(self) -> list[str]:
        return self._fitted.targets

    def predict(self, X: Any, items: Iterable[Any] | None = None) -> np.ndarray:
        """Ratings of shape (n_users, n_items), by default of the `targets`.

        An unknown item gets the user's usual rating.
        """
        items = self.targets if items is None else [items] if isinstance(items, str | Integral) else items
        places = positions([str(item) for item in items], self._fitted.items)
        table, strange = self._table_of(self._as_rows(X)), places == UNKNOWN
        predictions = prediction_matrix(self._fitted.predictor, table, places)
        if strange.any():
            rows = np.arange(table.n_rows)
            usual, _ = self._fitted.predict_pairs(table, rows, np.full_like(rows, UNKNOWN))
            predictions[:, strange] = usual[:, None]
        return predictions

    def recommend(self, X: Any, top: int = 10) -> pd.DataFrame:
        """Each row's best unrated items, as in recommendations.parquet. `row` is a data frame's label."""
        if not isinstance(top, Integral) or top < 1:
            raise InputError(f"top is {top!r}. It must be a whole number, at least 1.")
        X = self._as_rows(X)
        table = self._table_of(X).persist()
        labels = X.index if isinstance(X, pd.DataFrame) else range(table.n_rows)
        ids = [
            partial(pa.array, own, pa.string()) for own in table.split(np.array([*map(str, labels)], object))
        ]
        slices = self._fitted.recommendations(table, table, ids, top)
        return pa.concat_tables([RECOMMENDATION_SCHEMA.empty_table(), *slices]).to_pandas()

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write a folder for `pvdask.load_model`. One that holds other files needs `overwrite`."""
        save_model(self._fitted, path, overwrite)

    def _as_rows(self, X: Any) -> Any:
        """One user's dict as a data frame. It may be empty, or hold only unknown items."""
        if not isinstance(X, dict | pd.Series):
            return X
        return pd.DataFrame([{self._fitted.items[0]: np.nan} | {str(item): own for item, own in X.items()}])

    def _table_of(self, X: Any) -> Table:
        table, items = name_columns(as_table(X), self.targets, self._fitted.items), self._fitted.items
        if set(names := table.columns.names or ()).isdisjoint(items):
            raise InputError(
                f"X has the columns {name_some(names)}, and none is an item such as {items[0]!r}. "
                "Give a column for each item: pivot lines of user, item and rating first."
            )
        return self._fitted.aligned(table)


def unwrapped(model: Any) -> Any:
    """The `FittedItems` behind an `ItemsModel`. Any other model is returned as it is."""
    return model._fitted if isinstance(model, ItemsModel) else model  # noqa: SLF001
