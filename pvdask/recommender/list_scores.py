"""How well lists foresee the held-out events that users liked: nDCG, recall and coverage."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pvdask.data.block import Block
from pvdask.data.table import Table
from pvdask.parallel import tasks
from pvdask.recommender.events import Dates, Events, Feedback, days_of
from pvdask.recommender.ranker import Lists

NDCG, RECALL, COVERAGE = "ndcg", "recall", "coverage"
LIST_METRICS = (NDCG, RECALL)
# With this many users, nDCG has a standard error of about 0.002.
_MOST_USERS = 20_000

# From users' events, their days, the items to leave out and the lists' length.
Lister = Callable[[Block, np.ndarray | None, Block, int], Lists]


@dataclass(frozen=True, eq=False)
class Judged:
    """Users who liked something that was held out: their other events, and those likes."""

    known: Block
    days: np.ndarray | None
    relevant: Block

    @classmethod
    def joined(cls, parts: list["Judged"]) -> "Judged":
        days = [part.days for part in parts if part.days is not None]
        known, relevant = [part.known for part in parts], [part.relevant for part in parts]
        return cls(Block.stack(known), np.concatenate(days) if days else None, Block.stack(relevant))

    def scores(self, lists: Lists, count: int) -> np.ndarray:
        """Each user's nDCG and recall, as 2 × users."""
        hits, n_rows = self.relevant.values_at(lists.rows, lists.items), self.known.n_rows
        discounts, wanted = 1 / np.log2(np.arange(count) + 2), self.relevant.row_counts
        ideal = np.cumsum(discounts)[np.minimum(wanted, count) - 1]
        gains = np.bincount(lists.rows, hits * discounts[lists.ranks - 1], n_rows)
        return np.array([gains / ideal, np.bincount(lists.rows, hits, n_rows) / wanted])


def judged_users(known: Events, hidden: Table, feedback: Feedback, stride: int = 1) -> list[tasks.Handle]:
    """A `Judged` for each block, from every `stride`-th row. The tables must have the same blocks of rows.

    An item that the user has had is relevant again only if the events are a log.
    """
    offsets = (-known.table.offsets[:-1] % stride).tolist()
    blocks = zip(known.table.handles(), hidden.handles(), known.date_loaders, offsets, strict=True)
    shared = stride, feedback, known.is_log
    return tasks.submit_each("pick-users", _judged, ((*call, *shared) for call in blocks))


def _judged(
    known: Block, hidden: Block, dates: Dates, first: int, stride: int, feedback: Feedback, repeats: bool
) -> Judged:
    relevant = Block(*hidden.arrays[:2], np.ones(len(hidden.values), np.float32), hidden.n_columns)
    is_new = known.entries_at(hidden.entry_rows, hidden.indices) < 0
    relevant = relevant.keep(feedback.liked(hidden) & (is_new | repeats))
    rows = np.arange(first, known.n_rows, stride)
    rows = rows[relevant.row_counts[rows] > 0]
    history = known.take(rows)
    return Judged(history, days_of(history, dates and (lambda: dates().take(rows))), relevant.take(rows))


@dataclass(frozen=True, eq=False)
class ListScores:
    """Several models' lists for the same users, as sums from which paired differences follow."""

    names: tuple[str, ...]
    count: int
    n_users: int
    # By metric and model, and by metric and two models.
    sums: np.ndarray
    products: np.ndarray
    # Models × items: whether any list has the item.
    listed: np.ndarray

    @classmethod
    def of(
        cls, listers: Mapping[str, Lister], known: Events, hidden: Table, feedback: Feedback, count: int
    ) -> "ListScores":
        users = judged_users(known, hidden, feedback, -(-hidden.n_rows // _MOST_USERS))
        shared = tasks.broadcast(dict(listers))
        calls = ((judged, shared, count, known.is_log) for judged in users)
        parts = tasks.submit_each("score-lists", _score, calls)
        return tasks.gather([tasks.submit_reduce(parts, cls.joined)])[0]

    @classmethod
    def joined(cls, parts: list["ListScores"]) -> "ListScores":
        return cls(
            parts[0].names,
            parts[0].count,
            sum(part.n_users for part in parts),
            np.sum([part.sums for part in parts], axis=0),
            np.sum([part.products for part in parts], axis=0),
            np.any([part.listed for part in parts], axis=0),
        )

    def mean(self, metric: str, name: str, less: str | None = None) -> tuple[float, float]:
        """A model's mean over the users, or its lead over another's, and the standard error."""
        if not self.n_users:
            return np.nan, np.nan
        signs = np.array([(model == name) - (model == less) for model in self.names])
        place = LIST_METRICS.index(metric)
        mean = float(self.sums[place] @ signs) / self.n_users
        variance = max(signs @ self.products[place] @ signs / self.n_users - mean**2, 0)
        return mean, float(np.sqrt(variance / max(self.n_users - 1, 1)))

    def clearly_worse(
        self, metric: str, name: str, rival: str, standard_errors: float = 2, trifle: float = 1e-3
    ) -> bool:
        """By more than chance and a `trifle` of the rival's score."""
        lead, error = self.mean(metric, rival, name)
        return bool(lead > standard_errors * error + trifle * self.mean(metric, rival)[0])

    def described(self, name: str) -> dict[str, dict[str, Any]]:
        """By metric, the score and its 95% interval."""
        scores: dict[str, dict[str, Any]] = {}
        for metric in LIST_METRICS:
            mean, error = self.mean(metric, name)
            low, high = np.clip([mean - 1.96 * error, mean + 1.96 * error], 0, 1).tolist()
            scores[metric] = {"score": mean, "low": low, "high": high}
        coverage = float(self.listed[self.names.index(name)].mean()) if self.n_users else np.nan
        return scores | {COVERAGE: {"score": coverage, "low": None, "high": None}}


def _score(users: Judged, listers: dict[str, Lister], count: int, repeats: bool) -> ListScores:
    n_users, n_items = users.known.n_rows, users.known.n_columns
    scores, listed = np.zeros((2, len(listers), n_users)), np.zeros((len(listers), n_items), bool)
    seen = Block.empty(n_users, n_items) if repeats else users.known
    for place, lister in enumerate(listers.values() if n_users else ()):
        lists = lister(users.known, users.days, seen, count)
        scores[:, place], listed[place, lists.items] = users.scores(lists, count), True
    return ListScores(tuple(listers), count, n_users, scores.sum(axis=2), scores @ scores.mT, listed)
