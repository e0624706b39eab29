"""What one pass over a table tells of its columns."""

from dataclasses import dataclass

import numpy as np

from pvdask._loops.rows import column_moments
from pvdask.data.block import Block
from pvdask.data.table import Table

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

    @classmethod
    def of(cls, table: Table, kinds: np.ndarray | None = None) -> "ColumnMoments":
        (counts, means, squares, *ends), entries = table.reduce("measure-columns", _measure, combine=_merged)
        low, high = np.where(counts > 0, ends, 0)
        kinds = np.full(table.n_columns, VALUES) if kinds is None else kinds
        return cls(table.n_rows, entries, kinds, counts, means, squares, low, high)

    @property
    def rates(self) -> np.ndarray:
        return self.counts / self.n_rows

    @property
    def varies(self) -> np.ndarray:
        return self.high > self.low

    @property
    def variances(self) -> np.ndarray:
        """Mere rounding counts as none."""
        variances = self.squares / np.maximum(self.counts, 1)
        return np.where(variances > (1e-14 * self.means) ** 2, variances, 0)

    @property
    def deviations(self) -> np.ndarray:
        return np.sqrt(self.squares / np.maximum(self.counts, 1))

    @property
    def has_gaps(self) -> bool:
        return bool(np.any((self.counts > 0) & (self.counts < self.n_rows)))

    @property
    def is_sparse(self) -> bool:
        return bool(self.counts.sum() < 0.2 * self.n_rows * (self.counts > 0).sum())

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


def _measure(block: Block) -> tuple[np.ndarray, np.ndarray]:
    return column_moments(block.indices, block.values, block.n_columns), np.array([len(block.values)])


def _merged(results: list[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """Chan's formula for pooled moments, beside each block's number of entries."""
    moments, entries = zip(*results, strict=True)
    counts, means, squares, low, high = np.stack(moments, axis=1)
    total = counts.sum(axis=0)
    overall = (counts * means).sum(axis=0) / np.maximum(total, 1)
    spread = (squares + counts * (means - overall) ** 2).sum(axis=0)
    return np.stack([total, overall, spread, low.min(axis=0), high.max(axis=0)]), np.concatenate(entries)
