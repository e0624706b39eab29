"""Predictions and recommendations as Arrow tables, which workers make and the driver only writes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import call

import numpy as np
import pyarrow as pa

from pvdask.io.predictions import RATING_SCHEMA, RECOMMENDATION_SCHEMA, as_lines
from pvdask.parallel import tasks
from pvdask.recommender.ratings import Scale

# For each block of a table, a function that gives its users' ids on any worker.
IdLoaders = Sequence[Callable[[], pa.Array]]


def load_ids(loaders: IdLoaders) -> list[tasks.Handle]:
    return tasks.submit_each("load-ids", call, zip(loaders))


@dataclass(frozen=True, eq=False)
class LineFormat:
    """The little of a model that it takes to make lines of its predictions."""

    items: pa.Array
    titles: pa.Array
    scale: Scale
    # What to add to a prediction for its interval.
    interval: tuple[float, float]

    def ratings(
        self, users: pa.Array, items: pa.Array, predictions: np.ndarray, fallback: np.ndarray
    ) -> pa.Table:
        """`users` and `items` are ids."""
        return as_lines({"row": users, "target": items} | self._columns(predictions, fallback), RATING_SCHEMA)

    def recommendations(
        self,
        users: pa.Array,
        items: np.ndarray,
        ranks: np.ndarray,
        predictions: np.ndarray,
        fallback: np.ndarray,
    ) -> pa.Table:
        """`items` are positions in the model."""
        about = {
            "row": users,
            "target": self.items.take(items),
            "rank": ranks,
            "title": self.titles.take(items),
        }
        return as_lines(about | self._columns(predictions, fallback), RECOMMENDATION_SCHEMA)

    def _columns(self, predictions: np.ndarray, fallback: np.ndarray) -> dict[str, np.ndarray]:
        lower, upper = (np.clip(predictions + end, self.scale.low, self.scale.high) for end in self.interval)
        return {"prediction": predictions, "lower": lower, "upper": upper, "fallback": fallback}
