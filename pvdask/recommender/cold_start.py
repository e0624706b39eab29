"""Items that nobody has had, and users who have had nothing, from their attributes."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pyarrow as pa

from pvdask.data.block import Block
from pvdask.io.serialization import saved_as
from pvdask.parallel import tasks
from pvdask.recommender.attribute_ridge import MOST_CENTRES, AttributeRidge
from pvdask.recommender.attributes import Attributes
from pvdask.recommender.events import Events, Feedback
from pvdask.recommender.lines import load_ids
from pvdask.recommender.predictor import UNKNOWN
from pvdask.recommender.ranker import Lists, NewItems, Ranker, places_of
from pvdask.recommender.ranking import highest_unseen
from pvdask.recommender.ridges import batches

# The ridges give an item no weight from itself, but liking it does speak for a new one that is like it.
_OWN_WEIGHT = 0.3
# A list needs the few items that are much like one, such as a sequel, which the best ridge overall blurs.
_RIDGE_SHARE = 1 / 3
_NEIGHBOURS = 20
_FEWEST_ROWS, _ROWS_AT_ONCE, _CELLS_AT_ONCE = 3, 2048, 2**24


@saved_as("items-by-attributes")
@dataclass(frozen=True, eq=False)
class ItemRidge:
    """From an item's attributes to the ranker's weights for it."""

    ridge: AttributeRidge
    # The item at each of its centres.
    items: np.ndarray
    # Items × items: for each of the tail, its nearest in the head by their attributes.
    nearest: Block

    @classmethod
    def fit(
        cls, ranker: Ranker, ids: tuple[str, ...], attributes: Attributes, seed: int
    ) -> "tuple[ItemRidge, Ranker] | None":
        """Also the ranker, ready for new items. None if the head's attributes say nothing."""
        rows = attributes.rows_of(ids)
        if len(places := np.flatnonzero(rows[ranker.head] != UNKNOWN)) < _FEWEST_ROWS:
            return None
        likes, items = ranker.likes[ranker.head], ranker.head[places]
        others = [] if ranker.feedback.is_implicit else [ranker.counts[ranker.head] - likes]
        inputs = np.ravel([*others, likes], "F") / ranker.n_users
        # An error in a weight counts as often as users have its input.
        scales = np.sqrt(inputs + 5 / ranker.n_users).astype(np.float32)
        weights = tasks.submit("list-weights", _weights, tasks.broadcast(ranker), places, scales)
        frame = attributes.frame.iloc[rows[items]]
        if not (fitted := AttributeRidge.fit(frame, ranker.likes[items], weights, seed, _RIDGE_SHARE)):
            return None
        ridge, basis = fitted[0], fitted[1] / scales[:, None]
        usual = (inputs @ basis).astype(np.float32)
        new = NewItems(np.empty(0, np.int32), np.empty((0, len(usual)), np.float32), basis, usual)
        model = cls(ridge, items, Block.empty(len(ids), len(ids)))
        if len(tail := np.flatnonzero((rows != UNKNOWN) & (ranker.places < 0) & (ranker.counts > 0))):
            model = replace(
                model, nearest=model.described(tail, attributes.frame.iloc[rows[tail]], len(ids))[1]
            )
        return model, replace(ranker, new=new)

    def described(self, items: np.ndarray, frame: pd.DataFrame, n_items: int) -> tuple[np.ndarray, Block]:
        """These items' factors, and items × items with their similarities to their nearest in the head."""
        shared = tasks.broadcast(replace(self, nearest=Block.empty(0, 0)))
        calls = ((shared, frame.iloc[rows]) for rows in batches(len(items), _ROWS_AT_ONCE))
        parts = tasks.run_each("describe-items", _describe, calls)
        factors, nearest, similarities = map(np.concatenate, zip(*parts, strict=True))
        links = items.repeat(nearest.shape[1]), nearest.ravel(), similarities.ravel()
        return factors, Block.empty(n_items, n_items).with_entries(*links)

    def added(self, ranker: Ranker, n_items: int, items: np.ndarray, frame: pd.DataFrame) -> Ranker:
        """With these items, which nobody has had, in a catalogue that may have grown.

        Each also votes for its nearest in the head, so that it can be in a history.
        """
        factors, nearest = self.described(items, frame, n_items)
        old = ranker.neighbours.keep(~np.isin(ranker.neighbours.entry_rows, items))
        kept, more = ~np.isin(ranker.new.items, items), (0, n_items - len(ranker.counts))
        new = replace(
            ranker.new,
            items=np.append(ranker.new.items[kept], items).astype(np.int32),
            factors=np.vstack([ranker.new.factors[kept], factors]),
        )
        return replace(
            ranker,
            counts=np.pad(ranker.counts, more),
            likes=np.pad(ranker.likes, more),
            lateness=np.pad(ranker.lateness, more, constant_values=1),
            neighbours=nearest.with_entries(old.entry_rows, old.indices, old.values),
            new=new,
        )


