"""Penalised losses on Nyström features, minimised in the primal: the unknowns are as many as the centres."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import cho_solve
from scipy.special import expit, log_softmax, softmax

from pvdask.karma.learned.evidence import cholesky

SQUARED, HUBER, LOGISTIC = "squared", "huber", "logistic"
_MOST_STEPS, _MOST_DIRECTIONS = 15, 30


@dataclass(frozen=True, eq=False)
class PrimalLoss:
    """Of scores and targets with the shape (rows, outputs). Classes are ±1, one-vs-rest."""

    name: str
    # Added to the scores: the constant model's.
    offset: np.ndarray
    # The residual at which Huber's loss turns from quadratic to linear.
    knee: float = np.inf

    def values(self, scores: np.ndarray, targets: np.ndarray) -> np.ndarray:
        scores = scores + self.offset
        if self.name != LOGISTIC:
            errors = np.abs(scores - targets)
            inner = np.minimum(errors, self.knee)
            return (inner * (errors - inner / 2)).sum(axis=1)
        if targets.shape[1] == 1:
            return np.logaddexp(0, -targets * scores)[:, 0]
        return -log_softmax(scores, axis=1)[targets > 0]

    def slopes(self, scores: np.ndarray, targets: np.ndarray) -> np.ndarray:
        if self.name != LOGISTIC:
            return np.clip(scores + self.offset - targets, -self.knee, self.knee)
        return self._chances(scores) - (targets > 0)

    def curvatures(self, scores: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """The Hessian's diagonal. For Huber's loss, the weights of iteratively reweighted least squares."""
        if self.name != LOGISTIC:
            return 1 / np.maximum(np.abs(scores + self.offset - targets) / self.knee, 1)
        return (chances := self._chances(scores)) * (1 - chances)

    def _chances(self, scores: np.ndarray) -> np.ndarray:
        scores = scores + self.offset
        # The floor keeps out subnormal numbers.
        return (expit(scores) if scores.shape[1] == 1 else softmax(scores, axis=1)) + 1e-12


@dataclass(frozen=True, eq=False)
class Solution:
    coefficients: np.ndarray
    steps: int = 1
    # What the last step gained, as a share of the objective.
    gain: float = 0.0


@dataclass(frozen=True, eq=False)
class Primal:
    """Minimise Σ weight·loss(features @ B, target) + ridge·‖B‖²/2. A held-out row has the weight 0."""

    features: np.ndarray
    targets: np.ndarray
    weights: np.ndarray
    # A problem on the same features with some of these weights at 0, whose work is then not repeated.
    part: "Primal | None" = None

    @cached_property
    def gram(self) -> np.ndarray:
        if self.part is None:
            return self.weighted_gram(self.weights)
        return self.part.gram + self.weighted_gram(self.weights - self.part.weights)

    def weighted_gram(self, weights: np.ndarray) -> np.ndarray:
        total = np.zeros((self.features.shape[1],) * 2, np.float32)
        used = np.flatnonzero(weights)
        for rows in np.split(used, range(4096, len(used), 4096)):
            scaled = self.features[rows] * np.sqrt(weights[rows, None], dtype=np.float32)
            total += scaled.T @ scaled
        return total

    def scores(self, coefficients: np.ndarray) -> np.ndarray:
        return self.features @ coefficients.astype(np.float32)

    def solve(self, loss: PrimalLoss, ridge: float, start: np.ndarray | None, tolerance: float) -> Solution:
        if loss.name == SQUARED:
            return Solution(_divide(cholesky(self.gram, ridge), self._total(self.targets - loss.offset)))
        point = np.zeros((self.features.shape[1], self.targets.shape[1])) if start is None else start
        scores = self.scores(point)
        objective, divide = self._objective(loss, ridge, point, scores), None
        for step in range(1, _MOST_STEPS + 1):  # noqa: B007
            divide = divide or self._preconditioner(loss.curvatures(scores, self.targets), ridge)
            move = self._newton_move(loss, ridge, point, scores, divide)
            change, before = self.scores(move), objective
            for length in 0.5 ** np.arange(10):
                if (
                    objective := self._objective(loss, ridge, point + length * move, scores + length * change)
                ) <= before:
                    break
            point, scores = point + length * move, scores + length * change
            if before - objective <= 3 * tolerance * objective:
                break
        return Solution(point, step, max(before - objective, 0) / max(objective, 1e-300))

    def _newton_move(
        self,
        loss: PrimalLoss,
        ridge: float,
        point: np.ndarray,
        scores: np.ndarray,
        divide: Callable[[np.ndarray], np.ndarray],
    ) -> np.ndarray:
        """By a few steps of preconditioned conjugate gradients."""
        curvatures = loss.curvatures(scores, self.targets)
        chances = loss.slopes(scores, self.targets) + (self.targets > 0)
        is_softmax = self.targets.shape[1] > 1
        move, residual = np.zeros_like(point), -self._total(loss.slopes(scores, self.targets)) - ridge * point
        direction = divide(residual)
        size = first = np.vdot(residual, direction)
        for _ in range(_MOST_DIRECTIONS):
            if size <= 0.05 * first:
                break
            change = self.scores(direction)
            bent = (
                chances * (change - np.vecdot(chances, change)[:, None])
                if is_softmax
                else curvatures * change
            )
            image = self._total(bent) + ridge * direction
            length = size / np.vdot(direction, image)
            move, residual = move + length * direction, residual - length * image
            size, before = np.vdot(residual, divided := divide(residual)), size
            direction = divided + size / before * direction
        return move

    def _preconditioner(self, curvatures: np.ndarray, ridge: float) -> Callable[[np.ndarray], np.ndarray]:
        """The inverse Hessian, were all rows of the mean curvature. With few rows, its diagonal must do."""
        typical = np.average(curvatures, 0, self.weights)
        if len(self.features) > 2 * self.features.shape[1]:
            factor = cholesky(self.gram, ridge / typical.mean())
            return lambda residual: _divide(factor, residual) / np.sqrt(typical * typical.mean())
        return lambda residual: residual / (self.gram.diagonal()[:, None] * typical + ridge)

    def _total(self, by_row: np.ndarray) -> np.ndarray:
        return ((by_row * self.weights[:, None]).astype(np.float32).T @ self.features).T

    def _objective(self, loss: PrimalLoss, ridge: float, point: np.ndarray, scores: np.ndarray) -> float:
        return float(self.weights @ loss.values(scores, self.targets) + ridge * np.vdot(point, point) / 2)


def _divide(factor: np.ndarray, right: np.ndarray) -> np.ndarray:
    return cho_solve((factor, True), right.astype(factor.dtype), check_finite=False).astype(float)
