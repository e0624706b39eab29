"""The work on the pool: the rows, up to some tens of thousands, that one task holds.

Several functions are fitted: one for each loss on the rows as they are, and one on masked copies of them.
Held-out rows, masked to each level, choose their ridges and then the weights with which they are stacked.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from dask.sizeof import sizeof
from scipy.optimize import minimize

from pvdask.karma.learned.evidence import Dependence, learn_weights
from pvdask.karma.learned.kernel import LearnedKernel
from pvdask.karma.learned.neighbours import MOST_COLUMNS, Neighbours
from pvdask.karma.learned.predictor import Centres
from pvdask.karma.learned.primal import HUBER, LOGISTIC, SQUARED, Primal, PrimalLoss, Solution
from pvdask.model_selection.metrics import clearly_lower
from pvdask.preprocessing.encoding import Encoded, TableEncoder
from pvdask.preprocessing.imputation import LEVELS, level_weights
from pvdask.preprocessing.ranges import fences

THIN = "thin"
_STEPS = 32
_COMPRESSED_ROWS = 8192
_FEWEST_NEIGHBOURS = 200
_THIN_CENTRES, _THIN_ROWS, _MOST_COPIES = 512, 3072, 5
# The precision of the prior on stacking weights.
_PRIOR_STRENGTH = 3.0
_PROBED_ROWS, _JUDGED_ROWS = 768, 8192
# Ridges are tried in steps of this factor, at most so many from the one that the evidence suggests.
_RIDGE_STEP, _MOST_RIDGE_STEPS = 4.0, 3


@dataclass(frozen=True)
class Request:
    is_classes: bool
    # By loss, where the user has fixed that of the final solve.
    ridges: dict[str, float]
    # None follows the noise and the effort.
    centres: int | None
    effort: float
    tolerance: float
    seed: int
    # Whether the pool holds all the rows.
    is_whole: bool
    # See `FitContext.is_trial`.
    is_trial: bool


@dataclass(frozen=True, eq=False)
class Pool:
    """Rows in a random order, so that the first ones are a sample."""

    request: Request
    encoder: TableEncoder
    # As given, with their cross-fitted target statistics.
    rows: np.ndarray
    encoded: Encoded
    targets: np.ndarray
    weights: np.ndarray
    dependence: Dependence
    kernel: LearnedKernel
    # Masked copies, and the row of each.
    thin: Encoded
    originals: np.ndarray
    # None if the pool is only a sample of the rows.
    neighbours: Neighbours | None

    @classmethod
    def of(
        cls,
        request: Request,
        encoder: TableEncoder,
        rows: np.ndarray,
        targets: np.ndarray,
        weights: np.ndarray,
        dependence: Dependence,
    ) -> "Pool":
        encoded, generator = encoder.encode(rows), np.random.default_rng((request.seed, 1))
        originals = np.arange(min(_MOST_COPIES * len(rows), max(_THIN_ROWS, len(rows) // 4))) % len(rows)
        rates = generator.uniform(0.1, 0.9, (len(originals), 1))
        thin = encoder.encode(encoder.statistics.hide(rows[originals], rates, generator))
        kernel = LearnedKernel.start(encoder, encoded.features[:4096])
        neighbours = None
        if request.is_whole and len(rows) >= _FEWEST_NEIGHBOURS and rows.shape[1] <= MOST_COLUMNS:
            neighbours = Neighbours.of(encoder, rows, targets, weights, request.is_classes)
        by_row = rows, encoded, targets, weights, dependence
        return cls(request, encoder, *by_row, kernel, thin, originals, neighbours)

    def loss(self, name: str, noise: float = 1.0) -> PrimalLoss:
        if name == LOGISTIC or (name == THIN and self.request.is_classes):
            shares = np.clip(np.average(self.targets > 0, 0, self.weights), 1e-9, 1 - 1e-9)
            return PrimalLoss(LOGISTIC, np.log(shares / (1 - shares) if len(shares) == 1 else shares))
        mean = np.average(self.targets, 0, self.weights)
        return PrimalLoss(HUBER, mean, noise**0.5) if name == HUBER else PrimalLoss(SQUARED, mean)

    @property
    def judge(self) -> PrimalLoss:
        """The loss that stacks are chosen by."""
        return self.loss(THIN)

    @property
    def names(self) -> tuple[str, ...]:
        return SQUARED, LOGISTIC if self.request.is_classes else HUBER, THIN

    def learn(self, train: np.ndarray, chain: int) -> dict[str, np.ndarray]:
        chances, targets = self.weights * train, self.targets
        if self.request.is_classes:
            # Rare classes are drawn more often, since their rows say the most.
            labels = targets.argmax(axis=1) if targets.shape[1] > 1 else (targets[:, 0] > 0).astype(int)
            chances = chances / np.sqrt(np.bincount(labels, chances)[labels] + 1e-300)
            targets = targets - np.average(targets, 0, chances)
            targets = targets / (np.sqrt(np.average(targets**2, 0, chances).mean()) or 1)
        else:
            # A Gaussian likelihood would follow a few large targets. The solves still see them in full.
            targets = np.clip(targets, *fences(np.sort(targets[:, 0])))
            # Adam would magnify the last digits, which change with the target's unit and offset.
            targets = targets.round(3)
        steps = max(round(_STEPS * self.request.effort**0.5), 8)
        return learn_weights(
            self.kernel, self.encoded, targets, chances, self.dependence, steps, (self.request.seed, chain)
        )


sizeof.register(
    Pool, lambda pool: pool.rows.nbytes + pool.encoded.features.nbytes + pool.thin.features.nbytes
)


class Validation(NamedTuple):
    """Held-out rows, as they are and masked to each further level."""

    ridges: dict[str, float]
    # Shape (rows, outputs, functions).
    scores: np.ndarray
    rows: np.ndarray
    lost: np.ndarray
    # See `Neighbours.search`.
    places: np.ndarray
    nearness: np.ndarray


class Design:
    """The pool's Nyström features under one kernel, and the functions fitted on them."""

    def __init__(self, pool: Pool, logs: dict[str, np.ndarray], count: int) -> None:
        self._pool, count = pool, min(count, len(pool.rows))
        self.centres = Centres(replace(pool.kernel, logs=logs), pool.rows[:count], pool.encoder)
        if len(pool.rows) > _COMPRESSED_ROWS:
            self.centres = self.centres.compressed()
        features = np.empty((len(pool.rows), count), np.float32)
        features[:count] = self.centres.factor
        if count < len(features):
            features[count:] = self.centres.features(pool.encoded.take(slice(count, None)), features[count:])
        thin = self.centres.features(
            pool.thin, np.empty((len(pool.originals), min(count, _THIN_CENTRES)), np.float32)
        )
        # A row's copies together weigh as much as the row.
        shares = pool.weights[pool.originals] / np.bincount(pool.originals)[pool.originals]
        self.problems = (
            Primal(features, pool.targets, pool.weights),
            Primal(thin, pool.targets[pool.originals], shares),
        )
        self._starts: dict[str, np.ndarray] = {}

    def validate(self, train: np.ndarray, held: np.ndarray) -> Validation:
        pool, held = self._pool, np.flatnonzero(held)[:_JUDGED_ROWS]
        generator = np.random.default_rng((pool.request.seed, 2))
        # Masking is cheap, so a few held-out rows are each masked several times.
        probed = np.resize(held, (len(LEVELS) - 1, min(2 * len(held), _PROBED_ROWS)))
        rates = np.repeat(LEVELS[1:], probed.shape[1])[:, None]
        hidden = pool.encoder.statistics.hide(pool.rows[probed.ravel()], rates, generator)
        masked = pool.encoder.encode(hidden)
        rows, encoded = np.append(held, probed), pool.encoded.take(held).then(masked)
        entries = self.centres.entries(encoded, np.empty((len(rows), len(self.centres.rows)), np.float32))
        whole, thin = self.problems
        parts = (
            replace(whole, weights=whole.weights * train),
            replace(thin, weights=thin.weights * train[pool.originals]),
        )
        self.problems = replace(whole, part=parts[0]), replace(thin, part=parts[1])
        ridges: dict[str, float] = {}
        scores = []
        for name in pool.names:
            judged = slice(len(held), None) if name == THIN else slice(len(held))
            first = ridges[SQUARED] if name == HUBER else self._likely_ridge(name)
            ridges[name] = self._walk(name, parts[name == THIN], first, entries[judged], rows[judged])
            scores.append(entries @ self.centres.unwhiten(self._starts[name]))
        near = (np.empty((len(rows), 0)),) * 2
        if pool.neighbours:
            near = pool.neighbours.search(
                pool.encoder, np.vstack([pool.rows[held], hidden]), encoded.lost, train
            )
        return Validation(ridges, np.stack(scores, axis=-1), rows, encoded.lost, *near)

    def fit(self, name: str, ridge: float) -> Solution:
        start = self._starts.get(name, self._starts.get(SQUARED) if name == HUBER else None)
        return self.problems[name == THIN].solve(self.loss(name), ridge, start, self._pool.request.tolerance)

    def loss(self, name: str) -> PrimalLoss:
        return self._pool.loss(name, self.centres.kernel.noise)

    def _likely_ridge(self, name: str) -> float:
        kernel = self.centres.kernel
        noise = kernel.noise + float(kernel.amplitudes[5]) * self._pool.dependence.repeats
        return noise if self._pool.loss(name).name == SQUARED else noise / 3

    def _walk(self, name: str, problem: Primal, ridge: float, entries: np.ndarray, rows: np.ndarray) -> float:
        """Move the ridge for as long as the held-out loss clearly falls, and keep the solution there."""
        pool, loss = self._pool, self.loss(name)

        def attempt(ridge: float, start: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
            weights = problem.solve(loss, ridge, start, 3 * pool.request.tolerance).coefficients
            scores = (entries @ self.centres.unwhiten(weights))[..., None]
            # The stack will rescale the scores, so they are judged as rescaled.
            slope, shift = stack(pool.judge, scores, pool.targets[rows], pool.weights[rows], np.ones(1), 0.1)
            return weights, pool.judge.values(scores @ slope + shift, pool.targets[rows]) * pool.weights[rows]

        best, losses = attempt(ridge, self._starts.get(SQUARED) if name == HUBER else None)
        # Huber's loss is nearly the squared one, and keeps its ridge.
        for factor in () if name == HUBER else (1 / _RIDGE_STEP, _RIDGE_STEP):
            moves = 0
            while moves < _MOST_RIDGE_STEPS and clearly_lower(
                (found := attempt(ridge * factor, best))[1], losses, 0.7
            ):
                (best, losses), ridge, moves = found, ridge * factor, moves + 1
            if moves:
                break
        self._starts[name] = best
        return ridge


def stack_levels(pool: Pool, found: Validation, names: tuple[str, ...]) -> tuple[np.ndarray, np.ndarray]:
    """For each level, weights on all the pool's functions, of which only `names` take part, and a shift."""
    used = np.isin(pool.names, names)
    weights, shifts = np.zeros((len(LEVELS), len(used))), np.zeros((len(LEVELS), pool.targets.shape[1]))
    # Least squares on ±1 gives scores of about half the size of logits.
    whole = np.array([2 if pool.request.is_classes else 1, 1, 0]) * used / used[:2].sum()
    for level, nearness in enumerate(level_weights(found.lost).T):
        rows, expected = nearness > 0.01, np.array([0, 0, 1]) if level else 0.8 * whole + [0, 0, 0.2]
        evidence = (pool.weights[found.rows] * nearness)[rows] / (3 if level else 1)
        data = found.scores[rows][..., used], pool.targets[found.rows[rows]], evidence
        weights[level, used], shifts[level] = stack(pool.judge, *data, expected[used], _PRIOR_STRENGTH)
    # Unless it drifts, a number's mean is better known from all rows than from the held-out ones.
    return weights, shifts * (pool.request.is_classes or pool.dependence.ranks is not None)


def stack(
    loss: PrimalLoss,
    scores: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    expected: np.ndarray,
    strength: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Non-negative weights on the last axis of `scores`, with a prior about `expected`, and a shift."""
    scores, count = scores.astype(float), len(expected)
    if loss.name == SQUARED and len(weights):
        weights = weights / (2 * np.average(loss.values(scores @ expected, targets), weights=weights) + 1e-12)
    centre = np.append(expected, np.zeros(targets.shape[1]))

    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        blended = scores @ point[:count] + point[count:]
        slopes = loss.slopes(blended, targets) * weights[:, None]
        gradient = np.append(np.tensordot(slopes, scores, 2), slopes.sum(axis=0)) + strength * (
            point - centre
        )
        return weights @ loss.values(blended, targets) + strength * np.square(
            point - centre
        ).sum() / 2, gradient

    bounds = [(0, None)] * count + [(None, None)] * targets.shape[1]
    best = minimize(objective, centre, jac=True, bounds=bounds, options={"ftol": 1e-7}).x
    return best[:count], best[count:]
