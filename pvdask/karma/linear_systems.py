"""Linear systems of a kernel: by Cholesky where one task holds it, else by a Krylov method.

A distributed product is dear, so every one is remembered. Each solve is the best within all the
directions so far: block conjugate gradients that keeps its progress when the right side or ρ changes.
"""

from typing import Any, Protocol

import numpy as np
from scipy.linalg import get_lapack_funcs

from pvdask.exceptions import RunError

_BASIS_BYTES = 2**27
_MOST_DIRECTIONS = 256


class Operator(Protocol):
    kept_share: float

    def multiply(self, vectors: np.ndarray) -> np.ndarray:
        """The kernel's product with each row of `vectors`, which has unit length."""


class Preconditioner:
    """The inverse of F Fᵀ + (ρ + rest)·I, for a Nyström sketch F Fᵀ that misses `rest` of a diagonal."""

    def __init__(self, factor: np.ndarray, gram: np.ndarray, trace: float) -> None:
        """`factor` is F, whose columns are centred here, in place; `gram` is FᵀF."""
        self._rest = max(trace - float(np.trace(gram)), 0) / len(factor)
        means = factor.mean(axis=0, dtype=float)
        factor -= means.astype(factor.dtype)
        self._factor = factor
        self._spectrum, self._axes = np.linalg.eigh(gram - len(factor) * np.outer(means, means))

    def apply(self, residuals: np.ndarray, rho: float) -> np.ndarray:
        # The second term keeps rounding in the largest directions from passing for signal.
        floor = rho + self._rest + 1e-6 * self._spectrum[-1]
        along = (residuals.astype(self._factor.dtype) @ self._factor) @ self._axes
        weights = (along / (np.maximum(self._spectrum, 0) + floor)) @ self._axes.T
        return residuals - weights.astype(self._factor.dtype) @ self._factor.T


class Krylov:
    is_exact = False

    def __init__(self, operator: Operator, preconditioner: Preconditioner, shape: tuple[int, int]) -> None:
        """`shape` is that of the right sides."""
        self._operator, self._preconditioner = operator, preconditioner
        capacity = max(min(_BASIS_BYTES // (16 * shape[1]), _MOST_DIRECTIONS), 6 * shape[0])
        # Orthonormal directions that sum to zero, their products with the kernel, and the kernel among them.
        self._basis, self._products = np.empty((2, capacity, shape[1]))
        self._reduced = np.empty((0, 0))
        self.kept_share: float | None = None

    @property
    def memory(self) -> Any:
        return self._basis[: len(self._reduced)], self._products[: len(self._reduced)], self._reduced

    @memory.setter
    def memory(self, saved: Any) -> None:
        if saved is not None:
            size = len(saved[2])
            self._basis[:size], self._products[:size], self._reduced = saved

    def solve(self, right: np.ndarray, rho: float, also: np.ndarray | None) -> tuple[np.ndarray, ...]:
        """One pass, so the answer is approximate. K·also is exact."""
        right = _centred(right)
        weights = self._weights(right, rho)
        basis, products, _ = self.memory
        residuals = _centred(right - weights @ products - rho * (weights @ basis))
        wanted = self._preconditioner.apply(residuals, rho)
        if also is not None:
            wanted = np.vstack([also, wanted])
        if len(basis) + len(wanted) > len(self._basis):
            self._shrink(weights)
        self._extend(wanted)
        weights = self._weights(right, rho)
        basis, products, _ = self.memory
        return weights @ basis, weights @ products, *([] if also is None else [(also @ basis.T) @ products])

    def _weights(self, right: np.ndarray, rho: float) -> np.ndarray:
        basis, _, reduced = self.memory
        return np.linalg.solve(reduced + rho * np.eye(len(reduced)), basis @ right.T).T

    def _extend(self, wanted: np.ndarray) -> None:
        basis, _, reduced = self.memory
        fresh = _centred(wanted)
        fresh /= np.maximum(np.linalg.norm(fresh, axis=1, keepdims=True), 1e-300)
        for _ in range(2):  # The second time mends the rounding of the first.
            fresh = _orthonormal(_centred(fresh - (fresh @ basis.T) @ basis))
        if not len(fresh):
            return
        old, new = len(basis), len(basis) + len(fresh)
        self._basis[old:new], self._products[old:new] = fresh, self._operator.multiply(fresh)
        self.kept_share = self._operator.kept_share
        border = self._products[old:new] @ self._basis[:new].T
        corner = (border[:, old:] + border[:, old:].T) / 2
        self._reduced = np.block([[reduced, border[:, :old].T], [border[:, :old], corner]])

    def _shrink(self, weights: np.ndarray) -> None:
        """Keep the present solution and the newest directions."""
        basis, products, reduced = self.memory
        newest = np.eye(len(basis))[-(len(self._basis) // 3) :]
        kept = np.linalg.qr(np.vstack([weights, newest]).T)[0].T
        self.memory = kept @ basis, kept @ products, kept @ reduced @ kept.T


def _centred(vectors: np.ndarray) -> np.ndarray:
    return vectors - vectors.mean(axis=1, keepdims=True)


def _orthonormal(vectors: np.ndarray) -> np.ndarray:
    """A basis of the vectors' span, less the directions that are mere rounding."""
    squares, axes = np.linalg.eigh(vectors @ vectors.T)
    kept = squares > 1e-14
    return (axes[:, kept] / np.sqrt(squares[kept])).T @ vectors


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
