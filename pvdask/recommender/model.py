"""The model of every item: its parts, its catalogue, and its predictions of pairs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
from dask.sizeof import sizeof

from pvdask.data.block import Block
from pvdask.data.log import merged_with_days
from pvdask.data.table import Table
from pvdask.exceptions import InputError, name_some, warn
from pvdask.io.serialization import saved_as
from pvdask.parallel import tasks
from pvdask.recommender.attributes import Attributes
from pvdask.recommender.catalogue import Catalogue
from pvdask.recommender.cold_start import ItemRidge, UserRidge
from pvdask.recommender.drift import RatingDrift
from pvdask.recommender.events import Dates, Events, days_of
from pvdask.recommender.histories import Histories
from pvdask.recommender.lines import LineFormat
from pvdask.recommender.list_scores import Lister
from pvdask.recommender.predictor import UNKNOWN, Predictor, pairs_by_block
from pvdask.recommender.ranker import RANKER, Lists, Ranker
from pvdask.recommender.ranking import RATING, SCORE, highest_rated
from pvdask.recommender.ratings import with_values
from pvdask.recommender.repeats import Repeats
from pvdask.recommender.scoring import Predicted

SLICE_LINES = 2**19


@saved_as("items-model")
@dataclass(frozen=True, eq=False)
class FittedItems:
    # Implicit feedback has no ratings to predict.
    predictor: Predictor | None
    items: tuple[str, ...]
    titles: tuple[str | None, ...]
    # What to add to a prediction for its interval.
    interval: tuple[float, float]
    # How the training data was read.
    reading: dict[str, Any]
    # Without one, lists are ordered by predicted rating.
    ranker: Ranker | None = None
    drift: RatingDrift | None = None
    # Without it, lists leave out what the user has had.
    repeats: Repeats | None = None
    item_ridge: ItemRidge | None = None
    user_ridge: UserRidge | None = None

    @property
    def counts(self) -> np.ndarray:
        """Each item's events in training."""
        return self.predictor.item_counts if self.predictor else self._ranker.counts

    @property
    def targets(self) -> list[str]:
        return [self.items[place] for place in np.flatnonzero(self.counts)]

    @property
    def liked_value(self) -> float:
        """What stands in for the value of an event that has none."""
        return self.predictor.scale.high if self.predictor else self._ranker.feedback.highest

    @property
    def reads_logs(self) -> bool:
        """Whether it takes a user's events one by one."""
        return bool(self.repeats and self.repeats.from_log)

    @property
    def today(self) -> float | None:
        """If it reads logs, the day of the latest event that it has learnt, or 0 without dates."""
        return self.repeats.today if self.repeats and self.reads_logs else None

    def column(self, role: str) -> str | None:
        """The name that the training events had for their users, say."""
        return self.reading.get(f"{role}_column")

    def as_of(self, day: float) -> "FittedItems":
        """With ages counted from this day, unless it is 0."""
        if not (self.repeats and self.repeats.today and day):
            return self
        return replace(self, repeats=replace(self.repeats, today=day))

    def with_items(self, attributes: Attributes, seed: int = 0) -> "FittedItems":
        """With their titles, and able to list those of them that nobody has had."""
        ids, titles = np.array(attributes.frame.index, object), attributes.titles
        places = Catalogue(self.items, ()).places(ids)
        named = dict(zip(places.tolist(), map(titles.get, ids), strict=True))
        model = replace(self, titles=tuple(named.get(j) or title for j, title in enumerate(self.titles)))
        if self.ranker is None:
            return model
        ridge, ranker = self.item_ridge, self.ranker
        if ridge is None and (fitted := ItemRidge.fit(ranker, self.items, attributes, seed)):
            ridge, ranker = fitted
        is_new = np.append(ranker.counts, 0)[places] == 0
        if not is_new.any():
            return replace(model, ranker=ranker, item_ridge=ridge)
        if ridge is None:
            warn(
                f"The items {name_some(ids[is_new])} cannot be listed: nobody has had them, and the model "
                "knows no attributes that differ among the other items. Give those of all the items."
            )
            return model
        ridge.ridge.check_columns(attributes.frame, "items")
        added = ids[places == UNKNOWN]
        places[places == UNKNOWN] = len(self.items) + np.arange(len(added))
        items = (*self.items, *added)
        ranker = ridge.added(ranker, len(items), places[is_new], attributes.frame[is_new])
        titled = (*model.titles, *map(titles.get, added))
        return replace(self, items=items, titles=titled, ranker=ranker, item_ridge=ridge)

    @property
    def _ranker(self) -> Ranker:
        assert self.ranker is not None
        return self.ranker

    @cached_property
    def catalogue(self) -> Catalogue:
        return Catalogue(self.items, self.titles)

    @cached_property
    def line_format(self) -> LineFormat:
        items, titles = (pa.array(texts, pa.large_string()) for texts in (self.items, self.titles))
        return LineFormat(items, titles, self.predictor.scale if self.predictor else None, self.interval)

    def aligned(self, events: Events) -> Events:
        """With the model's items as columns. For a model of ratings, a mere event counts as a top rating."""
        events = events if self.reads_logs else events.merged()
        table, dates = (
            one and self.catalogue.aligned(one, events.is_log) for one in (events.table, events.dates)
        )
        assert table is not None
        if events.is_implicit and self.predictor:
            table = table.then(partial(_all_at, value=self.liked_value))
        return Events(table, events.ids, dates, self.predictor is None, self.reads_logs)

    def events_of(self, users: Histories | Events) -> Events:
        """Of users who already have the model's items as columns."""
        return users.events(self.items, is_log=self.reads_logs) if isinstance(users, Histories) else users

    def check_scale(self, low: float, high: float) -> None:
        """Warn of ratings that lie well outside those of training."""
        if self.predictor and (scale := self.predictor.scale):
            margin = (scale.high - scale.low) / 5
            if low < scale.low - margin or high > scale.high + margin:
                warn(
                    f"These ratings run from {low:g} to {high:g}, and the model's from {scale.low:g} to "
                    f"{scale.high:g}. Put them on its scale, and leave out what is unrated."
                )

    def for_pairs(self) -> "FittedItems":
        """A copy with only what `predict_block` needs, which is cheap to send to workers."""
        ranker = None if self.predictor else self.ranker
        return replace(self, items=(), titles=(), ranker=ranker, item_ridge=None, user_ridge=None)

    def predict_block(
        self, block: Block, dates: Dates, rows: np.ndarray, items: np.ndarray, days: np.ndarray | None = None
    ) -> Predicted:
        """The rows ascend. A pair's day is the one given, unless that is 0, or else the one in `dates`."""
        if self.predictor is None:
            score = (
                partial(self.repeats.pair_scores, self._ranker) if self.repeats else self._ranker.pair_scores
            )
            scores, fallback = score(block, days_of(block, dates), rows, items)
            return Predicted.unrated({RANKER: scores.astype(float)}, RANKER, fallback, block.row_counts[rows])
        found, shifts = self.predictor.block_scores(block, rows, items), None
        if self.drift and dates:
            dated = dates()
            stored = dated.values_at(rows, items).astype(float)
            days = stored if days is None else np.where(days != 0, days, stored)
            items = np.where(items < len(self.predictor.item_counts), items, UNKNOWN)
            shifts = self.drift.features(self.predictor, block, dated, rows, items, days) @ self.drift.weights
        predictions = found.predictions(self.predictor, shifts)
        return Predicted.unrated(predictions, self.predictor.chosen, found.fallback, found.observed)

    def predict_pairs(
        self, events: Events, rows: np.ndarray, items: np.ndarray, days: np.ndarray | None = None
    ) -> Predicted:
        """Predict pairs from `aligned` events. A row or an item may be UNKNOWN."""
        unknown, by_block = pairs_by_block(events.table, rows)
        nobody = Block.empty(1, len(self.items))
        parts = [
            self.predict_block(
                nobody, (lambda: nobody) if events.dates else None, 0 * unknown, items[unknown]
            )
        ]
        asked = Table(tuple(events.table.parts[number] for number in by_block), events.table.columns)
        offsets, dates = events.table.offsets, events.date_loaders
        each = [
            (
                dates[number],
                rows[pairs] - offsets[number],
                items[pairs],
                None if days is None else days[pairs],
            )
            for number, pairs in by_block.items()
        ]
        parts += asked.map("predict-pairs", _predict, tasks.broadcast(self.for_pairs()), each=each)
        return Predicted.joined(parts).take(np.argsort(np.concatenate([unknown, *by_block.values()])))

    def lines(self, users: np.ndarray, items: np.ndarray, predicted: Predicted) -> Iterator[pa.Table]:
        """The output lines of pairs that the driver holds, given by their ids."""
        for start in range(0, len(users), SLICE_LINES):
            span = slice(start, start + SLICE_LINES)
            ids = pa.array(users[span]), pa.array(items[span])
            yield self.line_format.ratings(*ids, predicted.predictions[span], predicted.fallback[span])

    @property
    def ranked_by(self) -> str:
        return RANKER if self.ranker else RATING

    def ranking_by(self, order: str) -> "FittedItems":
        if order not in (SCORE, RATING):
            raise InputError(f"rank_by is {order!r}. Give {SCORE!r} or {RATING!r}.")
        if order == RATING and self.predictor is None:
            raise InputError(
                "The model was fitted on implicit feedback, and has no ratings to rank by.",
                "Leave out rank_by.",
                "Drop --rank-by.",
            )
        return (
            self
            if order == SCORE or self.ranker is None
            else replace(self, ranker=None, repeats=None, user_ridge=None)
        )

    @property
    def lister(self) -> Callable[..., Lists]:
        """A `Lister`, which also takes the items that are allowed."""
        if self.ranked_by == RATING and self.predictor:
            return partial(highest_rated, self.predictor)
        return (
            partial(self.repeats.lists, self._ranker) if self.repeats else partial(_new_items, self._ranker)
        )

    def lister_among(self, items: tuple[str, ...]) -> Lister:
        """For blocks that have these items as their columns, some of which may be new to the model."""
        places = self.catalogue.places(items)
        return partial(_lists_among, self.lister, places, len(self.items))


sizeof.register(FittedItems, lambda model: sizeof(model.ranker))


def _all_at(block: Block, value: float) -> Block:
    return with_values(block, np.full(len(block.values), value))


def _new_items(
    ranker: Ranker, log: Block, days: np.ndarray | None, seen: Block, count: int, allowed: Any = None
) -> Lists:
    block, days = merged_with_days(log, days)
    return ranker.lists(block, days, seen if seen is log else block.united(seen), count, allowed)


def _lists_among(
    lister: Lister, places: np.ndarray, n_items: int, block: Block, days: Any, seen: Block, count: int
) -> Lists:
    columns = np.full(n_items, UNKNOWN)
    columns[places[places != UNKNOWN]] = np.flatnonzero(places != UNKNOWN)
    days = None if days is None else replace(block, values=days).renumber(places, n_items).values
    lists = lister(block.renumber(places, n_items), days, seen.renumber(places, n_items), count)
    lists = lists._replace(items=columns[lists.items])
    return lists.take(lists.items != UNKNOWN)


def _predict(block: Block, pairs: tuple[Any, ...], model: FittedItems) -> Predicted:
    return model.predict_block(block, *pairs)
