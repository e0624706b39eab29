"""Platt scaling on held-out rows, for a regressor that has learnt two classes."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from pvdask.auto.stacking import CrossFit
from pvdask.model_selection.learner import from_logits
from pvdask.model_selection.metrics import Scorer


def calibrate(outputs: np.ndarray, scorer: Scorer, parts: CrossFit) -> tuple[tuple[float, float], np.ndarray]:
    """A `FittedLearner.link` from all rows, and each row's outputs under a link from other rows."""
    logits = _logits(outputs)

    def fit_and_apply(seen: np.ndarray, own: np.ndarray) -> np.ndarray:
        return recalibrated(outputs[own], _platt(logits[seen], scorer.take(seen)))

    return _platt(logits, scorer), parts.outputs(fit_and_apply)


def recalibrated(outputs: np.ndarray, link: tuple[float, float]) -> np.ndarray:
    return from_logits(link[0] * _logits(outputs) + link[1])


def _logits(outputs: np.ndarray) -> np.ndarray:
    # A fold that lacked a class gives it no probability at all.
    return np.diff(np.log(np.maximum(outputs, 1e-300)))[:, 0]


def _platt(logits: np.ndarray, scorer: Scorer) -> tuple[float, float]:
    """A weak prior on leaving the logits alone keeps a few rows from making them extreme."""
    identity, y = np.array([1.0, 0.0]), scorer.truth[:, 1]
    design = np.column_stack([logits, np.ones(len(y))])
    weights = scorer.weights * len(y) / (scorer.weights.sum() or 1)

    def loss(link: np.ndarray) -> tuple[float, np.ndarray]:
        scores, moved = design @ link, link - identity
        value = weights @ (np.logaddexp(0, scores) - y * scores) + moved @ moved / 2
        return value, (weights * (expit(scores) - y)) @ design + moved

    bounds = [(0.01, None), (None, None)]  # The ranking of rows must not turn over.
    slope, intercept = minimize(loss, identity, jac=True, bounds=bounds, tol=1e-12).x
    return float(slope), float(intercept)
