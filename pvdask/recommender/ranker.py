"""Which unseen items a user is likely to choose and like, from that user's events alone.

The most popular items, the head, have a ridge regression each on all the others. Pairs that involve any
other item, of the tail, have a cosine similarity if they are among the tail item's nearest. An item that
nobody has had borrows its weights from the head's items that have similar attributes.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from dask.sizeof import sizeof

from pvdask._loops import ranking as loops
from pvdask.data.block import Block
from pvdask.io.serialization import saved_as
from pvdask.model_selection.entries import later_events
from pvdask.recommender.events import Feedback

RANKER, POPULAR = "ranker", "popular"
# Popularity only breaks ties, unless nothing else is known.
TIE_BREAK = 1e-6
REASONS = 3
# A reason must add this share of what the best one does.
_LEAST_REASON = 1 / 3


@saved_as("items-ranker-params")
@dataclass(frozen=True)
class RankerParams:
    # An input's ridge is alpha + dropout × its count, as dropout of inputs would make it (Steck, 2020).
    alpha: float = 135.0
    dropout: float = 1.0
    # The ridges' weights gain this multiple of a projection on the likes' leading singular vectors.
    projection: float = 0.3
    rank: float = 32.0
    # An event's strength is exp(intensity × its distance from the user's usual value) ...
    intensity: float = 0.0
    # ... times 1 + recency / 2 ** (the user's later events / half_life).
    recency: float = 0.0
    half_life: float = 10.0
    # A score is multiplied by the item's count, and by its share of users' latest events, to these powers.
    popularity: float = 0.0
    trend: float = 0.0
    # The weights of the neighbours' vote for items of the head and of the tail.
    to_head: float = 0.03
    to_tail: float = 0.03


class Lists(NamedTuple):
    """A line for each listed item, by row and rank. `fallback` marks rows of which nothing is known."""

    rows: np.ndarray
    items: np.ndarray
    ranks: np.ndarray
    scores: np.ndarray
    fallback: np.ndarray

    @classmethod
    def joined(cls, parts: Iterable["Lists"]) -> "Lists":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def take(self, lines: np.ndarray | slice) -> "Lists":
        return Lists(*(column[lines] for column in self))


@saved_as("items-new")
@dataclass(frozen=True, eq=False)
class NewItems:
    """Their weights from the ranker's inputs are `basis` times the transpose of `factors`."""

    items: np.ndarray
    factors: np.ndarray
    basis: np.ndarray
    # The mean input, in the same basis.
    usual: np.ndarray

    @classmethod
    def none(cls) -> "NewItems":
        empty = np.empty((0, 0), np.float32)
        return cls(np.empty(0, np.int32), empty, empty, np.empty(0, np.float32))

    @cached_property
    def appeal(self) -> np.ndarray:
        """Their mean scores over the users."""
        return (self.factors @ self.usual).clip(0)


