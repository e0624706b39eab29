"""What a recommender learns from: who rated or used which item, and perhaps when."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from pvdask.data.block import Block
from pvdask.data.table import Table
from pvdask.io.serialization import saved_as
from pvdask.io.store.store import Store
from pvdask.preprocessing.moments import ColumnMoments
from pvdask.recommender.ratings import Scale, with_values

# For each block of a table, a function that gives its users' ids on any worker.
IdLoaders = Sequence[Callable[[], pa.Array]]
# Gives a block of days since 1970, with an entry for each of a block's events, hidden ones included.
Dates = Callable[[], Block] | None


@dataclass(frozen=True, eq=False)
class Events:
    """A row for each user and a column for each item."""

    table: Table
    ids: IdLoaders
    # Cut like `table`. They are loaded inside the few tasks that need them, so no worker holds them.
    dates: Table | None = None
    is_implicit: bool = False

    @classmethod
    def of_store(cls, store: Store, hide: Sequence[str] = ()) -> "Events":
        dates = store.table(dates=True) if store.has_dates else None
        return cls(store.table(hide), store.id_loaders(), dates, store.options.feedback == "implicit")

    @cached_property
    def date_loaders(self) -> list[Dates]:
        return [None] * len(self.table.parts) if self.dates is None else list(self.dates.loaders())


def days_of(block: Block, dates: Dates) -> np.ndarray | None:
    """For each of the block's entries, with 0 where it is not known."""
    return None if dates is None else dates().values_at(block.entry_rows, block.indices)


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