def _weights(ranker: Ranker, places: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """These items of the head × the inputs, each times its scale."""
    factors, width = ranker.head_factors[places], len(ranker.weights) // len(ranker.head)
    weights = ranker.weights[:, places].T * factors[:, None]
    weights[np.arange(len(places)), width * places + width - 1] = _OWN_WEIGHT * factors / ranker.steps[places]
    return weights * scales


def _describe(model: ItemRidge, frame: pd.DataFrame) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows' factors, their nearest items, and the similarities to those."""
    (factors, cosines), count = model.ridge.predict(frame), min(_NEIGHBOURS, len(model.items))
    nearest = np.argpartition(-cosines, count - 1)[:, :count]
    return (
        model.ridge.mean + factors,
        model.items[nearest],
        np.take_along_axis(cosines, nearest, axis=1).clip(0),
    )


@saved_as("users-by-attributes")
@dataclass(frozen=True, eq=False)
class UserRidge:
    """From a user's attributes to how much likelier than others they are to like each item of the head."""

    ridge: AttributeRidge
    basis: np.ndarray

    @classmethod
    def fit(cls, ranker: Ranker, events: Events, attributes: Attributes, seed: int) -> "UserRidge | None":
        """None if the attributes of the users who have events say nothing."""
        table, stride = events.table, -(-min(events.table.n_rows, len(attributes.frame)) // MOST_CENTRES)
        shared = tasks.broadcast((attributes, ranker.feedback, ranker.places, len(ranker.head), stride or 1))
        blocks = zip(table.handles(), load_ids(events.ids), strict=True)
        parts = tasks.run_each("pick-users", _described_users, ((*call, shared) for call in blocks))
        rows = np.concatenate([rows for rows, _ in parts])[:MOST_CENTRES]
        if len(rows) < _FEWEST_ROWS:
            return None
        likes = Block.stack([likes for _, likes in parts]).take(np.arange(len(rows)))
        outputs = tasks.submit("list-likes", Block.to_dense, likes, 0.0)
        fitted = AttributeRidge.fit(attributes.frame.iloc[rows], likes.row_counts, outputs, seed)
        return cls(*fitted) if fitted else None

    def lists(
        self, ranker: Ranker, frame: pd.DataFrame, seen: Block, count: int, allowed: np.ndarray | None
    ) -> Lists:
        """`Ranker.lists` for the frame's rows. A score is the share of such users who like the item."""
        items = ranker.by_popularity
        items = items if allowed is None else items[allowed[items]]
        is_near = np.arange(len(items)) < len(ranker.head) + count + seen.row_counts.max(initial=0)
        items = items[is_near | (ranker.counts[items] == 0)]
        places, seen = ranker.places[items], seen.renumber(places_of(items, seen.n_columns), len(items))
        basis, shares = self.basis[places] * (places >= 0)[:, None], ranker.likes[items] / ranker.n_users
        new, is_new = ranker.new, np.isin(items, ranker.new.items)
        if is_new.any():
            # A new item gets the ranker's score for a history of such users' mean likes.
            width, factors = (
                len(new.basis) // len(ranker.head),
                new.factors[places_of(new.items, len(ranker.counts))[items[is_new]]],
            )
            basis[is_new] = factors @ (new.basis[width - 1 :: width].T @ self.basis)
            shares[is_new] = factors @ new.usual
        parts = []
        for run in batches(len(frame), min(_ROWS_AT_ONCE, _CELLS_AT_ONCE // len(items) + 1)):
            scores = self.ridge.predict(frame.iloc[run])[0] @ basis.T + shares
            rows, best, ranks = highest_unseen(scores, seen.take(run), min(count, len(items)))
            parts.append(Lists(run[rows], items[best], ranks, scores[rows, best], np.zeros(len(rows), bool)))
        return Lists.joined(parts)


def _described_users(
    block: Block, ids: pa.Array, shared: tuple[Attributes, Feedback, np.ndarray, int, int]
) -> tuple[np.ndarray, Block]:
    """A sample of the users who have attributes and events: their rows there, and their likes in the head."""
    attributes, feedback, places, size, stride = shared
    rows = attributes.rows_of(ids.to_pylist())
    users = np.flatnonzero((rows != UNKNOWN) & (rows % stride == 0) & (block.row_counts > 0))
    likes = (block := block.take(users)).keep(feedback.liked(block)).renumber(places, size)
    return rows[users], replace(likes, values=np.ones(len(likes.values), np.float32))
