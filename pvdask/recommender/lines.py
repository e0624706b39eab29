"""Predictions and recommendations as Arrow tables, which workers make."""

import math
from dataclasses import dataclass, fields
from functools import cached_property
from operator import call
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from pvdask.io.predictions import RATING_SCHEMA, RECOMMENDATION_SCHEMA, as_lines
from pvdask.io.serialization import saved_as
from pvdask.parallel import tasks
from pvdask.recommender.events import IdLoaders
from pvdask.recommender.ratings import Scale

_BETWEEN_REASONS = pa.scalar("; ", pa.large_string())
# It differs between versions of pandas.
_TEXT = pa.array([""]).to_pandas().dtype
_TYPICAL = "popular with similar users"


def load_ids(loaders: IdLoaders) -> list[tasks.Handle]:
    return tasks.submit_each("load-ids", call, zip(loaders))


@saved_as("items-listed")
@dataclass(frozen=True, eq=False)
class Listed:
    """The columns of `Lists`, with each line's prediction and the reason for it."""

    rows: np.ndarray
    items: np.ndarray
    ranks: np.ndarray
    scores: np.ndarray
    fallback: np.ndarray
    predictions: np.ndarray
    # Lines × 3: the user's items that speak for this one, or −1.
    reasons: np.ndarray
    # See `Repeats.purchases`.
    times: np.ndarray
    days_ago: np.ndarray
    # Whether the list follows from the user's attributes.
    is_typical: np.ndarray

    @classmethod
    def joined(cls, parts: list["Listed"]) -> "Listed":
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))


@dataclass(frozen=True, eq=False)
class LineFormat:
    """The parts of a model that are needed to format its predictions as lines."""

    # These are large strings, which pandas takes without a copy.
    items: pa.Array
    titles: pa.Array
    # Implicit feedback has no scale, and no intervals.
    scale: Scale | None
    # What to add to a prediction for its interval.
    interval: tuple[float, float]

    def ratings(
        self, users: pa.Array, items: pa.Array, predictions: np.ndarray, fallback: np.ndarray
    ) -> pa.Table:
        """`users` and `items` are ids."""
        return as_lines({"row": users, "target": items} | self._columns(predictions, fallback), RATING_SCHEMA)

    def recommendations(self, users: pa.Array, listed: Listed) -> pa.Table:
        """`users` has the id of each line's."""
        return as_lines(self._listed(users, listed), RECOMMENDATION_SCHEMA)

    def frame(self, users: np.ndarray, listed: Listed) -> pd.DataFrame:
        """`recommendations`, built directly, since Arrow's conversion is slower."""
        columns = self._listed(pa.array(users, pa.large_string()), listed)
        arrays = {
            name: columns.get(name, np.full(len(users), np.nan)) for name in RECOMMENDATION_SCHEMA.names
        }
        texts = {
            name: pd.array(array, _TEXT) for name, array in arrays.items() if isinstance(array, pa.Array)
        }
        return pd.DataFrame(arrays | texts, copy=False)

    def because(self, listed: Listed) -> pa.Array:
        given = listed.reasons >= 0
        offsets = np.append(0, np.cumsum(given.sum(axis=1))).astype(np.int32)
        names = self._names.take(pa.array(listed.reasons[given]))
        by_line = pa.ListArray.from_arrays(offsets, names, mask=pa.array(~given[:, 0]))
        texts = pc.binary_join(by_line, _BETWEEN_REASONS)
        if (is_told := (listed.times != 0) | listed.is_typical).any():
            told = map(_told, listed.times[is_told].tolist(), listed.days_ago[is_told].tolist())
            texts = pc.replace_with_mask(texts, pa.array(is_told), pa.array(list(told), pa.large_string()))
        return texts

    def _listed(self, users: pa.Array, listed: Listed) -> dict[str, Any]:
        items = pa.array(listed.items)
        return {
            "row": users,
            "target": self.items.take(items),
            **self._columns(listed.predictions, listed.fallback),
            "rank": listed.ranks,
            "title": self.titles.take(items),
            "score": listed.scores.astype(float),
            "because": self.because(listed),
        }

    @cached_property
    def _names(self) -> pa.Array:
        return pc.coalesce(self.titles, self.items)

    def _columns(self, predictions: np.ndarray, fallback: np.ndarray) -> dict[str, np.ndarray]:
        ends = {}
        if self.scale:
            ends = {
                name: (predictions + end).clip(self.scale.low, self.scale.high)
                for name, end in zip(("lower", "upper"), self.interval, strict=True)
            }
        return {"prediction": predictions.astype(float), **ends, "fallback": fallback}


def _told(times: float, days_ago: float) -> str:
    """A reason other than the user's other items."""
    if not times:
        return _TYPICAL
    bought = (
        "had before" if math.isnan(times) else "bought once" if times == 1 else f"bought {times:.0f} times"
    )
    if math.isnan(days_ago):
        return bought
    when = f"{days_ago:.0f} day{'s' * (days_ago > 1)} ago" if days_ago else "today"
    return f"{bought}, {'last ' * (times != 1)}{when}"
