"""Sums of products of distinct copies, from which monomials of the clean row are estimated without bias."""

import numpy as np

from pvdask._loops.jit import jit

_TILE = 64


@jit
def distinct_products(copies: np.ndarray, edges: np.ndarray, n_monomials: int) -> np.ndarray:
    """For each row of `copies` (rows × copies × columns), the coefficients of Π (1 + ⟨copy, t⟩) in t.

    An edge (a, b, j) says that monomial a is monomial b times column j. Monomial 0 is the constant, and edges
    come in falling order of degree, so that no copy multiplies itself. A copy of zeros changes nothing.
    """
    n_rows, n_copies, n_columns = copies.shape
    result = np.empty((n_rows, n_monomials))
    # Rows lie along the last axis, so that each edge is one vector operation.
    sums, copy = np.empty((n_monomials, _TILE)), np.zeros((n_columns, _TILE))
    for start in range(0, n_rows, _TILE):
        size = min(_TILE, n_rows - start)
        sums[:] = 0
        sums[0] = 1
        for index in range(n_copies):
            for row in range(size):
                for column in range(n_columns):
                    copy[column, row] = copies[start + row, index, column]
            for edge in range(len(edges)):
                higher, lower, factor = sums[edges[edge, 0]], sums[edges[edge, 1]], copy[edges[edge, 2]]
                for row in range(size):
                    higher[row] += lower[row] * factor[row]
        for row in range(size):
            for monomial in range(n_monomials):
                result[start + row, monomial] = sums[monomial, row]
    return result
