"""Sums over the pairs of entries that were read in the same row."""

from collections.abc import Sequence

import numpy as np
import scipy.sparse

from pvdask.budget.oracle import Readings

# From this share of the entries on, a dense product is the faster.
_DENSE_SHARE = 0.05


def slots_among(readings: Readings, columns: np.ndarray, n_columns: int) -> np.ndarray:
    """For each slot, the place of its column among `columns`, or −1."""
    places = np.full(n_columns, -1)
    places[columns] = np.arange(len(columns))
    return np.where(readings.filled, places[readings.columns], -1)


def pair_sums(places: np.ndarray, amounts: Sequence[np.ndarray], width: int) -> scipy.sparse.csr_array:
    """For each amount a, the matrix Σ a·aᵀ over rows; stacked. Few pairs are read, so it travels sparse."""
    kept = places >= 0
    cells, shape = (np.nonzero(kept)[0], places[kept]), (len(places), width)
    matrices = (scipy.sparse.csr_array((amount[kept], cells), shape) for amount in amounts)
    if kept.sum() > _DENSE_SHARE * len(places) * width:
        return scipy.sparse.csr_array(np.vstack([rows.T @ rows for rows in (m.toarray() for m in matrices)]))
    return scipy.sparse.vstack([matrix.T @ matrix for matrix in matrices], format="csr")
