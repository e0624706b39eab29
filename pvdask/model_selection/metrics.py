"""How good outputs are, and how sure that is: for the search, the comparison, the gate and the report."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.stats import binomtest


@dataclass(frozen=True)
class Metric:
    name: str
    # Each row's loss, from outputs and truth with the shape (rows, outputs).
    losses: Callable[[np.ndarray, np.ndarray], np.ndarray]
    # The score is the mean loss to this power.
    power: float = 1.0

    def score(self, outputs: np.ndarray, truth: np.ndarray) -> float:
        return float(self.losses(outputs, truth).mean() ** self.power)

    def with_interval(self, outputs: np.ndarray, truth: np.ndarray) -> dict[str, float]:
        """The score, and its 95% confidence interval."""
        losses = self.losses(outputs, truth)
        if self is ERROR:
            low, high = binomtest(int(losses.sum()), len(losses)).proportion_ci(method="wilson")
        else:
            margin = 1.96 * losses.std() / np.sqrt(len(losses))
            low, high = np.maximum([losses.mean() - margin, losses.mean() + margin], 0) ** self.power
        return {"score": self.score(outputs, truth), "low": float(low), "high": float(high)}


def squared_errors(outputs: np.ndarray, truth: np.ndarray) -> np.ndarray:
    return ((outputs - truth) ** 2).sum(axis=1)


def _mistakes(outputs: np.ndarray, truth: np.ndarray) -> np.ndarray:
    return (outputs.argmax(axis=1) != truth.argmax(axis=1)).astype(float)


RMSE = Metric("rmse", squared_errors, power=0.5)
ERROR = Metric("error", _mistakes)


def default_metric(n_classes: int) -> Metric:
    return ERROR if n_classes else RMSE


def clearly_lower(losses: np.ndarray, rival: np.ndarray, standard_errors: float) -> bool:
    """Whether paired losses beat their rival's by more than chance and a trifle."""
    if not np.isfinite(rival).all() or not np.isfinite(losses).all():
        return bool(np.isfinite(losses).all())
    gains = rival - losses
    return bool(gains.mean() > standard_errors * gains.std() / np.sqrt(len(gains)) + 2e-4 * rival.mean())
