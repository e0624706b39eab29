"""What the gaps of a row probably hold, under a multivariate normal distribution."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pvdask._loops.gaussian import condition
from pvdask.io.serialization import saved_as

_EM_STEPS = 3
# Multiplications that one step of expectation-maximisation may take.
_EM_WORK = 3e8


@saved_as("gaussian-imputer")
@dataclass(frozen=True, eq=False)
class GaussianImputer:
    """A multivariate normal distribution of standardised columns, in which NaN is missing."""

    mean: np.ndarray
    precision: np.ndarray

    @classmethod
    def fit(cls, scores: np.ndarray) -> "GaussianImputer":
        """Expectation-maximisation, from the covariance of the pairs that were seen together."""
        seen, (n_rows, width) = ~np.isnan(scores), scores.shape
        filled, mask = np.where(seen, scores, 0), seen.astype(scores.dtype)
        pairs = mask.T @ mask
        covariance = (filled.T @ filled + 5 * np.eye(width)) / (pairs + 5)
        # The ridge stands for the sampling error of a regression on the other columns.
        ridge = 0.002 + 0.5 * seen.sum(axis=1).mean() / (n_rows * max(seen.sum() / max(seen.size, 1), 0.1))
        spectrum, axes = np.linalg.eigh(covariance.astype(float))
        floor = max(ridge, -spectrum.min(initial=0) / 2)
        model = cls(np.zeros(width), (axes / (np.maximum(spectrum, 0) + floor)) @ axes.T)
        # The rows are in a random order, so the first ones are a sample.
        affordable = np.cumsum((~seen).sum(axis=1) ** 3 / 2 + width**2 / 8) <= _EM_WORK
        if seen.all() or affordable.sum() < min(n_rows, 10 * width) * 0.8:
            return model
        scores = scores[affordable]
        for _ in range(_EM_STEPS):
            total = np.zeros((width, width))
            filled = model.fill(scores, total)[0].astype(float)
            mean = filled.mean(axis=0)
            spread = (filled - mean).T @ (filled - mean) + total + np.tril(total, -1).T
            # The conditional covariances already hold the ridge, so only observed entries get it again.
            model = cls(
                mean,
                np.linalg.inv(spread / len(scores) + np.diag(ridge * np.maximum(seen.mean(axis=0), 0.1))),
            )
        return model

    def fill(
        self, scores: np.ndarray, total: np.ndarray | None = None, skipped: int = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """The rows with conditional means in their gaps, and the variances past `skipped` columns."""
        missing = np.ascontiguousarray(np.isnan(scores))
        if not np.count_nonzero(missing):
            return scores.copy(), np.zeros(scores.shape, np.float32)
        centred, precision = np.where(missing, 0, scores - self.mean), np.ascontiguousarray(self.precision)
        pulls, total = np.ascontiguousarray(centred @ precision), np.empty((0, 0)) if total is None else total
        rows = missing, np.ascontiguousarray(centred, float), pulls
        means, variances = condition(*rows, precision, self._covariance, skipped, total)
        return np.where(missing, means + self.mean.astype(np.float32), scores), variances

    @cached_property
    def _covariance(self) -> np.ndarray:
        return np.ascontiguousarray(np.linalg.inv(self.precision))
