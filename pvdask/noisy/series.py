"""Unbiased estimates of a power series in E[X], from independent copies of X (Singh, 1964).

A product of n distinct copies estimates E[X]ⁿ. A random number of copies reaches every n, and a term is
weighted by the inverse of the chance to reach it.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import comb, factorial


@dataclass(frozen=True)
class Series:
    """How many copies an estimate takes: `fixed` and then N more, with P(N ≥ n) = p⁻ⁿ. No `p`, no more.

    With no fixed copies it is the paper's estimator, which keeps term N alone. Otherwise every term that the
    copies reach is kept, as the mean over all its products, which has far less variance.
    """

    fixed: int
    p: float | None

    def draw(self, size: int, generator: np.random.Generator) -> np.ndarray:
        more = np.zeros(size, np.int64) if self.p is None else generator.geometric(1 - 1 / self.p, size) - 1
        return self.fixed + more

    def weights(self, counts: np.ndarray, top: int) -> np.ndarray:
        """For each count and each n up to `top`, what turns the sum of products of n copies into term n."""
        degrees, (levels, places) = np.arange(top + 1), np.unique(counts[:, None], return_inverse=True)
        levels, p = levels[:, None], float(self.p or 1)
        if self.fixed == 0:
            table = (degrees == levels) * p ** (degrees + 1) / (p - 1)
        else:
            table = (degrees <= levels) * p ** np.maximum(degrees - self.fixed, 0)
        return (table / np.maximum(comb(levels, degrees), 1))[places.ravel()]

    def exponential(self, copies: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """exp(E[X]), for copies as estimates × copies × any further axes, padded with zeros."""
        top = copies.shape[1]
        sums = np.zeros((top + 1, len(copies), *copies.shape[2:]))
        sums[0] = 1
        for index in range(top):
            live = counts > index
            sums[1 : index + 2, live] += sums[: index + 1, live] * copies[live, index]
        return np.einsum("en,ne...->e...", self.weights(counts, top) / factorial(np.arange(top + 1)), sums)


def padded(values: np.ndarray, starts: np.ndarray, counts: np.ndarray, step: int = 1) -> np.ndarray:
    """Runs of `values`, a line a run, filled up with zeros."""
    slots = np.arange(counts.max(initial=0))
    filled = slots < counts[:, None]
    result = np.zeros((*filled.shape, *values.shape[1:]), values.dtype)
    result[filled] = values[(starts[:, None] + step * slots)[filled]]
    return result