@saved_as("items-ranker")
@dataclass(frozen=True, eq=False)
class Ranker:
    feedback: Feedback
    n_users: int
    # For each item: its events, those that were liked, and how much commoner they are among users' latest.
    counts: np.ndarray
    likes: np.ndarray
    lateness: np.ndarray
    # The head's items, and inputs × head in 16 bits, to be multiplied by each column's step.
    # An item has one input if feedback is implicit. Otherwise it has two: not liked, and liked.
    head: np.ndarray
    weights: np.ndarray
    steps: np.ndarray
    # Items × items.
    neighbours: Block
    params: RankerParams = RankerParams()
    new: NewItems = field(default_factory=NewItems.none)

    @classmethod
    def popular(
        cls, feedback: Feedback, n_users: int, counts: np.ndarray, likes: np.ndarray, lateness: np.ndarray
    ) -> "Ranker":
        """The popularity baseline, which gives everyone the most liked items."""
        items, values = np.empty(0, np.int32), np.empty(0, np.float32)
        neighbours, weights = Block.empty(len(counts), len(counts)), np.empty((0, 0), np.int16)
        return cls(feedback, n_users, counts, likes, lateness, items, weights, values, neighbours)

    def baseline(self) -> "Ranker":
        return self.popular(self.feedback, self.n_users, self.counts, self.likes, self.lateness)

    def tuned(self, params: RankerParams) -> "Ranker":
        return replace(self, params=params)

    @cached_property
    def for_similarity(self) -> "Ranker":
        """Trend and popularity do not make an item more similar."""
        return self.tuned(replace(self.params, trend=0.0, popularity=min(self.params.popularity, -0.3)))

    @cached_property
    def by_popularity(self) -> np.ndarray:
        order = np.lexsort((-self.counts, -self.likes))
        new = self.new.items[np.argsort(-self.new.appeal, kind="stable")]
        return np.append(order[self.counts[order] > 0], new).astype(np.int32)

    @cached_property
    def places(self) -> np.ndarray:
        """Each item's place in the head, or −1."""
        return places_of(self.head, len(self.counts))

    @property
    def head_factors(self) -> np.ndarray:
        """What each column of `weights` is multiplied by."""
        return self._links[2][self.head]

    def inputs(self, block: Block) -> np.ndarray:
        """For each entry, its row of the weights, or −1."""
        places, liked = self.places[block.indices], self.feedback.liked(block)
        if self.feedback.is_implicit:
            return np.where(liked, places, np.int32(-1))
        return np.where(places < 0, places, 2 * places + liked)

    def lists(
        self,
        block: Block,
        days: np.ndarray | None,
        seen: Block,
        count: int,
        allowed: np.ndarray | None = None,
    ) -> Lists:
        """Each row's best items, among those that its row of `seen` lacks and that are `allowed`."""
        events, priors, order = self._events(block, days), self._priors, self.by_popularity
        if allowed is not None:
            priors, order = np.where(allowed, priors, np.float32(-1)), order[allowed[order]]
        arguments = self.head, priors, order, seen.indptr, seen.indices, min(count, len(priors))
        best, scores = loops.best_unseen(events, self._links, self._new, *arguments)
        rows, places = np.nonzero(best >= 0)
        items, fallback = best[rows, places], self._is_unknown(block, events)[rows]
        scores = np.where(fallback, self.likes[items] / self.n_users, scores[rows, places])
        return Lists(rows, items, places + 1, scores, fallback)

    def reasons(
        self, block: Block, days: np.ndarray | None, rows: np.ndarray, items: np.ndarray
    ) -> np.ndarray:
        """Pairs × 3: the liked items that add most to each score, or −1."""
        events = self._events(block, days)
        _, reasons, shares = loops.explain_pairs(events, self._links, self._new, rows, items, REASONS)
        return np.where(shares >= _LEAST_REASON * shares[:, :1], reasons, -1)

    def pair_scores(
        self, block: Block, days: np.ndarray | None, rows: np.ndarray, items: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The scores, and which of them are fallbacks. An item of −1 is unknown, and scores 0."""
        events, known = self._events(block, days), np.maximum(items, 0)
        scores = loops.explain_pairs(events, self._links, self._new, rows, known, 1)[0]
        scores += self._priors[known].clip(0)
        fallback = self._is_unknown(block, events)[rows]
        scores = np.where(fallback, self.likes[known] / self.n_users, scores)
        return scores * (items >= 0), fallback | (items < 0) | (self._priors[known] < 0)

    def _events(self, block: Block, days: np.ndarray | None) -> loops.Events:
        params, strengths = self.params, np.ones(len(block.indices), np.float32)
        if params.intensity:
            strengths *= np.exp(params.intensity * self.feedback.intensities(block))
        if params.recency and days is not None and days.any():
            strengths *= 1 + params.recency * 0.5 ** (later_events(block, days) / params.half_life)
        # The ridge shares the credit among a long history's events. Neighbours' votes would pile up.
        votes = strengths * self.feedback.liked(block) / np.sqrt(block.row_counts)[block.entry_rows]
        return block.indptr, block.indices, self.inputs(block), strengths, votes.astype(np.float32)

    def _is_unknown(self, block: Block, events: loops.Events) -> np.ndarray:
        _, items, inputs, _, votes = events
        counts = (inputs >= 0) | ((votes > 0) & self._has_neighbours[items])
        return np.bincount(block.entry_rows[counts], minlength=block.n_rows) == 0

    @cached_property
    def _has_neighbours(self) -> np.ndarray:
        return self.neighbours.row_counts > 0

    @cached_property
    def _priors(self) -> np.ndarray:
        shares = (self.likes + self.counts / self.n_users) / self.n_users
        priors = np.where(self.counts > 0, TIE_BREAK * shares, -1).astype(np.float32)
        appeal = self.new.appeal / (self.new.appeal.max(initial=0) or 1)
        priors[self.new.items] = TIE_BREAK * appeal / self.n_users**2
        return priors

    @cached_property
    def _new(self) -> loops.Links:
        new = self.new
        basis = new.basis if len(new.items) else np.empty((0, 0), np.float32)
        return new.items, places_of(new.items, len(self.counts)), new.factors, basis

    @cached_property
    def _links(self) -> loops.Links:
        params, relative = self.params, np.maximum(self.counts, 1) / max(self.counts.max(), 1)
        factors = relative**params.popularity * self.lateness**params.trend
        head, tail = np.zeros(len(factors), np.float32), (factors * params.to_tail).astype(np.float32)
        head[self.head], tail[self.head] = (
            factors[self.head] * self.steps,
            factors[self.head] * params.to_head,
        )
        return self.weights, self.places, head, *self.neighbours.arrays, tail


def ranks_within(rows: np.ndarray) -> np.ndarray:
    """From 1 within each row. The rows ascend."""
    return np.arange(1, len(rows) + 1) - np.searchsorted(rows, rows)


def places_of(items: np.ndarray, n_items: int) -> np.ndarray:
    """Each item's place among these, or −1."""
    places = np.full(n_items, -1, np.int32)
    places[items] = np.arange(len(items))
    return places


sizeof.register(
    Ranker, lambda ranker: ranker.weights.nbytes + ranker.neighbours.nbytes + ranker.new.factors.nbytes
)
