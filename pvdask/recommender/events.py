"""What a recommender learns from: who rated or used which item, and perhaps when."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from pvdask.data.block import Block
from pvdask.data.log import latest, merged
from pvdask.data.table import Table
from pvdask.io.serialization import saved_as
from pvdask.io.store.store import Store
from pvdask.preprocessing.moments import ColumnMoments
from pvdask.recommender.ratings import Scale, with_values
from pvdask.recommender.scoring import count_entries

# For each block of a table, a function that gives its users' ids on any worker.
IdLoaders = Sequence[Callable[[], pa.Array]]
# Gives a block of days since 1970, with an entry for each of a block's events. Unless the block is a log,
# hidden events have one too.
Dates = Callable[[], Block] | None

_SAMPLED_DAYS, _LONGEST_PAUSE = 100_000, 180


@dataclass(frozen=True, eq=False)
class Events:
    """A row for each user and a column for each item."""

    table: Table
    ids: IdLoaders
    # Cut like `table`. They are loaded inside the few tasks that need them, so no worker holds them.
    dates: Table | None = None
    is_implicit: bool = False
    # Whether a user may have an item several times, with an entry for each event.
    is_log: bool = False
    # Whether some entries of the log are totals of several events, as an earlier release stored them.
    has_totals: bool = False

    @classmethod
    def of_store(cls, store: Store, hide: Sequence[str] = ()) -> "Events":
        is_log = store.options.feedback == "implicit"
        dates = store.table(hide if is_log else (), dates=True, log=is_log) if store.has_dates else None
        has_totals = is_log and store.options.duplicates == "sum" and not store.manifest.is_whole
        return cls(store.table(hide, log=is_log), store.id_loaders(), dates, is_log, is_log, has_totals)

    def merged(self) -> "Events":
        """With each pair's total, on its latest day."""
        if not self.is_log:
            return self
        dates = self.dates and self.dates.then(latest)
        return replace(self, table=self.table.then(merged), dates=dates, is_log=False)

    def as_feedback(self, feedback: str) -> "Events":
        """A user may overrule what the store says."""
        if feedback == "auto":
            return self
        return (
            replace(self, is_implicit=True)
            if feedback == "implicit"
            else replace(self.merged(), is_implicit=False)
        )

    def persist(self) -> "Events":
        return replace(self, table=self.table.persist())

    @cached_property
    def some_days(self) -> np.ndarray:
        """An even sample of the days that are known."""
        if self.dates is None:
            return np.empty(0)
        stride = count_entries(self.dates) // _SAMPLED_DAYS + 1
        return np.concatenate(self.dates.map("sample-dates", _some_days, stride))

    def last_day(self, known: float = 0.0) -> float:
        """See `last_credible`."""
        if self.dates is None or not len(self.some_days):
            return known
        most = last_credible(self.some_days, known) + _LONGEST_PAUSE
        return max(self.dates.reduce("find-last-day", _last_day, most, combine=max), known)

    @cached_property
    def date_loaders(self) -> list[Dates]:
        return [None] * len(self.table.parts) if self.dates is None else list(self.dates.loaders())


def days_of(block: Block, dates: Dates) -> np.ndarray | None:
    """For each of the block's entries, with 0 where it is not known."""
    if dates is None:
        return None
    if len((dated := dates()).values) == len(block.values):
        return dated.values
    return dated.values_at(block.entry_rows, block.indices)


def last_credible(days: np.ndarray, known: float = 0.0) -> float:
    """The latest of these days and one that is `known`.

    A few events long after all the others have a mistyped year, and must not age every purchase.
    """
    count = min(max(len(days) // 100, 2), max(len(days) - 1, 0) // 2)
    latest = np.sort(np.append(days, known))[-count - 1 :]
    return max(float(latest[np.append(np.diff(latest) > _LONGEST_PAUSE, True).argmax()]), known)


def _some_days(dates: Block, stride: int) -> np.ndarray:
    return (days := dates.values[::stride].astype(float))[days != 0]


def _last_day(dates: Block, most: float) -> float:
    return float(dates.values.max(initial=0, where=dates.values <= most))


@saved_as("items-feedback")
@dataclass(frozen=True)
class Feedback:
    """What the values say of taste."""

    is_implicit: bool
    # An event with at least this value is one that a list should foresee.
    liked_from: float
    # The value that stands for "liked" where none is given.
    highest: float
    # Of ratings, or of the logarithms of counts.
    spread: float

    @classmethod
    def of(cls, table: Table, is_implicit: bool) -> "Feedback":
        """Ratings that are all equal are implicit too."""
        scale = Scale.of(ColumnMoments.of(table))
        if is_implicit or scale.low == scale.high:
            spread = Scale.of(ColumnMoments.of(table.then(_logarithms))).spread
            return cls(True, min(1e-30, scale.high), 1.0, spread)
        # The top quarter of the scale is 4 or 5 stars of 5. A skewed scale would leave too few there.
        liked_from = min(scale.low + 0.75 * (scale.high - scale.low), scale.mean + 0.5 * scale.spread)
        return cls(False, liked_from, scale.high, scale.spread)

    def liked(self, block: Block) -> np.ndarray:
        return block.values >= self.liked_from

    def intensities(self, block: Block) -> np.ndarray:
        """Each value's distance from its user's mean, in standard deviations of at most 3."""
        values, rows = (_logarithms(block) if self.is_implicit else block).values, block.entry_rows
        means = np.bincount(rows, values, block.n_rows) / np.maximum(block.row_counts, 1)
        return np.clip((values - means[rows]) / self.spread, -3, 3)


def _logarithms(block: Block) -> Block:
    return with_values(block, np.log1p(np.maximum(block.values, 0)))
