"""What the gaps of a row probably hold, and which of them its source would have had anyway."""

from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from pvdask._loops.gaussian import condition
from pvdask.io.serialization import saved_as

_EM_STEPS = 3
# Multiplications that one step of expectation-maximisation may take.
_EM_WORK = 3e8
_PATTERNS = 12
# The shares of a row's entries, lost beyond the usual gaps, for which models are calibrated.
LEVELS = np.array([0, 0.25, 0.55, 0.9])
# The rates at which entries may have been lost beyond a source's own gaps, and their prior odds.
_LOSS_RATES, _LOSS_ODDS = np.array([0, 0.1, 0.3, 0.5, 0.7, 0.9]), np.array([200, 2, 1, 1, 1, 1])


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
        ridge = 0.002 + 0.5 * seen.sum(axis=1).mean() / (n_rows * max(seen.mean(), 0.1))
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
        pulls = np.ascontiguousarray(np.where(missing, 0, scores - self.mean) @ self.precision)
        precision = np.ascontiguousarray(self.precision)
        means, variances = condition(
            missing, pulls, precision, skipped, np.empty((0, 0)) if total is None else total
        )
        return np.where(missing, means + self.mean.astype(np.float32), scores), variances


@saved_as("gap-mixture")
@dataclass(frozen=True, eq=False)
class GapMixture:
    """The training rows' patterns of gaps, as a mixture of Bernoulli distributions.

    A gap can be informative, as when a test was not thought necessary. One that arose at random is not.
    """

    # Shape (patterns, columns).
    rates: np.ndarray
    shares: np.ndarray

    @classmethod
    def fit(cls, missing: np.ndarray) -> "GapMixture":
        gaps = missing.astype(float)
        overall = (gaps.sum(axis=0) + 0.1) / (len(gaps) + 0.2)
        # Each pattern starts from the row that is least like those before it.
        starts, distances = [], np.abs(gaps - overall).sum(axis=1)
        for _ in range(_PATTERNS):
            starts.append(gaps[np.argsort(distances, kind="stable")[int(0.95 * len(gaps))]])
            distances = np.minimum(distances, np.abs(gaps - starts[-1]).sum(axis=1))
        model = cls(np.vstack([overall, 0.7 * np.array(starts) + 0.3 * overall]), np.ones(_PATTERNS + 1))
        for _ in range(8):
            belongs = _posterior(gaps, model.rates, model.shares)
            counts = belongs.sum(axis=0) + 1
            model = cls((belongs.T @ gaps + overall) / counts[:, None], counts / counts.sum())
        return model

    def explain(self, missing: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The chance that each gap is the source's own, and each row's expected rate of further loss."""
        rates = self.rates + (1 - self.rates) * _LOSS_RATES[:, None, None]
        flat, gaps = rates.reshape(-1, rates.shape[2]), missing.astype(float)
        belongs = _posterior(gaps, flat, np.outer(_LOSS_ODDS, self.shares).ravel())
        own = (self.rates / rates).reshape(flat.shape)
        return gaps * (belongs @ own), belongs @ np.repeat(_LOSS_RATES, len(self.shares))


def level_weights(lost: np.ndarray) -> np.ndarray:
    """Shape (rows, levels): how near each row is to each of the LEVELS, for linear interpolation."""
    return np.column_stack([np.interp(lost, LEVELS, corner) for corner in np.eye(len(LEVELS))])


def _posterior(gaps: np.ndarray, rates: np.ndarray, odds: np.ndarray) -> np.ndarray:
    rates = np.clip(rates, 1e-6, 1 - 1e-6)
    slopes, levels = np.log(rates / (1 - rates)).T, np.log1p(-rates).sum(axis=1) + np.log(odds)
    logs = gaps @ slopes + levels
    return softmax(logs, axis=1)
