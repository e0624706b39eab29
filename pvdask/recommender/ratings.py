"""Training ratings, standardised and held by user and by item, and the biases fitted to them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import scipy.sparse

from pvdask.data.block import Block
from pvdask.data.table import Columns, Part, Table
from pvdask.io.serialization import saved_as
from pvdask.parallel import tasks
from pvdask.preprocessing.moments import ColumnMoments

_ENTRIES_A_GROUP, _MOST_GROUPS = 250_000, 64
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
        return np.clip(self.mean + self.spread * scores.astype(float), self.low, self.high)


@dataclass(frozen=True, eq=False)
class Ratings:
    scale: Scale
    # A row for each user, or for each item, in parts with about equally many entries.
    by_user: Table
    by_item: Table
    user_counts: np.ndarray
    item_counts: np.ndarray

    @classmethod
    def of(cls, table: Table) -> "Ratings":
        table = table.persist()
        items, user_counts = ColumnMoments.of(table), table.row_counts()
        scale, item_counts = Scale.of(items), items.counts.astype(np.int64)
        by_user = table.then(scale.standardise).regroup(group_sizes(user_counts))
        by_user = Table(by_user.parts, Columns(table.n_columns))
        return cls(scale, by_user, _transposed(by_user, group_sizes(item_counts)), user_counts, item_counts)

    @property
    def count(self) -> int:
        return int(self.user_counts.sum())


def with_values(block: Block, values: np.ndarray) -> Block:
    return Block(block.indptr, block.indices, values.astype(np.float32), block.n_columns)


def group_sizes(counts: np.ndarray) -> list[int]:
    """How many consecutive rows go into each task. It follows from the data alone."""
    work = np.cumsum(counts + 1)
    n_groups = int(np.clip(round(work[-1] / _ENTRIES_A_GROUP / 2) * 2, 1, _MOST_GROUPS))
    return np.unique((work - 1) * n_groups // work[-1], return_counts=True)[1].tolist()


def _transposed(table: Table, sizes: Sequence[int]) -> Table:
    flipped, stops = table.submit("transpose-ratings", transpose), np.cumsum(sizes)
    parts = []
    for size, stop in zip(sizes, stops, strict=True):
        cut = partial(Block.take, rows=np.arange(stop - size, stop))
        pieces = [tasks.submit("cut-raters", cut, handle) for handle in flipped]
        parts.append(Part(tasks.submit("join-raters", _side_by_side, pieces), size))
    return Table(tuple(parts), Columns(table.n_rows))


def transpose(block: Block) -> Block:
    return Block.from_scipy(block.to_scipy().T.tocsr())


def _side_by_side(blocks: list[Block]) -> Block:
    return Block.from_scipy(scipy.sparse.hstack([block.to_scipy() for block in blocks], format="csr"))


def fit_item_biases(ratings: Ratings) -> np.ndarray:
    """Users' biases are not kept: they follow from these and the user's ratings."""
    biases = np.zeros(len(ratings.item_counts))
    for number in range(_BIAS_ROUNDS):
        excess = ratings.by_user.reduce("sum-biases", _excess, tasks.broadcast(biases), number > 0)
        biases = excess / (ratings.item_counts + _BIAS_PRIOR)
    return biases


def less_item_biases(block: Block, item_biases: np.ndarray) -> Block:
    return with_values(block, block.values - item_biases[block.indices])


def user_biases(block: Block, item_biases: np.ndarray) -> np.ndarray:
    residuals = less_item_biases(block, item_biases).values
    return np.bincount(block.entry_rows, residuals, block.n_rows) / (block.row_counts + _BIAS_PRIOR)


def _excess(block: Block, item_biases: np.ndarray, less_users: bool) -> np.ndarray:
    own = np.repeat(user_biases(block, item_biases), block.row_counts) if less_users else 0
    return np.bincount(block.indices, block.values - own, block.n_columns)
