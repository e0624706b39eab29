"""From one-against-the-rest scores to class probabilities: a softmax, with one slope and a bias a class."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax


def logits(scores: np.ndarray) -> np.ndarray:
    """Rows × classes, from rows × lines. Two classes have one line, which favours the second."""
    return np.hstack([np.zeros_like(scores), scores]) if scores.shape[1] == 1 else scores


def calibrate(
    scores: np.ndarray, targets: np.ndarray, with_biases: bool
) -> tuple[float, np.ndarray, np.ndarray]:
    """Fit held-out scores to ±1 targets, both lines × rows.

    Returns the slope, what to add to each line's scores first, and each row's log loss.
    """
    classes = logits(targets.T).argmax(axis=1)
    truth = np.eye(max(len(targets), 2))[classes]
    # As in Platt's method, labels are softened a little, so that separable rows give a finite slope.
    truth = (truth * len(truth) + 1) / (len(truth) + truth.shape[1])
    unit = float(scores.std()) or 1.0
    inputs = scores.T / unit

    def log_probabilities(point: np.ndarray) -> np.ndarray:
        return log_softmax(logits(point[0] * inputs + point[1:]), axis=1)

    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        logs = log_probabilities(point)
        errors = (np.exp(logs) - truth)[:, -len(targets) :]
        loss = -(truth * logs).sum() + 0.05 * point[1:] @ point[1:]
        return loss, np.append((errors * inputs).sum(), errors.sum(axis=0) + 0.1 * point[1:])

    bounds = [(1e-3, None), *[(None, None) if with_biases else (0, 0)] * len(targets)]
    point = minimize(objective, np.append(1.0, np.zeros(len(targets))), jac=True, bounds=bounds).x
    slope = float(point[0]) / unit
    return slope, point[1:] / slope, -log_probabilities(point)[np.arange(len(classes)), classes]
