"""Shapley values of a row's entries. A coalition's worth is the model's own prediction from just those."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
import scipy.sparse
from scipy.special import comb

from pvdask.data.block import Block

# The predictions that a row may take. Up to 9 entries, that is every subset.
EVALUATIONS = 512
_FEWEST_ORDERS = 4
_CELLS_AT_ONCE = 2**22

Predict = Callable[[Block], np.ndarray]


def shapley_values(block: Block, predict: Predict, base: float, evaluations: int = EVALUATIONS) -> np.ndarray:
    """One for each stored entry. `predict` gives a number a row, and `base` for a row with no entries."""
    values, counts = np.zeros(len(block.values)), block.row_counts
    rows = np.flatnonzero(counts)
    cells = np.array([_design(count, evaluations)[0].size for count in counts[rows].tolist()])
    for batch in np.split(rows, np.flatnonzero(np.diff(np.cumsum(cells) // _CELLS_AT_ONCE)) + 1):
        designs = [_design(count, evaluations) for count in counts[batch].tolist()]
        if not designs:
            continue
        copies = block.take(batch.repeat([len(known) for known, _ in designs]))
        worths = predict(copies.keep(np.concatenate([known.ravel() for known, _ in designs]))) - base
        by_row = np.split(worths, np.cumsum([len(known) for known, _ in designs])[:-1])
        for row, (_, weights), own in zip(batch, designs, by_row, strict=True):
            values[block.indptr[row] : block.indptr[row + 1]] = weights @ own
    return values


@lru_cache(256)
def _design(count: int, evaluations: int) -> tuple[np.ndarray, scipy.sparse.csr_array]:
    """Coalitions × entries, and the weights that take the coalitions' worths to the entries' values.

    It follows from the number of entries alone, so a row's values do not depend on the rows beside it.
    """
    if count < 30 and 2**count <= evaluations:
        known = (np.arange(1, 2**count)[:, None] >> np.arange(count) & 1).astype(bool)
        sizes = known.sum(axis=1, keepdims=True)
        joined, left = (1 / count / np.maximum(comb(count - 1, own), 1) for own in (sizes - 1, sizes))
        return known, scipy.sparse.csr_array(np.where(known, joined, -left).T)
    # An order and its reverse together are exact for effects of single entries and of pairs.
    n_orders, rng = max(evaluations // count // 2 * 2, _FEWEST_ORDERS), np.random.default_rng(count)
    orders = [rng.permutation(count) for _ in range(n_orders // 2)]
    ranks = np.array([*orders, *(count - 1 - own for own in orders)])
    known = (ranks[:, None, :] <= np.arange(count)[:, None]).reshape(-1, count)
    entries, joins = (
        np.tile(np.arange(count), n_orders),
        (ranks + count * np.arange(n_orders)[:, None]).ravel(),
    )
    later = ranks.ravel() > 0
    signs = np.append(np.ones(len(joins)), -np.ones(later.sum())) / n_orders
    places = np.append(entries, entries[later]), np.append(joins, joins[later] - 1)
    return known, scipy.sparse.csr_array((signs, places), (count, len(known)))
