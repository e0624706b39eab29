"""How many copies of a row an unbiased gradient needs, and how they are divided among its estimates.

A product of n distinct copies estimates E[X]ⁿ. A random number of copies reaches every term of a power
series, and each term is weighted by the inverse probability of reaching it (Singh, 1964).
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import comb, factorial


@dataclass(frozen=True)
class SeriesEstimator:
    """Estimates a power series from `fixed` + N copies, with P(N ≥ n) = p⁻ⁿ, or N = 0 without `p`.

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
    """Cut `values` into runs, one in each row of the result, padded with zeros."""
    slots = np.arange(counts.max(initial=0))
    filled = slots < counts[:, None]
    result = np.zeros((*filled.shape, *values.shape[1:]), values.dtype)
    result[filled] = values[(starts[:, None] + step * slots)[filled]]
    return result


_FIXED_LOSS_TERMS = 3
_HIGHEST_DEGREE = {"squared": 8, "poisson": 4}
# Stored copies that reach this degree are used as they are, and not topped up.
_ENOUGH_DEGREE = {"squared": 5, "poisson": 3}
_HIGHEST_RANDOM_DEGREE = 6


@dataclass(frozen=True, eq=False)
class CopyCounts:
    """The number of feature estimates of each row, and of factors and pairs in each estimate."""

    estimates: np.ndarray
    factors: np.ndarray
    pairs: np.ndarray
    degree: int

    @property
    def factor_copies(self) -> np.ndarray:
        """A lone term beyond the model's degree is zero, and takes no copies."""
        return self.factors * (self.factors <= self.degree)

    @property
    def copies(self) -> np.ndarray:
        """The number of copies that each row needs."""
        return np.add.reduceat(
            self.factor_copies + 2 * self.pairs, np.cumsum(self.estimates) - self.estimates
        )


@dataclass(frozen=True)
class CopyAllocation:
    """One feature estimate gives the gradient its direction, and `loss` more give the loss's derivative.

    A feature estimate takes `factors` copies for its monomials, and the Gaussian's `pairs` for exp(−γ‖x‖²).
    """

    degree: int
    loss: SeriesEstimator
    factors: SeriesEstimator
    pairs: SeriesEstimator | None

    @classmethod
    def of(
        cls, kernel: str, loss: str, estimator: str, p: float, degree: int | None, copies: int
    ) -> "CopyAllocation":
        fixed_terms = _FIXED_LOSS_TERMS * (estimator == "fixed")
        terms = SeriesEstimator(1, None) if loss == "squared" else SeriesEstimator(fixed_terms, p)
        if estimator == "random":
            highest = min(_HIGHEST_DEGREE[loss], _HIGHEST_RANDOM_DEGREE)
            return cls(
                degree or highest,
                terms,
                SeriesEstimator(0, p),
                SeriesEstimator(0, p) if kernel == "rbf" else None,
            )
        each = copies // (1 + terms.fixed)
        pairs = max(each // 4, 1) * (kernel == "rbf")
        factors = max(each - 2 * pairs, degree or 1)
        highest = degree or min(factors, _HIGHEST_DEGREE[loss])
        return cls(
            highest, terms, SeriesEstimator(factors, None), SeriesEstimator(pairs, p) if pairs else None
        )

    @property
    def fixed_copies(self) -> int:
        return (1 + self.loss.fixed) * (self.factors.fixed + 2 * (self.pairs.fixed if self.pairs else 0))

    @property
    def is_random(self) -> bool:
        return any(series and series.p for series in (self.loss, self.factors, self.pairs))

    def suits(self, stored: int, loss: str, degree: int | None) -> bool:
        return self.fixed_copies <= stored and self.degree >= (degree or _ENOUGH_DEGREE[loss])

    def draw(self, n_rows: int, generator: np.random.Generator) -> CopyCounts:
        estimates = 1 + self.loss.draw(n_rows, generator)
        total = int(estimates.sum())
        pairs = self.pairs.draw(total, generator) if self.pairs else np.zeros(total, np.int64)
        return CopyCounts(
            estimates, self.factors.draw(total, generator), pairs, max(self.degree, self.factors.fixed)
        )
