"""Links: rising functions, fitted to held-out scores, that turn scores into means or into logits."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

from pvdask.io.serialization import saved_as

_KNOTS = 33


@saved_as("karma-link")
@dataclass(frozen=True, eq=False)
class Link:
    """Piecewise linear. Beyond its knots it goes on with the slope 1."""

    scores: np.ndarray
    values: np.ndarray

    def __call__(self, scores: np.ndarray) -> np.ndarray:
        return scores + np.interp(scores, self.scores, self.values - self.scores)


@dataclass(frozen=True, eq=False)
class Calibration:
    # Probabilities are the softmax of slope·link(scores).
    slope: float
    link: Link | None
    log_loss: float


def fit_mean_link(scores: np.ndarray, targets: np.ndarray, weights: np.ndarray | None = None) -> Link:
    """A cubic, for targets that saturate or run away where the scores go on evenly."""
    method: Any = "linear" if weights is None else "inverted_cdf"
    low, high = np.quantile(scores, [0.002, 0.998], weights=weights, method=method)
    knots = np.linspace(low, high, _KNOTS)
    if knots[-1] - knots[0] <= 1e-9 * np.abs(knots).max():
        return Link(knots[:1], knots[:1])

    def powers(points: np.ndarray) -> np.ndarray:
        return np.vander(np.interp(points, knots[[0, -1]], [-1, 1]), 4)

    roots = np.ones(len(scores)) if weights is None else np.sqrt(weights)
    cubic = np.linalg.lstsq(powers(scores) * roots[:, None], (targets - scores) * roots)[0]
    values = knots + powers(knots) @ cubic
    middle = _KNOTS // 2
    below = np.minimum.accumulate(values[middle::-1])[:0:-1]
    return Link(knots, np.append(below, np.maximum.accumulate(values[middle:])))


def logits(scores: np.ndarray) -> np.ndarray:
    """Rows × classes, from rows × outputs. Two classes have one output, which favours the second."""
    return np.hstack([np.zeros_like(scores), scores]) if scores.shape[1] == 1 else scores


def calibrate(
    scores: np.ndarray,
    targets: np.ndarray,
    with_link: bool,
    weights: np.ndarray | None = None,
    n_units: int | None = None,
) -> Calibration:
    """Fit held-out scores to ±1 targets, both outputs × rows.

    Two classes get Platt scaling. More share one monotone link, since a rare class's own bias would be noisy.
    `n_units` is the number of independent groups among the rows.
    """
    classes = logits(targets.T).argmax(axis=1)
    truth = np.eye(max(len(targets), 2))[classes]
    # As in Platt's method, labels are softened a little, so that separable rows give a finite slope.
    n_units = n_units or len(truth)
    truth = (truth * n_units + 1) / (n_units + truth.shape[1])
    shares = np.ones((len(truth), 1)) if weights is None else weights[:, None] / weights.mean()
    two, unit = len(targets) == 1, float(scores.std()) or 1.0

    def extra(points: np.ndarray) -> np.ndarray:
        """For more than two classes, the log of the share that a score between −1 and 1 stands for."""
        return np.ones_like(points) if two else np.log(np.logaddexp(0, 50 * (points + 1)) + 0.1)

    terms = np.stack([scores.T / unit, extra(scores.T)], axis=-1)

    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        logs = log_softmax(logits(terms @ point), axis=1)
        errors = (shares * (np.exp(logs) - truth))[:, -len(targets) :]
        return -(shares * truth * logs).sum(), np.tensordot(errors, terms, 2)

    bounds = [(0.01, None), (None if two else 0, None) if with_link else (0, 0)]
    best = minimize(objective, np.array([1.0, 0.0]), jac=True, bounds=bounds)
    slope, weight = float(best.x[0]) / unit, float(best.x[1])
    if not with_link:
        return Calibration(slope, None, best.fun / len(truth))
    knots = np.unique(
        np.quantile(scores, np.linspace(0, 1, 2 * _KNOTS)).tolist() + np.linspace(-1, 1, _KNOTS).tolist()
    )
    # The mean slope is taken out, so that scores keep about their size.
    values = slope * knots + weight * extra(knots)
    scale = slope if two else float(np.ptp(values) / np.ptp(knots))
    return Calibration(scale, Link(knots, values / scale), best.fun / len(truth))
