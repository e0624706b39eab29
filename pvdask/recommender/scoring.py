"""Predictions of pairs whose ratings may be known: a few on the driver, or a whole holdout on the workers."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from dask.sizeof import sizeof

from pvdask.data.block import Block
from pvdask.data.table import Table
from pvdask.model_selection.held_out import HeldOut
from pvdask.model_selection.metrics import Scorer
from pvdask.parallel import tasks
from pvdask.recommender.lines import IdLoaders, LineFormat, load_ids
from pvdask.recommender.predictor import Predictor, Scores

# A larger holdout is scored on an even sample. Its RMSE then has a standard error of about 0.2%.
_MOST_SCORED = 200_000


@dataclass(frozen=True, eq=False)
class RatedPairs:
    """A rating is NaN where it is not known."""

    rows: np.ndarray
    items: np.ndarray
    ratings: np.ndarray

    @classmethod
    def of(cls, entries: Block) -> "RatedPairs":
        return cls(entries.entry_rows, entries.indices.astype(np.int64), entries.values.astype(float))

    @classmethod
    def collect(cls, table: Table) -> "RatedPairs":
        """For a table of few entries. Unlike its blocks, their pairs hold nothing for an empty row."""
        parts = table.map("collect-pairs", cls.of)
        rows = [part.rows + first for part, first in zip(parts, table.offsets, strict=False)]
        items, ratings = [part.items for part in parts], [part.ratings for part in parts]
        return cls(np.concatenate(rows), np.concatenate(items), np.concatenate(ratings))

    def take(self, chosen: np.ndarray) -> "RatedPairs":
        return RatedPairs(self.rows[chosen], self.items[chosen], self.ratings[chosen])


@dataclass(frozen=True, eq=False)
class Predicted:
    """Some pairs' ratings, beside every model's predictions of them."""

    ratings: np.ndarray
    by_model: dict[str, np.ndarray]
    chosen: str
    fallback: np.ndarray
    observed: np.ndarray

    @classmethod
    def of(cls, predictor: Predictor, scores: Scores, ratings: np.ndarray) -> "Predicted":
        return cls(ratings, scores.predictions(predictor), predictor.chosen, scores.fallback, scores.observed)

    @property
    def predictions(self) -> np.ndarray:
        return self.by_model[self.chosen]

    def take(self, pairs: slice | np.ndarray) -> "Predicted":
        by_model = {name: own[pairs] for name, own in self.by_model.items()}
        return Predicted(
            self.ratings[pairs], by_model, self.chosen, self.fallback[pairs], self.observed[pairs]
        )

    def held_out(self) -> HeldOut:
        rated = self.take(~np.isnan(self.ratings))
        outputs = {name: own[:, None] for name, own in rated.by_model.items()}
        return HeldOut(outputs, self.chosen, Scorer.unweighted(rated.ratings[:, None]), rated.observed)


sizeof.register(Predicted, lambda own: (len(own.by_model) + 2) * own.ratings.nbytes)


@dataclass(frozen=True, eq=False)
class Holdout:
    """Hidden ratings and their predictions, block by block on the workers."""

    hidden: Table
    predicted: list[tasks.Handle]
    # All that the driver sees of them.
    sample: Predicted
    count: int
    fallbacks: int

    @classmethod
    def of(cls, predictor: Predictor, known: Table, hidden: Table) -> "Holdout":
        """The two tables are cut alike."""
        predicted = known.submit(
            "predict-holdout", _predict, tasks.broadcast(predictor), each=hidden.handles()
        )
        counts, fallbacks = np.transpose(tasks.run_each("score-holdout", _count, zip(predicted)))
        step = -(-int(counts.sum()) // _MOST_SCORED)
        samples = (slice(-int(before) % step, None, step) for before in np.cumsum(counts) - counts)
        parts = tasks.run_each("sample-holdout", Predicted.take, zip(predicted, samples, strict=True))
        return cls(hidden, predicted, _joined(parts), int(counts.sum()), int(fallbacks.sum()))

    def lines(self, ids: IdLoaders, form: LineFormat) -> Iterator[pa.Table]:
        shared, blocks = tasks.broadcast(form), (self.hidden.handles(), self.predicted, load_ids(ids))
        return tasks.stream("write-holdout", _lines, ((*own, shared) for own in zip(*blocks, strict=True)))


def count_entries(table: Table) -> int:
    return int(table.reduce("count-entries", _entries))


def _entries(block: Block) -> int:
    return len(block.values)


def _predict(known: Block, hidden: Block, predictor: Predictor) -> Predicted:
    pairs = RatedPairs.of(hidden)
    return Predicted.of(predictor, predictor.block_scores(known, pairs.rows, pairs.items), pairs.ratings)


def _count(predicted: Predicted) -> tuple[int, int]:
    return len(predicted.ratings), int(predicted.fallback.sum())


def _joined(parts: list[Predicted]) -> Predicted:
    return Predicted(
        np.concatenate([part.ratings for part in parts]),
        {name: np.concatenate([part.by_model[name] for part in parts]) for name in parts[0].by_model},
        parts[0].chosen,
        np.concatenate([part.fallback for part in parts]),
        np.concatenate([part.observed for part in parts]),
    )


def _lines(hidden: Block, predicted: Predicted, ids: pa.Array, form: LineFormat) -> pa.Table:
    users, items = ids.take(hidden.entry_rows), form.items.take(hidden.indices)
    return form.ratings(users, items, predicted.predictions, predicted.fallback)
