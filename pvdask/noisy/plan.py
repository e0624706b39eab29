"""How a row's copies are shared among the independent estimates that its gradient needs."""

from dataclasses import dataclass

import numpy as np

from pvdask.noisy.series import Series

_FIXED_LOSS_TERMS = 3
_HIGHEST_DEGREE = {"squared": 8, "poisson": 4}
# Stored copies that reach this degree are used as they are, and not topped up.
_ENOUGH_DEGREE = {"squared": 5, "poisson": 3}
_HIGHEST_RANDOM_DEGREE = 6


@dataclass(frozen=True, eq=False)
class Draws:
    """For some rows, their numbers of feature estimates. For each estimate, what its series drew."""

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
        """What each row needs."""
        return np.add.reduceat(
            self.factor_copies + 2 * self.pairs, np.cumsum(self.estimates) - self.estimates
        )


@dataclass(frozen=True)
class Plan:
    """One feature estimate gives the gradient its direction, and `loss` more give the loss's derivative.

    A feature estimate takes `factors` copies for its monomials, and the Gaussian's `pairs` for exp(−γ‖x‖²).
    """

    degree: int
    loss: Series
    factors: Series
    pairs: Series | None

    @classmethod
    def of(cls, kernel: str, loss: str, estimator: str, p: float, degree: int | None, copies: int) -> "Plan":
        fixed_terms = _FIXED_LOSS_TERMS * (estimator == "fixed")
        terms = Series(1, None) if loss == "squared" else Series(fixed_terms, p)
        if estimator == "random":
            highest = min(_HIGHEST_DEGREE[loss], _HIGHEST_RANDOM_DEGREE)
            return cls(degree or highest, terms, Series(0, p), Series(0, p) if kernel == "rbf" else None)
        each = copies // (1 + terms.fixed)
        pairs = max(each // 4, 1) * (kernel == "rbf")
        factors = max(each - 2 * pairs, degree or 1)
        highest = degree or min(factors, _HIGHEST_DEGREE[loss])
        return cls(highest, terms, Series(factors, None), Series(pairs, p) if pairs else None)

    @property
    def fixed_copies(self) -> int:
        return (1 + self.loss.fixed) * (self.factors.fixed + 2 * (self.pairs.fixed if self.pairs else 0))

    @property
    def is_random(self) -> bool:
        return any(series and series.p for series in (self.loss, self.factors, self.pairs))

    def suits(self, stored: int, loss: str, degree: int | None) -> bool:
        return self.fixed_copies <= stored and self.degree >= (degree or _ENOUGH_DEGREE[loss])

    def draw(self, n_rows: int, generator: np.random.Generator) -> Draws:
        estimates = 1 + self.loss.draw(n_rows, generator)
        total = int(estimates.sum())
        pairs = self.pairs.draw(total, generator) if self.pairs else np.zeros(total, np.int64)
        return Draws(
            estimates, self.factors.draw(total, generator), pairs, max(self.degree, self.factors.fixed)
        )
