"""Linear solves with a kernel matrix that one task can hold."""

from typing import Any

import numpy as np
from scipy.linalg import get_lapack_funcs

from pvdask.core.errors import RunError


class Cholesky:
    is_exact = True
    kept_share: float | None = 1.0
    memory: Any = None

    def __init__(self, gram: np.ndarray) -> None:
        self._gram, self._rho = gram, np.nan

    def solve(self, right: np.ndarray, rho: float, also: np.ndarray | None = None) -> tuple[np.ndarray, ...]:
        if rho != self._rho:
            self._factorise(rho)
        free = self._divide(right)
        shifts = free.sum(axis=1, keepdims=True) / self._of_ones.sum()
        a = free - shifts * self._of_ones
        products = [] if also is None else [(also.astype(self._gram.dtype) @ self._gram).astype(float)]
        return a, right - shifts - self._ridge * a, *products

    def leave_one_out(self, targets: np.ndarray, alpha: float) -> np.ndarray:
        """What ridge regression with an intercept predicts for each row when it is fitted on the others."""
        a = self.solve(targets, alpha)[0]
        (invert,) = get_lapack_funcs(("trtri",), (self._factor,))
        inverse, self._rho = invert(self._factor, lower=True, overwrite_c=True)[0], np.nan
        diagonal = np.einsum("ij,ij->j", inverse, inverse) - self._of_ones[0] ** 2 / self._of_ones.sum()
        return targets - a / np.maximum(diagonal, 1e-300)

    def _factorise(self, rho: float) -> None:
        (factorise,) = get_lapack_funcs(("potrf",), (self._gram,))
        # Rounding can leave a singular kernel slightly indefinite. The least ridge that hides it is used.
        noise = np.finfo(self._gram.dtype).eps * (np.trace(self._gram) or 1)
        for self._ridge in (rho, rho + noise, rho + 100 * noise):
            shifted = self._gram.copy().T
            shifted[np.diag_indices(len(shifted))] += self._ridge
            self._factor, failed = factorise(shifted, lower=True, overwrite_a=True)
            if not failed:
                self._rho, self._of_ones = rho, self._divide(np.ones((1, len(shifted))))
                return
        raise RunError(
            "The kernel overflowed, so there is no model. Scale the data down, or lower the degree."
        )

    def _divide(self, right: np.ndarray) -> np.ndarray:
        (solve,) = get_lapack_funcs(("potrs",), (self._factor,))
        found, _ = solve(self._factor, right.T.astype(self._factor.dtype), lower=True)
        return found.T.astype(float, order="C")
