"""What a log shows of users' returns to items: how often, how lately, and at what intervals."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pvdask.data.block import Block
from pvdask.data.log import are_first, merged_with_days
from pvdask.recommender.events import Dates, Events, days_of

# Lists have repeats by default if this share of the visits to an item are returns.
LEAST_RETURNS = 0.05
# Events closer than this many days, or this share of the whole span, are one visit.
_VISIT_DAYS, _VISIT_SHARE = 0.5, 0.01
# In periods.
_HALF_LIVES = np.array([0.2, 0.6, 2, 6])


def share_of_returns(log: Events) -> float:
    """Of all visits to an item, those of a user who has had it. Without times, each event is a visit."""
    days = log.some_days
    gap = min(_VISIT_DAYS, _VISIT_SHARE * np.ptp(days)) if len(days) else 0.0
    returns, pairs = log.table.reduce("count-returns", _returns, gap, each=log.date_loaders)
    return float(returns / max(returns + pairs, 1))


def _returns(log: Block, dates: Dates, gap: float) -> tuple[int, int]:
    days, counted = days_of(log, dates), log.values > 0
    firsts = are_first(log.keep(counted))
    is_apart = True if days is None else np.abs(np.diff(days[counted], prepend=0)) >= gap
    return int(np.sum(~firsts & is_apart)), int(firsts.sum())


@dataclass(frozen=True, eq=False)
class Habits:
    """A log by pair of user and item. Ages are in periods."""

    pairs: Block
    days: np.ndarray | None
    times: np.ndarray
    # Shape (half-lives, pairs).
    decayed: np.ndarray
    youngest: np.ndarray
    oldest: np.ndarray

    @classmethod
    def of(cls, log: Block, days: np.ndarray | None, today: float, period: float) -> "Habits":
        """A refund or a count of 0 is no purchase."""
        counted, starts = log.values > 0, np.flatnonzero(are_first(log))
        ages = np.zeros(len(counted))
        if days is not None and days.any() and today:
            ages = np.where(days != 0, (today - days.astype(float)).clip(0) / period, _HALF_LIVES[-1])
        terms = np.vstack([counted, counted * np.exp2(-ages / _HALF_LIVES[:, None])])
        times, *decayed = np.add.reduceat(terms, starts, axis=1)
        youngest, oldest = (
            extreme.reduceat(np.where(counted, ages, np.nan), starts) for extreme in (np.fmin, np.fmax)
        )
        pairs, days = merged_with_days(log, None if days is None else days * counted)
        return cls(pairs, days, times, np.array(decayed), youngest, oldest)

    @cached_property
    def gaps(self) -> np.ndarray:
        """The mean time between a pair's events."""
        return (self.oldest - self.youngest) / np.where(self.times > 1, self.times - 1, np.nan)

    @property
    def item_sums(self) -> np.ndarray:
        """What `item_features_of` needs."""
        again, n_items = self.times > 1, self.pairs.n_columns + 1
        terms = *self.decayed[[0, 1, 3]], self.times, self.times > 0, again, np.where(again, self.gaps, 0)
        return np.array([np.bincount(self.pairs.indices, term, n_items) for term in terms], float)

    @cached_property
    def has_history(self) -> np.ndarray:
        return self.pairs.keep(self.pairs.values > 0).row_counts > 0


def sum_habits(log: Block, dates: Dates, today: float, period: float) -> np.ndarray:
    return Habits.of(log, days_of(log, dates), today, period).item_sums


def item_features_of(sums: np.ndarray) -> np.ndarray:
    """Shares and rates, which mean the same as the data grows."""
    decayed, (events, users, returners, gaps) = sums[:3], sums[3:]
    totals = np.maximum(decayed.sum(axis=1, keepdims=True), 1e-9)
    shares, least = decayed / totals, 1 / totals[0]
    trends = (shares[:2] + least) / (shares[2] + least)
    rates = (events - users + 1) / (events + 4), (returners + 1) / (users + 5)
    usual_gaps = gaps / np.where(returners, returners, np.nan)
    return np.column_stack([*shares, *trends, *rates, usual_gaps]).astype(np.float32)
