"""The one block type that solvers see, whatever the data's layout."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse
from dask.sizeof import sizeof

from pvdask._loops import rows as loops
from pvdask._loops.regroup import find_entries


@dataclass(frozen=True, eq=False)
class Block:
    """Some rows, as compressed sparse rows in which stored means observed, a stored zero included.

    `indptr` is int64 and starts at 0, `indices` is int32 and ascends within a row, and `values` is
    float32 or float64 and finite. Compiled loops rely on this and check no bounds.
    """

    indptr: np.ndarray
    indices: np.ndarray
    values: np.ndarray
    n_columns: int

    @classmethod
    def empty(cls, n_rows: int, n_columns: int) -> "Block":
        return cls(np.zeros(n_rows + 1, np.int64), np.empty(0, np.int32), np.empty(0, np.float32), n_columns)

    @classmethod
    def from_dense(cls, dense: np.ndarray) -> "Block":
        """NaN means missing."""
        return cls(*loops.compress(np.ascontiguousarray(dense, float_type(dense.dtype))), dense.shape[1])

    @classmethod
    def from_scipy(cls, matrix: scipy.sparse.csr_array) -> "Block":
        matrix = matrix if matrix.has_sorted_indices else matrix.sorted_indices()
        return cls(
            matrix.indptr.astype(np.int64, copy=False),
            matrix.indices.astype(np.int32, copy=False),
            matrix.data.astype(float_type(matrix.dtype), copy=False),
            matrix.shape[1],
        )

    @classmethod
    def stack(cls, blocks: Sequence["Block"]) -> "Block":
        if len(blocks) == 1:
            return blocks[0]
        lengths = np.concatenate([[0], *(block.row_counts for block in blocks)])
        return cls(
            np.cumsum(lengths, dtype=np.int64),
            np.concatenate([block.indices for block in blocks]),
            np.concatenate([block.values for block in blocks]),
            blocks[0].n_columns,
        )

    @property
    def n_rows(self) -> int:
        return len(self.indptr) - 1

    @property
    def row_counts(self) -> np.ndarray:
        return self.indptr[1:] - self.indptr[:-1]

    @property
    def entry_rows(self) -> np.ndarray:
        """The row of each stored entry."""
        return np.arange(self.n_rows).repeat(self.row_counts)

    @property
    def nbytes(self) -> int:
        return self.indptr.nbytes + self.indices.nbytes + self.values.nbytes

    @property
    def arrays(self) -> loops.Compressed:
        return self.indptr, self.indices, self.values

    def take(self, rows: np.ndarray) -> "Block":
        return Block(*loops.take_rows(*self.arrays, np.asarray(rows, np.int64)), self.n_columns)

    def rows(self, start: int, stop: int) -> "Block":
        """A view of consecutive rows."""
        indptr = self.indptr[start : stop + 1]
        entries = slice(indptr[0], indptr[-1])
        return Block(indptr - indptr[0], self.indices[entries], self.values[entries], self.n_columns)

    def beside(self, more: "Block") -> "Block":
        """The same rows, with the columns of `more` after these."""
        dtype = np.result_type(self.values, more.values)
        left = self.indptr, self.indices, self.values.astype(dtype, copy=False)
        right = more.indptr, more.indices + np.int32(self.n_columns), more.values.astype(dtype, copy=False)
        return Block(*loops.join_rows(left, right), self.n_columns + more.n_columns)

    def keep(self, entries: np.ndarray) -> "Block":
        """Hide the stored entries at which the boolean array `entries` is false."""
        indptr = np.concatenate([[0], np.cumsum(entries, dtype=np.int64)])[self.indptr]
        return Block(indptr, self.indices[entries], self.values[entries], self.n_columns)

    def with_entries(self, rows: np.ndarray, columns: np.ndarray, values: np.ndarray) -> "Block":
        """With these further entries, in cells that were gaps."""
        cells = np.append(self.entry_rows, rows), np.append(self.indices, columns)
        shape = self.n_rows, self.n_columns
        return Block.from_scipy(scipy.sparse.csr_array((np.append(self.values, values), cells), shape))

    def united(self, more: "Block") -> "Block":
        """A block with an entry wherever either has one. Its values mean nothing."""
        if not len(more.indices) or not len(self.indices):
            return self if len(self.indices) else more
        left, right = (replace(one, values=np.ones(len(one.values), np.float32)) for one in (self, more))
        return Block.from_scipy(left.to_scipy() + right.to_scipy())

    def renumber(self, numbers: np.ndarray, n_columns: int) -> "Block":
        """Move column j to numbers[j], and drop it if that is negative."""
        block = Block(*loops.renumber(*self.arrays, np.asarray(numbers, np.int32)), n_columns)
        in_order = np.all(np.diff(numbers[numbers >= 0]) > 0)
        return block if in_order else Block.from_scipy(block.to_scipy())

    def column(self, column: int) -> np.ndarray:
        """One column as float64, with NaN where it is missing."""
        return loops.read_column(*self.arrays, column)

    def entries_at(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Where these pairs are stored, or −1."""
        return find_entries(self.indptr, self.indices, rows, columns.astype(np.int64, copy=False))

    def values_at(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """The values of these pairs, with 0 where none is stored."""
        entries = self.entries_at(rows, columns)
        return np.where(entries >= 0, self.values[entries], 0) if len(self.values) else np.zeros(len(rows))

    def to_dense(self, missing: float = np.nan) -> np.ndarray:
        dense = np.full((self.n_rows, self.n_columns), missing, self.values.dtype)
        dense[self.entry_rows, self.indices] = self.values
        return dense

    def dense_columns(self, places: np.ndarray, count: int) -> np.ndarray:
        """As float64, with NaN for gaps. Column j goes to places[j], and is left out if that is −1."""
        dense = np.empty((self.n_rows, count + 1))
        dense.fill(np.nan)
        dense[self.entry_rows, places.take(self.indices)] = self.values
        return dense[:, :-1]

    def to_scipy(self) -> scipy.sparse.csr_array:
        return scipy.sparse.csr_array((self.values, self.indices, self.indptr), (self.n_rows, self.n_columns))


def float_type(dtype: np.dtype) -> type:
    return np.float32 if dtype == np.float32 else np.float64


sizeof.register(Block, lambda block: block.nbytes)
