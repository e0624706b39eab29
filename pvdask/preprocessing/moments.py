"""What one pass over a table tells of its columns."""

from dataclasses import dataclass

import numpy as np

from pvdask._loops.rows import column_moments
from pvdask.data.block import Block
from pvdask.data.labelled import Examples, LabelledTable
from pvdask.data.table import Table
from pvdask.parallel import tasks
from pvdask.preprocessing.weights import (
    weights_by_block,
)

# The kinds of column: a row's own, and those that karma/feature_maps.py adds.
VALUES, FACTORS, STEPS, PATTERNS = range(4)


@dataclass(frozen=True, eq=False)
class ColumnMoments:
    n_rows: int
    block_entries: np.ndarray
    kinds: np.ndarray
    counts: np.ndarray
    means: np.ndarray
    squares: np.ndarray  # about the mean
    low: np.ndarray
    high: np.ndarray
    # `counts` and `total` are sums of weights, where `entries` and `n_rows` count rows.
    total: float
    entries: np.ndarray

    @classmethod
    def of(
        cls, table: Table, kinds: np.ndarray | None = None, weights: np.ndarray | None = None
    ) -> "ColumnMoments":
        each = weights_by_block(table, weights)
        sums, block_entries = table.reduce("measure-columns", _measure, each=each, combine=_merged)
        total = table.n_rows if weights is None else float(weights.sum())
        return cls._of_sums(sums, block_entries, kinds, table.n_rows, total)

    @classmethod
    def of_labelled(cls, rows: LabelledTable) -> "ColumnMoments":
        sums, blocks = tasks.reduce(rows.submit("measure-columns", _measure_examples), _merged)
        return cls._of_sums(sums, blocks[:, 0], None, int(blocks[:, 1].sum()), float(blocks[:, 2].sum()))

    @classmethod
    def _of_sums(
        cls, sums: np.ndarray, block_entries: np.ndarray, kinds: np.ndarray | None, n_rows: int, total: float
    ) -> "ColumnMoments":
        counts, means, squares, *ends, entries = sums
        low, high = np.where(counts > 0, ends, 0)
        kinds = np.full(len(counts), VALUES) if kinds is None else kinds
        # Rounding must not give a full column a gap, or any column a rate above 1.
        counts = np.where(entries == n_rows, total, np.minimum(counts, total))
        return cls(n_rows, block_entries, kinds, counts, means, squares, low, high, total, entries)

    @property
    def rates(self) -> np.ndarray:
        return self.counts / self.total

    @property
    def varies(self) -> np.ndarray:
        return self.high > self.low

    @property
    def variances(self) -> np.ndarray:
        """Mere rounding counts as none."""
        variances = _over(self.squares, self.counts)
        return np.where(variances > (1e-14 * self.means) ** 2, variances, 0)

    @property
    def deviations(self) -> np.ndarray:
        return np.sqrt(_over(self.squares, self.counts))

    @property
    def has_gaps(self) -> bool:
        return bool(np.any((self.entries > 0) & (self.entries < self.n_rows)))

    @property
    def is_sparse(self) -> bool:
        return bool(self.counts.sum() < 0.2 * self.total * (self.counts > 0).sum())

    @property
    def on_one_scale(self) -> bool:
        """Like ratings or pixels: most entries lie in columns that span nearly the widest range."""
        ranges = self.high - self.low
        return bool(self.counts[ranges >= 0.7 * ranges.max()].sum() >= 0.7 * self.counts[ranges > 0].sum())

    def shrunk_means(self) -> np.ndarray:
        """Empirical Bayes: toward the common mean, as far as the columns are alike."""
        counts = self.counts * (self.kinds == VALUES)
        freedom = counts.sum() - (counts > 0).sum()
        if freedom <= 0:
            return self.means
        common = np.average(self.means, weights=counts)
        within = self.squares[counts > 0].sum() / freedom
        between = np.average((self.means - common) ** 2 - within / np.maximum(counts, 1), weights=counts)
        prior = within / max(between, within / 25, 1e-300)
        return common + (self.means - common) * counts / np.maximum(counts + prior, 1e-300)


def _over(sums: np.ndarray, counts: np.ndarray) -> np.ndarray:
    return sums / np.where(counts > 0, counts, 1)


def _measure(block: Block, weights: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    entries, means, squares, low, high = column_moments(block.indices, block.values, block.n_columns)
    counts = entries
    if weights is not None:
        columns, size, by_entry = block.indices, block.n_columns, np.repeat(weights, block.row_counts)
        counts = np.bincount(columns, by_entry, size)
        means = means + _over(np.bincount(columns, by_entry * (block.values - means[columns]), size), counts)
        squares = np.bincount(columns, by_entry * (block.values - means[columns]) ** 2, size)
    return np.stack([counts, means, squares, low, high, entries]), np.array([len(block.values)])


def _measure_examples(examples: Examples) -> tuple[np.ndarray, np.ndarray]:
    weights = examples.weights
    sums, entries = _measure(examples.block, None if (weights == 1).all() else weights)
    return sums, np.array([[entries[0], len(examples), weights.sum()]])


def _merged(results: list[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """Chan's formula for pooled moments, beside each block's number of entries."""
    moments, entries = zip(*results, strict=True)
    counts, means, squares, low, high, rows = np.stack(moments, axis=1)
    total = counts.sum(axis=0)
    overall = _over((counts * means).sum(axis=0), total)
    spread = (squares + counts * (means - overall) ** 2).sum(axis=0)
    return np.stack(
        [total, overall, spread, low.min(axis=0), high.max(axis=0), rows.sum(axis=0)]
    ), np.concatenate(entries)
