"""The primal loss of the problem in problem.py, for rows whose diagonal the features partly miss."""

from dataclasses import dataclass

import numpy as np

from pvdask.karma.problem import Loss, encode_targets

# A Hessian that leaves out the rows just past a rounded corner gives steps that overshoot.
_REACH = 3


@dataclass(frozen=True)
class RowLoss:
    """The loss of a residual e is the largest a·e − ε|a| − ½ρa² within the row's bounds on a.

    ρ is the loss's own ridge over the row's weight, plus what is missed of its diagonal. So for a squared
    loss the miss lowers the row's weight, and for the others it rounds the corner.
    """

    loss: Loss
    n_classes: int
    # What is taken from every number, and what every row's weight is divided by.
    offset: float
    unit_weight: float
    # A corner is rounded over at least this length of residual.
    smoothing: float = 0.0

    @property
    def is_ridge(self) -> bool:
        return self.loss.is_quadratic and not self.loss.epsilon and not self.loss.name.endswith("hinge")

    def at(self, scores: np.ndarray, y: np.ndarray, weights: np.ndarray, missed: np.ndarray) -> "Responses":
        """`scores` has the shape (outputs, rows)."""
        targets, strengths = encode_targets(y, self.n_classes), weights * (self.loss.C / self.unit_weight)
        residuals = targets - self.offset - scores
        if self.loss.name.endswith("hinge"):
            excess, signs = np.maximum(residuals * targets, 0), targets
        else:
            excess, signs = np.maximum(np.abs(residuals) - self.loss.epsilon, 0), np.sign(residuals)
        if self.loss.is_quadratic:
            ridges = missed + 0.5 / strengths
            return Responses(excess, signs, ridges, ridges, np.inf)
        return Responses(excess, signs, missed, np.maximum(missed, self.smoothing / strengths), strengths)


@dataclass(frozen=True, eq=False)
class Responses:
    # How far each residual is past the margin, and on which side.
    excess: np.ndarray
    signs: np.ndarray
    # For each row: ρ, ρ with smoothing, and the bound on a.
    ridges: np.ndarray
    smooth_ridges: np.ndarray
    bounds: np.ndarray | float

    def totals(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The smoothed loss of each output, the duality gap that smoothing opens, and each row's a."""
        sizes = np.minimum(self.excess / self.smooth_ridges, self.bounds)
        smooth, slack = self._total(sizes, self.smooth_ridges), np.zeros(len(sizes))
        if self.smooth_ridges is not self.ridges:
            best = np.minimum(self.excess / np.maximum(self.ridges, 1e-200), self.bounds)
            slack = self._total(best, self.ridges) - self._total(sizes, self.ridges)
        return smooth, slack, sizes * self.signs

    @property
    def is_curved(self) -> np.ndarray:
        """Where the smoothed loss's second derivative is 1/ρ, and not 0, or may be after a step."""
        return (self.excess > 0) & (self.excess < _REACH * self.smooth_ridges * self.bounds)

    def _total(self, sizes: np.ndarray, ridges: np.ndarray) -> np.ndarray:
        return np.vecdot(sizes, self.excess - ridges * sizes / 2)
