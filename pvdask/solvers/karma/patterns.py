"""Which kind of row this is, going by the columns that it has: the main directions of the mask."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse
from sklearn.utils.extmath import randomized_svd

from pvdask.core.block import Block
from pvdask.core.saving import saved_as
from pvdask.kernels.multiply import project_masks

_RANK = 64


@saved_as("karma-patterns")
@dataclass(frozen=True, eq=False)
class Patterns:
    # A rare column says more of a row than one that everybody has.
    weights: np.ndarray
    axes: np.ndarray

    @classmethod
    def learn(cls, rows: Block, counts: np.ndarray) -> "Patterns":
        weights = (counts + 3) ** -0.25
        rank = min(_RANK + 1, rows.n_rows, rows.n_columns)
        # The first direction is mere popularity.
        axes = randomized_svd(_unit_masks(rows, weights), rank, n_iter=3, random_state=0)[2][1:]
        return cls(weights, np.ascontiguousarray(axes.T, np.float32))

    def coordinates(self, rows: Block) -> np.ndarray:
        """Nearly of unit length, so that a keen rater is like an occasional one of the same taste."""
        found = project_masks(rows.indptr, rows.indices, self.weights.astype(np.float32), self.axes)
        return found / np.sqrt(np.vecdot(found, found) + 0.005)[:, None]


def _unit_masks(rows: Block, weights: np.ndarray) -> scipy.sparse.csr_array:
    values = weights[rows.indices]
    lengths = np.sqrt(np.bincount(rows.entry_rows, values**2, minlength=rows.n_rows))
    values = (values / np.repeat(lengths, rows.row_counts)).astype(np.float32)
    return Block(rows.indptr, rows.indices, values, rows.n_columns).to_scipy()
