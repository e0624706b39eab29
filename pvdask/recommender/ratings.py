"""Training ratings, standardised and held by user and by item, and the biases fitted to them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse

from pvdask.data.block import Block
from pvdask.data.table import Columns, Part, Table
from pvdask.io.serialization import saved_as
from pvdask.parallel import tasks

_ENTRIES_A_GROUP, _MOST_GROUPS = 250_000, 64
_SUMMED_TOGETHER = 8


@saved_as("items-scale")
@dataclass(frozen=True)
class Scale:
    mean: float
    spread: float
    low: float
    high: float

    @classmethod
    def of(cls, table: Table) -> "Scale":
        """The table must have an entry."""
        count, mean, variance, low, high = np.array(
            [own for own in table.map("measure-scale", _measure) if own]
        ).T
        overall = np.average(mean, weights=count)
        spread = np.sqrt(np.average(variance + (mean - overall) ** 2, weights=count))
        varies = high.max() > low.min()
        return cls(float(overall), float(spread) if varies else 1.0, float(low.min()), float(high.max()))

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
        scale = Scale.of(table)
        user_counts = np.concatenate(table.map("count-ratings", _row_counts))
        item_counts = add_up(table, "count-raters", _column_counts)
        by_user = table.then(scale.standardise).regroup(group_sizes(user_counts))
        by_user = Table(by_user.parts, Columns(table.n_columns))
        return cls(scale, by_user, _transposed(by_user, group_sizes(item_counts)), user_counts, item_counts)

    @property
    def count(self) -> int:
        return int(self.user_counts.sum())


def with_values(block: Block, values: np.ndarray) -> Block:
    return Block(block.indptr, block.indices, values.astype(np.float32), block.n_columns)


def row_sums(block: Block) -> np.ndarray:
    return np.bincount(block.entry_rows, block.values, block.n_rows)


def group_sizes(counts: np.ndarray) -> list[int]:
    """How many consecutive rows go into each task. It follows from the data alone."""
    work = np.cumsum(counts + 1)
    n_groups = int(np.clip(round(work[-1] / _ENTRIES_A_GROUP / 2) * 2, 1, _MOST_GROUPS))
    return np.unique((work - 1) * n_groups // work[-1], return_counts=True)[1].tolist()


def add_up(table: Table, name: str, function: Callable[..., np.ndarray], *shared: Any) -> np.ndarray:
    """The sum of function(block, *shared) over the blocks, taken by the workers in a fixed order."""
    handles = table.submit(name, function, *shared)
    while len(handles) > 1:
        starts = range(0, len(handles), _SUMMED_TOGETHER)
        handles = [tasks.submit("add-up", sum, handles[s : s + _SUMMED_TOGETHER]) for s in starts]
    return tasks.gather(handles)[0]


def _transposed(table: Table, sizes: Sequence[int]) -> Table:
    flipped, stops = table.submit("transpose-ratings", _flip), np.cumsum(sizes)
    parts = []
    for size, stop in zip(sizes, stops, strict=True):
        cut = partial(Block.take, rows=np.arange(stop - size, stop))
        pieces = [tasks.submit("cut-raters", cut, handle) for handle in flipped]
        parts.append(Part(tasks.submit("join-raters", _side_by_side, pieces), size))
    return Table(tuple(parts), Columns(table.n_rows))


def _flip(block: Block) -> Block:
    return Block.from_scipy(block.to_scipy().T.tocsr())


def _side_by_side(blocks: list[Block]) -> Block:
    return Block.from_scipy(scipy.sparse.hstack([block.to_scipy() for block in blocks], format="csr"))


def _measure(block: Block) -> tuple[float, ...] | None:
    values = block.values.astype(float)
    return (len(values), values.mean(), values.var(), values.min(), values.max()) if len(values) else None


def _row_counts(block: Block) -> np.ndarray:
    return block.row_counts


def _column_counts(block: Block) -> np.ndarray:
    return np.bincount(block.indices, minlength=block.n_columns)


# A bias is shrunk as if it had this many more ratings, all average.
_PRIOR = 5.0
_ROUNDS = 4


def fit_item_biases(ratings: Ratings) -> np.ndarray:
    """Users' biases are not kept: they follow from these and the user's ratings."""
    biases = np.zeros(len(ratings.item_counts))
    for number in range(_ROUNDS):
        excess = add_up(ratings.by_user, "sum-biases", _excess, tasks.broadcast(biases), number > 0)
        biases = excess / (ratings.item_counts + _PRIOR)
    return biases


def less_item_biases(block: Block, item_biases: np.ndarray) -> Block:
    return with_values(block, block.values - item_biases[block.indices])


def user_biases(block: Block, item_biases: np.ndarray) -> np.ndarray:
    return row_sums(less_item_biases(block, item_biases)) / (block.row_counts + _PRIOR)


def _excess(block: Block, item_biases: np.ndarray, less_users: bool) -> np.ndarray:
    own = np.repeat(user_biases(block, item_biases), block.row_counts) if less_users else 0
    return np.bincount(block.indices, block.values - own, block.n_columns)
