"""The model that `--target all` writes."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from pvdask.base import save_model
from pvdask.data.block import Block
from pvdask.data.table import Columns, Table
from pvdask.exceptions import InputError, name_some
from pvdask.io.inputs import as_table
from pvdask.io.serialization import saved_as
from pvdask.recommender.predictor import UNKNOWN, Predictor
from pvdask.recommender.ranking import best_items, prediction_matrix
from pvdask.workflow.items.files import RECOMMENDATION_SCHEMA, prediction_lines
from pvdask.workflow.probe import positions


@saved_as("items-model")
@dataclass(frozen=True, eq=False)
class ItemsModel:
    """Predicts any item for any user, from that user's ratings alone.

    X has a row for each user and a column for each item, named by its id, with gaps for what is unrated.
    One user may be a dict from item to rating.
    """

    _predictor: Predictor
    _items: tuple[str, ...]
    _titles: tuple[str | None, ...]
    # What to add to a prediction for its interval.
    _interval: tuple[float, float]
    # How the training data was read.
    _reading: dict[str, Any]

    @property
    def targets(self) -> list[str]:
        """The items of which it has learnt."""
        return [self._items[place] for place in np.flatnonzero(self._predictor.item_counts)]

    def predict(self, X: Any, items: Iterable[Any] | None = None) -> np.ndarray:
        """Rows × items, which are by default the `targets`. An unknown item gets the user's usual rating."""
        items = self.targets if items is None else [items] if isinstance(items, str | Integral) else items
        places = positions([str(item) for item in items], self._items)
        table, strange = self._table_of(self._as_rows(X)), places == UNKNOWN
        predictions = prediction_matrix(self._predictor, table, places)
        if strange.any():
            rows = np.arange(table.n_rows)
            usual, _ = self._predict_pairs(table, rows, np.full_like(rows, UNKNOWN))
            predictions[:, strange] = usual[:, None]
        return predictions

    def recommend(self, X: Any, top: int = 10) -> pd.DataFrame:
        """Each row's best unrated items, as in recommendations.parquet. `row` is a data frame's label."""
        if not isinstance(top, Integral) or top < 1:
            raise InputError(f"top is {top!r}. It must be a whole number, at least 1.")
        X = self._as_rows(X)
        table = self._table_of(X).persist()
        labels = X.index if isinstance(X, pd.DataFrame) else range(table.n_rows)
        slices = self._recommendations(table, table, np.array([str(label) for label in labels], object), top)
        return pa.concat_tables([RECOMMENDATION_SCHEMA.empty_table(), *slices]).to_pandas()

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        save_model(self, path, overwrite)

    def _as_rows(self, X: Any) -> Any:
        """One user's dict as a data frame. It may be empty, or hold only unknown items."""
        if not isinstance(X, dict | pd.Series):
            return X
        return pd.DataFrame([{self._items[0]: np.nan} | {str(item): rating for item, rating in X.items()}])

    def _table_of(self, X: Any) -> Table:
        table = as_table(X)
        names = table.columns.names
        if names is None:
            names = next(
                (own for own in (tuple(self.targets), self._items) if len(own) == table.n_columns), None
            )
            if names is None:
                raise InputError(
                    f"X has {table.n_columns} unnamed columns. Give one for each of the model's "
                    f"{len(self.targets)} targets, or a data frame whose columns are items' ids."
                )
        elif set(names).isdisjoint(self._items):
            raise InputError(
                f"X has the columns {name_some(names)}, and none is an item such as {self._items[0]!r}. "
                "Give a column for each item: pivot lines of user, item and rating first."
            )
        return self._aligned(Table(table.parts, replace(table.columns, names=tuple(names))))

    def _aligned(self, table: Table) -> Table:
        """With the model's items as its columns. Any others are dropped."""
        numbers = positions(table.columns.names or (), self._items)
        if texts := [table.columns.name(p) for p in table.columns.categories if numbers[p] != UNKNOWN]:
            raise InputError(
                f"The ratings of {name_some(texts)} hold text. Give numbers, and gaps for the rest."
            )
        count = len(self._items)
        return table.then(partial(Block.renumber, numbers=numbers, n_columns=count), Columns(count))

    def _predict_pairs(
        self, table: Table, rows: np.ndarray, items: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Predictions, and which of them are fallbacks."""
        scores = self._predictor.pair_scores(table, rows, items)
        return self._predictor.scale.restore(scores.blended(self._predictor.weights)), scores.fallback

    def _lines(
        self, users: np.ndarray, items: np.ndarray, predictions: np.ndarray, fallback: np.ndarray
    ) -> Iterator[pa.Table]:
        return prediction_lines(users, items, self._columns(predictions, fallback))

    def _recommendations(self, table: Table, seen: Table, users: np.ndarray, top: int) -> Iterator[pa.Table]:
        ids, items, titles = (pa.array(own, pa.string()) for own in (users, self._items, self._titles))
        for ranked in best_items(self._predictor, table, seen, top):
            about = {"row": ids.take(ranked.rows), "target": items.take(ranked.items)}
            place = {"rank": ranked.ranks, "title": titles.take(ranked.items)}
            columns = about | self._columns(ranked.predictions, ranked.fallback) | place
            yield pa.table(columns, schema=RECOMMENDATION_SCHEMA)

    def _columns(self, predictions: np.ndarray, fallback: np.ndarray) -> dict[str, np.ndarray]:
        scale = self._predictor.scale
        lower, upper = (np.clip(predictions + end, scale.low, scale.high) for end in self._interval)
        return {"prediction": predictions, "lower": lower, "upper": upper, "fallback": fallback}
