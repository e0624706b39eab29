"""Training ratings, standardised and held by user and by item, and the biases fitted to them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import scipy.sparse

from pvdask.data.block import Block
from pvdask.data.table import Columns, Part, Table
from pvdask.io.serialization import saved_as
from pvdask.parallel import tasks
from pvdask.preprocessing.moments import ColumnMoments

# For this many users, laying out the work takes longer than doing it.
FEW_USERS = 8

_ENTRIES_A_GROUP, _MOST_GROUPS = 250_000, 128
# Groups of users are cut from at most this many runs of rows, so that the driver holds nothing for a user.
_MOST_RUNS = 2048
# Into how many bands of items the ratings are first transposed.
_BANDS = 16
# A bias is shrunk as if it had this many more ratings, all at the mean.
_BIAS_PRIOR = 5.0
_BIAS_ROUNDS = 4


@saved_as("items-scale")
@dataclass(frozen=True)
class Scale:
    mean: float
    spread: float
    low: float
    high: float

    @classmethod
    def of(cls, items: ColumnMoments) -> "Scale":
        """Pool the items' moments. There must be at least one rating."""
        mean, rated = np.average(items.means, weights=items.counts), items.counts > 0
        variance = (items.squares + items.counts * (items.means - mean) ** 2).sum() / items.counts.sum()
        low, high = float(items.low[rated].min()), float(items.high[rated].max())
        return cls(float(mean), float(np.sqrt(variance)) if high > low else 1.0, low, high)

    def standardise(self, block: Block) -> Block:
        return with_values(block, (block.values.astype(float) - self.mean) / self.spread)

    def restore(self, scores: np.ndarray) -> np.ndarray:
        return (self.mean + self.spread * scores.astype(float)).clip(self.low, self.high)


@dataclass(frozen=True, eq=False)
class Ratings:
    scale: Scale
    # A row for each user, or for each item, in parts with about equally many entries.
    by_user: Table
    by_item: Table
    # How many users have no rating, one, two and so on.
    count_frequencies: np.ndarray
    item_counts: np.ndarray

    @classmethod
    def of(cls, table: Table) -> "Ratings":
        table = table.persist()
        items = ColumnMoments.of(table)
        scale, item_counts = Scale.of(items), items.counts.astype(np.int64)
        runs = table.map("measure-runs", _runs, -(-table.n_rows // _MOST_RUNS))
        by_user = table.then(scale.standardise).regroup(group_sizes(*np.hstack(runs)))
        by_user = Table(by_user.parts, Columns(table.n_columns))
        by_item = _transposed(by_user, group_sizes(np.ones_like(item_counts), item_counts))
        return cls(scale, by_user, by_item, total(by_user, "count-users", _count_frequencies), item_counts)

    @property
    def count(self) -> int:
        return int(self.item_counts.sum())


def total(table: Table, name: str, function: Callable[..., np.ndarray], *shared: Any) -> np.ndarray:
    """The sum of function(block, *shared) over the blocks. The driver receives one array, however many."""
    return tasks.gather([tasks.submit_reduce(table.submit(name, function, *shared), sum)])[0]


def _runs(block: Block, length: int) -> np.ndarray:
    """The rows and the entries of each run of this many rows."""
    borders = np.append(np.arange(0, block.n_rows, length), block.n_rows)
    return np.diff([borders, block.indptr[borders]])


def _count_frequencies(block: Block) -> np.ndarray:
    return np.bincount(block.row_counts, minlength=block.n_columns + 1)


def with_values(block: Block, values: np.ndarray) -> Block:
    return Block(block.indptr, block.indices, values.astype(np.float32), block.n_columns)


def group_sizes(rows: np.ndarray, entries: np.ndarray) -> list[int]:
    """How many consecutive rows go into each task, from the rows and entries of runs that stay whole."""
    work = np.cumsum(entries + rows)
    n_groups = int(np.clip(round(work[-1] / _ENTRIES_A_GROUP / 2) * 2, 1, _MOST_GROUPS))
    sizes = np.bincount((work - 1) * n_groups // work[-1], rows).astype(int)
    return sizes[sizes > 0].tolist()


def _transposed(table: Table, sizes: Sequence[int]) -> Table:
    """By way of a few bands of items, since a task for each pair of groups would make too many."""
    flipped, offsets = table.submit("transpose-ratings", transpose), np.cumsum([0, *sizes]).tolist()
    bands = []
    for start, stop in pairwise([*offsets[: -1 : -(-len(sizes) // _BANDS)], offsets[-1]]):
        pieces = tasks.submit_each("cut-raters", _cut, ((piece, start, stop) for piece in flipped))
        bands.append(Part(tasks.submit("join-raters", _side_by_side, pieces), stop - start))
    return Table(tuple(bands), Columns(table.n_rows)).regroup(sizes)


def _cut(block: Block, start: int, stop: int) -> Block:
    """A copy, since a view would keep the whole block alive."""
    return block.take(np.arange(start, stop))


def transpose(block: Block) -> Block:
    return Block.from_scipy(block.to_scipy().T.tocsr())


def _side_by_side(blocks: list[Block]) -> Block:
    return Block.from_scipy(scipy.sparse.hstack([block.to_scipy() for block in blocks], format="csr"))


def fit_item_biases(ratings: Ratings) -> np.ndarray:
    """Users' biases are not kept: they follow from these and the user's ratings."""
    biases = np.zeros(len(ratings.item_counts))
    for number in range(_BIAS_ROUNDS):
        excess = total(ratings.by_user, "sum-biases", _excess, tasks.broadcast(biases), number > 0)
        biases = excess / (ratings.item_counts + _BIAS_PRIOR)
    return biases


def less_item_biases(block: Block, item_biases: np.ndarray) -> Block:
    return with_values(block, block.values - item_biases[block.indices])


def user_biases(block: Block, item_biases: np.ndarray) -> np.ndarray:
    residuals = less_item_biases(block, item_biases).values
    return np.bincount(block.entry_rows, residuals, block.n_rows) / (block.row_counts + _BIAS_PRIOR)


def _excess(block: Block, item_biases: np.ndarray, less_users: bool) -> np.ndarray:
    biases = np.repeat(user_biases(block, item_biases), block.row_counts) if less_users else 0
    return np.bincount(block.indices, block.values - biases, block.n_columns)
